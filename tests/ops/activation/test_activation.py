import numpy as np
import pytest

import rtkernels as rk
from tests.reference import activation as reference
from tests.support import (
    FLOATS,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    host,
    huge,
    normal,
    poisoned,
    rounding_error,
)


def assert_matches(y, x, activation="silu"):
    """Far below zero an activation is a small difference, good only relative to its input."""
    gate, up = np.split(host(x), 2, axis=-1)
    atol = 4 * rounding_error("float32") * np.abs(gate * up)
    assert_close(y, reference.gated_activation(host(x), activation=activation), atol=atol)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_reference(rng, dtype, activation):
    x, out = normal(rng, (5, 2 * 2600), dtype, scale=3), poisoned((5, 2600), dtype)
    assert rk.gated_activation(x, activation=activation, out=out) is out
    assert_matches(out, x, activation)


def test_swiglu_constants_for_each_row(rng):
    x = normal(rng, (5, 48), "bfloat16", scale=3)
    alpha, limit = (device(rng.uniform(0.5, 4, 5), "float32") for _ in range(2))
    y = rk.gated_activation(x, activation="clamped_swiglu", swiglu=(alpha, 0.25, limit))
    swiglu = host(alpha)[:, None], 0.25, host(limit)[:, None]
    expected = reference.gated_activation(host(x), activation="clamped_swiglu", swiglu=swiglu)
    assert_close(y, expected, atol=1e-5)
    with pytest.raises(ValueError, match="swiglu is given with silu"):
        rk.gated_activation(x, swiglu=(1.0, 0.0, 1.0))
    with pytest.raises(ValueError, match=r"swiglu\[0\] has shape"):
        rk.gated_activation(x, activation="clamped_swiglu", swiglu=(alpha[:4], 0.0, 1.0))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu", "relu"])
def test_large_gates_stay_finite(activation):
    gate = np.resize([-3e30, -1e4, -100.0, 0.0, 100.0, 1e4, 3e30], 2600)
    x = device(np.concatenate([gate, np.ones(2600)]), "bfloat16")
    assert_close(rk.gated_activation(x, activation=activation), np.maximum(host(x)[:2600], 0))


def test_gelu_at_every_magnitude():
    x = device(np.append(np.linspace(-12, 12, 2597), [np.nan, np.inf, 1e-20, -1e20]), "float32")
    expected, atol = reference.ACTIVATIONS["gelu"](host(x)), 2e-7 * np.minimum(np.abs(host(x)), 5)
    assert_close(rk.activation(x, activation="gelu"), expected, atol=atol)


def test_clamped_swiglu(rng):
    x = normal(rng, (5, 2 * 2600), "bfloat16", scale=6)
    assert_matches(rk.gated_activation(x, activation="clamped_swiglu"), x, "clamped_swiglu")


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_plain_activation_in_place(rng, activation):
    x = normal(rng, (5, 2601), "float32", scale=3)
    expected, atol = reference.ACTIVATIONS[activation](host(x)), 3e-7 * np.abs(host(x))
    assert rk.activation(x, activation=activation, out=x) is x
    assert_close(x, expected, atol=atol)


@pytest.mark.parametrize("gated", [False, True])
def test_each_expert_has_its_bias(rng, gated):
    x, bias = normal(rng, (14, 48), "float16"), normal(rng, (4, 48), "float16")
    op = rk.gated_activation if gated else rk.activation
    expected = reference.gated_activation if gated else reference.ACTIVATIONS["silu"]
    y = op(x, bias=bias, offsets=device([0, 0, 3, 3, 12]))
    assert_close(y, expected(host(x) + host(bias)[[1] * 3 + [3] * 11]))
    assert_close(op(x, bias=bias[2]), expected(host(x) + host(bias)[2]))


def test_padding_of_a_plain_activation_is_zero():
    y = rk.activation(device([[0.0], [np.nan]], "float32"), activation="sigmoid", valid_tokens=1)
    assert_close(y, [[0.5], [0.0]])


def test_a_plain_activation_cannot_clamp_an_up_half():
    with pytest.raises(ValueError, match="activation is 'clamped_swiglu'"):
        rk.activation(poisoned((4, 8), "float16"), activation="clamped_swiglu")


# At 3420 the second half starts off a 16-byte boundary.
@pytest.mark.parametrize(
    ("shape", "shift"),
    [((1,), 0), ((37, 24), 0), ((2, 3, 5, 24), 0), ((3, 768), 0), ((3, 3420), 0), ((3, 768), 1)],
)
def test_views_with_any_width_strides_and_alignment(rng, shape, shift):
    x = Padded((*shape[:-1], 2 * shape[-1]), "float16", shift=shift).array
    out = Padded(shape, "float16", shift=shift)
    rk.gated_activation(assign(x, rng.standard_normal(x.shape)), out=out.array)
    assert_matches(out.array, x)
    out.assert_padding_untouched()


def test_rows_beyond_32_bit_offsets(rng):
    values = rng.standard_normal((3, 48))
    with huge((3, 2**31 + 128), "float16") as whole:
        y = rk.gated_activation(assign(whole[:, :48], values), out=whole[:, 64:88])
        assert_same_bits(y, rk.gated_activation(device(values, "float16")))


@pytest.mark.parametrize(("shape", "expected"), [((0, 128), (0, 64)), ((4, 0), (4, 0))])
def test_empty(shape, expected):
    y = rk.gated_activation(poisoned(shape, "float16"))
    assert (y.shape, y.dtype) == (expected, np.float16)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"x": poisoned((4, 7), "float16")}, ValueError, "x has rows of 7 .* even"),
        (lambda: {"x": poisoned((4, 8), "int32")}, TypeError, "x has dtype int32"),
        (lambda: {"x": poisoned((8, 4), "float16").T}, ValueError, "x has strides"),
        (lambda: {"activation": "swish"}, ValueError, "activation is 'swish'; expected 'silu'"),
        (lambda: {"bias": poisoned((4,), "float16")}, ValueError, r"bias .*expected \[8\]"),
        (lambda: {"offsets": device([0, 4])}, ValueError, "offsets is given, but bias is None"),
        (
            lambda: {"bias": poisoned((2, 8), "float16"), "offsets": device([0, 4])},
            ValueError,
            r"offsets has shape \[2\]; expected \[3\]",
        ),
        (lambda: {"out": poisoned((4, 8), "float16")}, ValueError, r"out .*expected \[4, 4\]"),
    ],
)
def test_wrong_arguments_are_named(wrong, error, message):
    with pytest.raises(error, match=message):
        rk.gated_activation(**{"x": poisoned((4, 8), "float16"), **wrong()})
