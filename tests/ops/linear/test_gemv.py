"""Hopper's kernel for one token."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.recording import record
from tests.ops.linear import test_linear_quantized as quantized
from tests.ops.linear.test_lossless import SWIGLU, weights
from tests.reference import linear as reference
from tests.reference.norm import rmsnorm
from tests.support import Padded, assert_close, assert_same_bits, device, host, normal

pytestmark = pytest.mark.hopper

INT4_ZEROS = rk.Format("int4", (1, 128), "float16", zero_point=True)


def gemv(*args, **options):
    assert [kernel.name for _, kernel in record(rk.linear, args, options)] == ["gemv"]
    return rk.linear(*args, **options)


def assert_is_product(y, x, weight, **options):
    sums = np.abs(x) @ np.abs(weight).T
    assert_close(y, reference.linear(x, weight, **options), atol=2e-6 * sums)


@pytest.mark.parametrize(
    ("dtype", "format", "is_prepared", "features", "depth"),
    [
        ("float16", "float16", False, 301, 2336),
        ("bfloat16", rk.INT4_GROUP, True, 132, 2432),
        ("float16", INT4_ZEROS, True, 37, 2176),
        ("bfloat16", INT4_ZEROS, False, 37, 2176),
        ("bfloat16", rk.Format("e2m1", (1, -1)), True, 37, 2080),
        ("bfloat16", rk.FP8_BLOCK, False, 136, 2432),
        ("float16", quantized.FP8_E5M2, False, 3, 1056),
        ("bfloat16", rk.Format("int8", (1, 384), "bfloat16", zero_point=True), False, 37, 1152),
    ],
)
def test_matches_reference(rng, dtype, format, is_prepared, features, depth):
    x, x_values = quantized.operand(rng, (1, depth), dtype)
    weight, values = quantized.operand(rng, (features, depth), format)
    weight = rk.prepare_weight(weight) if is_prepared else weight
    bias, out = normal(rng, features, dtype), Padded((1, features), "float32")
    bias_values = host(bias)  # waits for the GPU, so the weight is constant from here on
    gemv(x, weight, bias=bias, out=out.array, constant_weight=is_prepared or format == dtype)
    assert_is_product(out.array, x_values, values, bias=bias_values)
    out.assert_padding_untouched()


def test_a_lossless_weight_gives_the_plain_ones_bits(rng):
    x, (plain, packed) = normal(rng, (1, 2112), "bfloat16"), weights(rng, 600, 2112)
    x_values, values = host(x), host(plain)
    options = dict(out_dtype="float32", constant_weight=True)
    y = gemv(x, packed, **options)
    assert_same_bits(y, gemv(x, plain, **options))
    assert_is_product(y, x_values, values)


def test_a_norm_and_a_gate_around_the_ring(rng):
    x, norm_weight = (normal(rng, shape, "bfloat16") for shape in [(1, 2176), 2176])
    weight, values = quantized.operand(rng, (1200, 2176), rk.INT4_GROUP)
    y = gemv(x, weight, norm_weight=norm_weight, out_dtype="float32", **SWIGLU)
    normed = rmsnorm(host(x), host(norm_weight), eps=1e-6)
    expected = reference.linear(normed, values, **SWIGLU)
    assert_close(y, expected, atol=0.01 * np.abs(expected).max())


def test_a_layer_of_more_rows_than_the_blocks_hold_at_once_adds_to_a_residual(rng):
    repeats = rk.device_info().multiprocessors * 512 + 1
    codes, x = rng.integers(-128, 128, (2, 4, 1024), np.int8), normal(rng, (1, 1024), "bfloat16")
    scales = device(np.full((2, 4 * repeats, 1), 0.5), "float32")
    stack = rk.Quantized(device(np.tile(codes, (1, repeats, 1))), scales, rk.INT8_ROW)
    residual = normal(rng, (1, 4 * repeats), "float32")
    expected = host(residual) + np.tile(0.5 * host(x) @ codes[1].T, repeats)
    gemv(x, stack, layer=device(1), residual=residual)
    assert_close(residual, expected, atol=0.05)


@pytest.mark.parametrize("size", [1e-25, 1e30, np.inf, np.nan])
def test_x_keeps_bfloat16s_range_against_fp8(rng, size):
    """Each run is held in float16. One of its elements is a billion times the others."""
    values = np.zeros((1, 2432))
    values[0, 64:96] = size * rng.uniform(1, 2, 32) * np.append(1, [1e-9] * 31)
    codes = rng.integers(1, 0x7F, (136, 2432))
    codes[1:, 64] = 0
    scales = device(np.ones((2, 19)), "float32")
    x, weight = (
        device(values, "bfloat16"),
        rk.Quantized(device(codes, "uint8"), scales, rk.FP8_BLOCK),
    )
    y = gemv(x, weight, out_dtype="float32")
    with np.errstate(invalid="ignore"):
        expected = host(x) @ host(rk.dequantize(weight, dtype="float32")).T
    assert_close(y, expected, rtol=1e-5)
