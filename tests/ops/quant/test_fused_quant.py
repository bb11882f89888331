"""`quant=` gives the bits of `quantize` after the op, which test_quant.py holds to a reference."""

import numpy as np
import pytest

import rtkernels as rk
from tests.quant_support import (
    ASYMMETRIC_INT4,
    activations,
    assert_identical,
    in_layout,
    poisoned_like,
)
from tests.reference.quant import to_host
from tests.support import Padded, assert_same_bits, assign, device, fetch, host, normal, poisoned

SWIZZLED_NVFP4 = in_layout(rk.NVFP4, "swizzled_128x4")
ONE_KERNEL = [(rk.FP8_GROUP, None), (rk.FP8_ROW, None), (rk.FP8_TENSOR, 0.02), (rk.NVFP4, 0.01)]
OPS = [rk.rmsnorm, rk.gated_activation, rk.hadamard_transform]


@pytest.mark.parametrize(
    ("format", "scale"), [*ONE_KERNEL, (SWIZZLED_NVFP4, None), (ASYMMETRIC_INT4, None)], ids=str
)
@pytest.mark.parametrize("op", OPS)
def test_fused_equals_separate(rng, op, format, scale):
    x = activations(rng, (5, 2048 if op is rk.gated_activation else 1024))
    expected = rk.quantize(op(x), format, scale=scale)
    assert_identical(op(x, quant=format, quant_scale=scale), to_host(expected))
    out = poisoned_like(expected)
    assert op(x, quant=format, quant_scale=scale, out=out) is out
    assert_identical(out, to_host(expected))


@pytest.mark.parametrize(("format", "scale"), ONE_KERNEL, ids=str)
@pytest.mark.parametrize("op", OPS)
def test_common_formats_take_one_kernel(op, format, scale):
    assert (
        rk.precompile(
            op,
            poisoned((5, 2048 if op is rk.gated_activation else 1024), "bfloat16"),
            quant=format,
            quant_scale=scale,
        )
        == 1
    )


def test_a_block_as_wide_as_the_row_takes_one_kernel(rng):
    heads = activations(rng, (5, 3, 128))
    assert rk.precompile(rk.rmsnorm, heads, quant=rk.FP8_GROUP) == 1
    expected = rk.quantize(rk.rmsnorm(heads), rk.FP8_GROUP)
    assert_identical(rk.rmsnorm(heads, quant=rk.FP8_GROUP), to_host(expected))


@pytest.mark.parametrize(
    ("format", "width"),
    [(rk.FP8_GROUP, 40000), (rk.INT8_ROW, 40000), (rk.FP8_TENSOR, 1024)],
    ids=str,
)
def test_add_rmsnorm_adds_once(rng, format, width):
    x, weight = activations(rng, (2, width)), normal(rng, width, "bfloat16")
    residual = normal(rng, x.shape, "bfloat16")
    y, total = rk.add_rmsnorm(x, device(fetch(residual)), weight)
    q, updated = rk.add_rmsnorm(x, residual, weight, quant=format)
    assert updated is residual
    assert_same_bits(residual, total)
    assert_identical(q, to_host(rk.quantize(y, format)))


def test_packed_codes_of_rows_that_are_not_aligned(rng):
    x = assign(Padded((5, 2048), "bfloat16", shift=1).array, rng.standard_normal((5, 2048)))
    expected = rk.quantize(rk.gated_activation(x), ASYMMETRIC_INT4)
    assert_identical(rk.gated_activation(x, quant=ASYMMETRIC_INT4), to_host(expected))


@pytest.mark.parametrize("scale", [None, [0.01, 0.02, 0.03]])
def test_masked_experts(rng, scale):
    counts, scale = device([2, 0, 5], "int32"), scale and device(scale, "float32")
    is_padding = np.arange(5) >= fetch(counts)[:, None]
    x = activations(rng, (3, 5, 2048))
    y = host(rk.gated_activation(x))
    assign(x, np.where(is_padding[..., None], np.nan, host(x)))

    y[is_padding] = 0
    masked = rk.gated_activation(x, valid_tokens=counts)
    np.testing.assert_array_equal(host(masked), y)
    y[is_padding] = np.nan
    out = rk.gated_activation(x, valid_tokens=counts, out=poisoned(y.shape, x.dtype))
    np.testing.assert_array_equal(host(out), y)

    expected = rk.quantize(masked, SWIZZLED_NVFP4, scale=scale, valid_tokens=counts)
    q = rk.gated_activation(x, quant=SWIZZLED_NVFP4, quant_scale=scale, valid_tokens=counts)
    assert_identical(q, to_host(expected))


@pytest.mark.parametrize("op", OPS)
def test_wrong_arguments_are_named(op):
    x = poisoned((0, 256), "float16")
    with pytest.raises(ValueError, match="quant_scale is given, but quant is None"):
        op(x, quant_scale=1.0)
    with pytest.raises(ValueError, match=r"quant_scale is -1\.0"):
        op(x, quant=rk.FP8_TENSOR, quant_scale=-1.0)
    with pytest.raises(TypeError, match="quant is 'e4m3'; expected a Format or None"):
        op(x, quant="e4m3")
    with pytest.raises(TypeError, match=r"out is an array; .* expected a Quantized"):
        op(x, quant=rk.FP8_ROW, out=x)
    with pytest.raises(TypeError, match="out is a Quantized, but quant is None"):
        op(x, out=op(x, quant=rk.FP8_ROW))
