import numpy as np
import pytest

import rtkernels as rk
from tests.quant_support import assert_identical
from tests.reference import norm as reference
from tests.reference.activation import ACTIVATIONS
from tests.reference.quant import to_host
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    normal,
    ones,
    poisoned,
)

ATOL = 1e-5  # the mean and the bias can cancel


@pytest.mark.parametrize(
    ("dtype", "width"),
    [("float32", 1), ("float16", 24), ("bfloat16", 1280), ("float32", 5003), ("bfloat16", 70000)],
)
def test_layernorm_matches_reference(rng, dtype, width):
    x = device(rng.standard_normal((5, width)) * 3 + 2, dtype)
    weight, bias, out = *normal(rng, (2, width), dtype), poisoned(x.shape, dtype)
    assert rk.layernorm(x, weight, bias, eps=0.01, weight_offset=1.0, out=out) is out
    expected = reference.layernorm(host(x), host(weight), eps=0.01, weight_offset=1.0)
    assert_close(out, expected + host(bias), atol=ATOL)


def test_the_variance_survives_a_large_mean(rng):
    x = device(rng.standard_normal((3, 1000)) + 10000, "float32")
    assert_close(rk.layernorm(x), reference.layernorm(host(x)), atol=5e-3)


@pytest.mark.parametrize("width", [576, 5003])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_input_bias_and_residual_are_added_once(rng, kind, width):
    x, residual = normal(rng, (3, width), "float16"), normal(rng, (3, width), "float16")
    input_bias, (weight, bias) = normal(rng, width, "float16"), normal(rng, (2, width), "float32")
    total = device(fetch(x).astype("float32") + fetch(input_bias) + fetch(residual), "float16")
    op = rk.add_rmsnorm if kind == "rms" else rk.add_layernorm
    y, updated = op(x, residual, weight, bias=bias, input_bias=input_bias, out=x)
    assert updated is residual
    assert_same_bits(residual, total)
    assert_close(y, reference.NORMS[kind](host(total), host(weight)) + host(bias), atol=ATOL)


@pytest.mark.parametrize("shape", [(24,), (3, 5, 576), (2, 5003)])
def test_rstd_of_biased_rows(rng, shape):
    x, input_bias = normal(rng, shape, "bfloat16"), normal(rng, shape[-1], "bfloat16")
    y, rstd = rk.rmsnorm(x, input_bias=input_bias, return_rstd=True)
    total = host(x) + host(input_bias)
    assert_close(y, reference.rmsnorm(total))
    assert_close(rstd, (np.mean(total**2, axis=-1) + 1e-6) ** -0.5)


@pytest.mark.parametrize(
    ("format", "scales"), [(rk.INT8_ROW, None), (rk.Format("int8", (-1, 1)), (1, 576))], ids=str
)
def test_layernorm_quantized_per_token_and_per_channel(rng, format, scales):
    x, (weight, bias) = normal(rng, (5, 576), "bfloat16"), normal(rng, (2, 576), "bfloat16")
    scale = scales and device(rng.uniform(0.02, 0.05, scales), "float32")
    expected = rk.quantize(rk.layernorm(x, weight, bias), format, scale=scale)
    assert_identical(
        rk.layernorm(x, weight, bias, quant=format, quant_scale=scale), to_host(expected)
    )


@pytest.mark.parametrize(("dtype", "shape"), [("bfloat16", (5, 3, 128)), ("float32", (2, 5003))])
def test_l2_normalize(rng, dtype, shape):
    x = normal(rng, shape, dtype)
    assign(x[0], 0.0)
    assert_close(rk.l2_normalize(x, eps=0.01), reference.l2_normalize(host(x), eps=0.01))


@pytest.mark.parametrize(
    ("kind", "shape", "group_size", "norm_before_gate", "activation", "shift"),
    [
        ("rms", (5, 3, 128), None, True, "silu", 0),
        ("rms", (5, 3, 1536), 512, False, "silu", 0),
        ("layer", (5, 60), 12, True, "sigmoid", 0),
        ("layer", (2, 10006), 5003, False, "silu", 1),
        ("l2", (64,), 16, True, "silu", 1),
    ],
)
def test_gated_norm_on_views(rng, kind, shape, group_size, norm_before_gate, activation, shift):
    x, gate = normal(rng, shape, "float16"), Padded(shape, "float16", shift=shift)
    assign(gate.array, 2 * rng.standard_normal(shape))
    weight, bias = normal(rng, (2, shape[-1]), "float32")
    options = dict(kind=kind, group_size=group_size, norm_before_gate=norm_before_gate)
    factor = ACTIVATIONS[activation](host(gate.array))
    expected = reference.gated_norm(host(x), factor, host(weight), host(bias), **options)
    rk.gated_norm(x, gate.array, weight, bias, activation=activation, out=gate.array, **options)
    assert_close(gate.array, expected, atol=ATOL)
    gate.assert_padding_untouched()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: rk.layernorm(x, bias=ones(7)), ValueError, r"bias has shape \[7\]"),
        (lambda x: rk.layernorm(x, ones(8), ones(8, dtype="float32")), TypeError, "bias has dtype"),
        (lambda x: rk.rmsnorm(x, input_bias=ones(4, 8)), ValueError, "input_bias has shape"),
        (lambda x: rk.add_layernorm(x, None), TypeError, "residual is None; expected an array"),
        (lambda x: rk.gated_norm(x, None), TypeError, "gate is None; expected an array"),
        (lambda x: rk.gated_norm(x, ones(4, 4)), ValueError, r"gate has shape \[4, 4\]"),
        (lambda x: rk.gated_norm(x, x, group_size=3), ValueError, "group_size is 3; .* of 8"),
        (lambda x: rk.gated_norm(x, x, group_size=0), ValueError, "group_size is 0"),
        (
            lambda x: rk.gated_norm(x, x, kind="batch"),
            ValueError,
            "kind is 'batch'; expected 'rms'",
        ),
        (lambda x: rk.gated_norm(x, ones(8, 4).T, group_size=4), ValueError, "gate has strides"),
        (lambda x: rk.l2_normalize(x, eps=-1.0), ValueError, "eps is -1.0"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(ones(4, 8))


def test_rmsnorm_in_groups(rng):
    x, weight = normal(rng, (5, 96), "bfloat16"), normal(rng, 96, "bfloat16")
    expected = reference.rmsnorm(host(x).reshape(5, 3, 32), host(weight).reshape(3, 32) + 1)
    assert_close(rk.rmsnorm(x, weight, weight_offset=1.0, group_size=32), expected.reshape(5, 96))
    with pytest.raises(ValueError, match="group_size is given"):
        rk.rmsnorm(x, group_size=32, quant=rk.FP8_ROW)
