"""Random calls of the recurrences, and their comparison with the reference."""

import numpy as np

import rtkernels as rk
from tests.reference import recurrent as reference
from tests.support import assert_close, assign, device, host, normal, poisoned, rounding_error, xp

PER_TOKEN = ("q", "k", "v", "g", "beta")
MAMBA_PER_TOKEN = ("x", "dt", "b", "c")


def starts_of(lengths):
    return device(np.cumsum([0, *lengths]), "int32")


def random_call(
    rng,
    lengths,
    *,
    dtype="bfloat16",
    heads=(1, 2),
    dims=(32, 32),
    per_channel=False,
    fused=False,
    slots=None,
    padding=0,
):
    """The arguments of `gated_delta_rule` by name. Memory lasts for about a chunk."""
    (key_heads, heads), (key_dim, value_dim), tokens = heads, dims, sum(lengths) + padding
    q, k = rng.standard_normal((2, tokens, key_heads, key_dim))
    decays = (heads, key_dim) if per_channel else (heads,)
    call = dict(
        q=device(q, dtype),
        k=device(k if fused else reference.l2_normalized(k), dtype),
        v=normal(rng, (tokens, heads, value_dim), dtype),
        g=device(-rng.exponential(0.03, (tokens, *decays)), "float32"),
        beta=device(rng.random((tokens, heads)), dtype),
        states=normal(rng, (slots or len(lengths), heads, key_dim, value_dim), "float32", 0.3),
        cu_seqlens=starts_of(lengths),
    )
    if fused:
        call.update(
            g=normal(rng, (tokens, *decays), dtype),
            beta=normal(rng, (tokens, heads), dtype, 2),
            a_log=device(rng.uniform(-3, -1, heads), "float32"),
            dt_bias=device(rng.uniform(-3, 0, decays), dtype),
            normalize_qk=True,
        )
    return call


def tokens_of(call, rows, **changes):
    names = PER_TOKEN + MAMBA_PER_TOKEN
    return {name: x[rows] if name in names else x for name, x in call.items()} | changes


def rescale(call, **factors):
    for name, factor in factors.items():
        assign(call[name], host(call[name]) * factor)


def op_name(call):
    if "dt" in call:
        return "mamba2_scan"
    return "linear_attention" if "slopes" in call else "gated_delta_rule"


def expected_of(call):
    function = getattr(reference, op_name(call))
    return function(**{n: host(x) if isinstance(x, xp.ndarray) else x for n, x in call.items()})


def assert_near(actual, expected, precision, roundings=8):
    """Within a few roundings to `precision`, of the element and of its head's typical one."""
    error = max(rounding_error(precision), 16 * rounding_error("float32"))
    head_axes = tuple(range(2, expected.ndim))
    typical = np.sqrt(np.mean(np.nan_to_num(expected) ** 2, head_axes, keepdims=True))
    rtol = 2 * error + rounding_error(actual.dtype)
    assert_close(actual, expected, rtol=rtol, atol=roundings * error * typical + 1e-30)


def check(call, precision=None, **options):
    """Runs a call and compares it. `precision` is that of its products: by default q's dtype."""
    expected = expected_of(call)
    function, values = getattr(rk, op_name(call)), call["x" if "dt" in call else "v"]
    options.setdefault("out", poisoned(values.shape, values.dtype))
    results = function(**call, **options)
    assert results[0] is options["out"]
    assert results[1] is options.get("new_states", call["states"])
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, precision or values.dtype)
    return results
