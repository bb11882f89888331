import numpy as np
import pytest

import rtkernels as rk
from tests.reference import lora as reference
from tests.reference.activation import gated_activation
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    host,
    normal,
    poisoned,
    rounding_error,
    xp,
)

over_kernels = pytest.mark.parametrize("rows", [9, 530])


def random_call(rng, rows, depth, parts, ranks, dtype="bfloat16", weight_dtype=None):
    """What lies past each adapter's rank is NaN."""
    is_used = np.arange(max(ranks)) < np.array(ranks)[:, None]
    a = rng.standard_normal((len(ranks), len(parts), max(ranks), depth)) / np.sqrt(depth)
    b = rng.standard_normal((len(ranks), sum(parts), max(ranks))).astype(dtype)
    a = np.where(is_used[:, None, :, None], a.astype(dtype).astype(float), np.nan)
    return dict(
        y=normal(rng, (rows, sum(parts)), dtype),
        x=normal(rng, (rows, depth), dtype),
        a=device(a.reshape(len(ranks), -1, depth), weight_dtype or dtype),
        b=device(np.where(is_used[:, None], b.astype(float), np.nan), weight_dtype or dtype),
        adapter_ids=device(rng.integers(-1, len(ranks) + 1, rows), "int32"),
        scales=device(rng.uniform(0.5, 2, len(ranks)), "float32"),
        ranks=device(ranks, "int32"),
        parts=parts,
    )


def check(call):
    on_host = {name: host(x) if isinstance(x, xp.ndarray) else x for name, x in call.items()}
    expected, terms = reference.add_lora(**on_host)
    assert rk.add_lora(**call) is call["y"]
    assert_close(call["y"], expected, atol=4 * rounding_error(call["y"].dtype) * terms + 1e-5)


@pytest.mark.parametrize(("rows", "depth"), [(1, 2600), (45, 136), (530, 72)])
def test_mixed_ranks_on_fused_qkv(rng, rows, depth):
    call = random_call(rng, rows, depth, (136, 40, 40), [40, 8, 0, 13, 16])
    assign(call["adapter_ids"][:1], 0)
    assign(call["x"][1:2], np.nan)
    check(call)


@over_kernels
def test_odd_sizes_and_views_with_float32_adapters(rng, rows):
    call = random_call(rng, rows, 37, (5, 0, 34), [3, 1], "float16", "float32")
    y = Padded(call["y"].shape, "float16", shift=1)
    check(call | dict(y=assign(y.array, host(call["y"]))))
    y.assert_padding_untouched()


@over_kernels
def test_neither_the_adapters_nor_the_low_rank_values_need_fit_float16(rng, rows):
    call = random_call(rng, rows, 37, (5, 0, 34), [3, 1], "float16", "float32")
    for x, a, b in (13, 7, -10), (-10, -10, 13), (0, -23, 23), (0, 23, -23):
        factors = dict(y=0, x=2.0**x, a=2.0**a, b=2.0**b)  # which leave the adapters 11 bits
        check(call | {n: device(f * host(call[n]), call[n].dtype) for n, f in factors.items()})


def test_one_adapter_for_all(rng):
    call = random_call(rng, 40, 64, (264,), [16, 16])
    check({name: call[name] for name in "yxab"} | dict(adapter_ids=1, scales=0.5))


def test_a_row_does_not_depend_on_the_others(rng):
    call = random_call(rng, 530, 1096, (40,), [40, 8])
    few = {name: call[name][30:37] for name in ("y", "x", "adapter_ids")}
    alone = rk.add_lora(**call | few | dict(y=device(host(few["y"]), "bfloat16")))
    assert_same_bits(alone, rk.add_lora(**call)[30:37])


@pytest.mark.parametrize("tokens", [21, 270])
def test_experts(rng, tokens):
    """The recipe of docs/lora.md, against weights that have each token's adapter merged in."""
    hidden, inner, experts, rank = 64, 40, 3, 8
    x, weights = normal(rng, (tokens, hidden), "float16"), normal(rng, (tokens, 2), "float32")
    ids, adapters = rng.integers(-1, experts, (tokens, 2)), rng.integers(-1, 2, tokens)

    def matrices(out, depth):
        shapes = (experts, out, depth), (2, experts, rank, depth), (2, experts, out, rank)
        return [normal(rng, shape, "float16", shape[-1] ** -0.5) for shape in shapes]

    layers = matrices(2 * inner, hidden), matrices(hidden, inner)
    order = rk.moe_sort(device(ids), num_experts=experts)

    def project(rows, base, a, b):
        y = rk.grouped_linear(rows, base, order.offsets)
        return rk.add_lora(
            y, rows, a, b, device(adapters), offsets=order.offsets, tokens=order.tokens
        )

    rows = rk.gated_activation(project(rk.gather_rows(x, order.tokens), *layers[0]))
    y = rk.moe_combine(project(rows, *layers[1]), weights, order.rows)
    expected = np.zeros((tokens, hidden))
    for t, j in np.argwhere(ids >= 0):
        gate_up, down = (
            (host(base) + (adapters[t] >= 0) * (host(b) @ host(a))[adapters[t]])[ids[t, j]]
            for base, a, b in layers
        )
        expected[t] += host(weights)[t, j] * down @ gated_activation(gate_up @ host(x)[t])
    typical = expected.std(1, keepdims=True)
    assert_close(y, expected, atol=12 * rounding_error("float16") * typical)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: dict(parts=(8, 9)), ValueError, "add up to 16"),
        (lambda: dict(parts=None), ValueError, "a has shape"),
        (lambda: dict(b=poisoned((2, 16, 4), "float16")), TypeError, "b has dtype"),
        (lambda: dict(ranks=poisoned(3, "int32")), ValueError, "ranks has shape"),
        (lambda: dict(adapter_ids=poisoned(2, "int32")), ValueError, "adapter_ids has shape"),
        (lambda: dict(tokens=poisoned(3, "int32")), ValueError, "got only tokens"),
    ],
)
def test_wrong_arguments(rng, wrong, error, message):
    with pytest.raises(error, match=message):
        rk.add_lora(**random_call(rng, 3, 8, (8, 8), [4, 2]) | wrong())
