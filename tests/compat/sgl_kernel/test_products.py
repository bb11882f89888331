"""Quantizing, and products whose weights need no repacking."""

import numpy as np
import pytest
import torch

import rtkernels as rk
from rtkernels.compat import sgl_kernel
from rtkernels.compat.sgl_kernel import musa
from tests.compat.sgl_kernel.operands import (
    FP8,
    assert_product,
    filled,
    floats,
    nvfp4,
    on_gpu,
    over_rows,
    quantized,
    raw,
)
from tests.compat.support import assert_close, host, normal
from tests.reference import linear, norm, quant

assert_equal = np.testing.assert_array_equal


def assert_quantized(codes, scales, expected):
    assert_equal(raw(codes), expected.values.view(np.uint8))
    assert_close(scales, expected.scales.reshape(scales.shape), rtol=0, atol=0)


@pytest.mark.parametrize("is_static", [False, True])
def test_quantizing_a_tensor(rng, is_static):
    x, codes, scale = normal(rng, 3, 256), filled(3, 256, dtype=FP8), floats([0.004 * is_static])
    sgl_kernel.sgl_per_tensor_quant_fp8(x, codes, scale, is_static)
    given = 0.004 if is_static else None
    assert_quantized(codes, scale, quant.quantize(host(x), rk.FP8_TENSOR, scale=given))


def test_quantizing_rows(rng):
    x, codes, scales = normal(rng, 3, 256), filled(3, 256, dtype=FP8), floats([0] * 3)
    sgl_kernel.sgl_per_token_quant_fp8(x, codes, scales)
    assert_quantized(codes, scales, quant.quantize(host(x), rk.FP8_ROW))


@pytest.mark.parametrize("kind", ["fp8", "column-major", "ue8m0", "int8"])
def test_quantizing_groups(rng, kind):
    x = normal(rng, 3, 512)
    x[1, :64], x[2, :64] = 0, x[2, :64] / 100
    codes, scales = filled(3, 512, dtype=FP8), filled(3, 8, dtype=torch.float32)
    format = rk.Format("int8" if kind == "int8" else "e4m3", (1, 64))
    if kind == "int8":
        codes = codes.view(torch.int8)
        sgl_kernel.sgl_per_token_group_quant_int8(x, codes, scales, 64, 0.1, -128, 127)
    elif kind == "ue8m0":
        words, format = filled(2, 4).T[:3], rk.Format("e4m3", (1, 64), "e8m0")
        sgl_kernel.sgl_per_token_group_quant_fp8(x, codes, words, 64, 0.1, -448, 448, True)
        scales = floats(2.0 ** (raw(words.contiguous()) - 127.0))
    else:
        scales = filled(8, 4, dtype=torch.float32).T[:3] if kind == "column-major" else scales
        sgl_kernel.sgl_per_token_group_quant_fp8(x, codes, scales, 64, 0.1, -448, 448, False)
    assert_quantized(codes, scales, quant.quantize(host(x), format, min_abs=0.1))


def test_a_narrower_range_is_refused():
    with pytest.raises(ValueError, match="does not take a minimum and maximum"):
        sgl_kernel.sgl_per_token_group_quant_fp8(None, None, None, 64, 1e-10, -224, 224, False)


def test_fp4(rng):
    operands, values = [], []
    for x, multiplier in [(normal(rng, 1, 3, 96), 64), (normal(rng, 32, 96), 8)]:
        codes, scales = sgl_kernel.scaled_fp4_quant(x, floats(multiplier))
        expected = nvfp4(host(x).reshape(-1, 96), multiplier)
        assert scales.dtype == FP8
        assert_quantized(codes, scales, expected)
        operands.append((codes, scales))
        values.append(quant.dequantize(expected))
    (a, a_scales), (b, b_scales) = operands
    y = sgl_kernel.cutlass_scaled_fp4_mm(a, b, a_scales, b_scales, floats(1 / 512), torch.half)
    assert_product(y, linear.linear(*values), torch.half)


def test_16_bit_products(rng):
    x, weight, out = normal(rng, 3, 256), normal(rng, 32, 256), normal(rng, 3, 32)
    expected = host(x) @ host(weight).T
    assert sgl_kernel.dsv3_fused_a_gemm(x, weight.T, out) is out
    assert_product(out, expected)
    assert_product(sgl_kernel.dsv3_router_gemm(x, weight), expected)
    assert_product(sgl_kernel.dsv3_router_gemm(x, weight, torch.float32), expected, torch.float32)


@pytest.mark.parametrize(
    ("name", "format"), [("int8_scaled_mm", rk.INT8_ROW), ("fp8_scaled_mm", rk.FP8_ROW)]
)
@over_rows
def test_scales_by_row_and_column(rng, name, format, rows):
    (a, scales_a, x), (b, scales_b, weight) = (quantized(rng, (n, 256), format) for n in (rows, 32))
    bias = normal(rng, 32, scale=10)
    y = getattr(sgl_kernel, name)(a, b.T, scales_a, scales_b[:, 0], torch.bfloat16, bias)
    assert_product(y, linear.linear(x, weight, bias=host(bias)))


@over_rows
def test_scales_by_block(rng, rows):
    a, scales_a, x = quantized(rng, (rows, 256), rk.FP8_GROUP)
    b, scales_b, weight = quantized(rng, (384, 256), rk.FP8_BLOCK)
    column_major = scales_a.T.contiguous().T
    y = sgl_kernel.fp8_blockwise_scaled_mm(a, b.T, column_major, scales_b.T, torch.bfloat16)
    assert_product(y, x @ weight.T)
    assert_product(musa.musa_fused_gemv(a, b, scales_a, scales_b), x @ weight.T)


def test_bmm_fp8(rng):
    (a, a_scale, x), (b, b_scale, w) = (quantized(rng, (2, n, 64), rk.FP8_TENSOR) for n in (3, 32))
    y = sgl_kernel.bmm_fp8(a, b.mT, a_scale, b_scale, torch.bfloat16)
    assert_product(y, x @ w.swapaxes(1, 2))


@pytest.mark.parametrize(
    "format",
    [
        rk.Format("int4", (1, 64)),
        on_gpu(rk.Format("int4", (1, -1))),
        on_gpu(rk.Format("e4m3", (64, 64))),
    ],
)
def test_musa_weights(rng, format):
    x, (codes, scales, weight) = normal(rng, 3, 256), quantized(rng, (128, 256), format)
    codes = codes ^ 0x88 if format == rk.Format("int4", (1, 64)) else codes
    y = musa.musa_fused_gemv(x, codes, qweight_scales=scales, use_swigelu=True)
    assert_product(y, linear.linear(host(x), weight, activation="silu", gated=True))


def test_musa_normalises_the_result(rng):
    x, weight, gamma = normal(rng, 3, 256), normal(rng, 64, 256), normal(rng, 64)
    y = musa.musa_fused_gemv(x, weight, use_rms_norm=True, gamma=gamma, eps=100.0)
    assert_product(y, norm.rmsnorm(host(x) @ host(weight).T, host(gamma), eps=100))
    with pytest.raises(ValueError, match="use_rms_norm needs gamma"):
        musa.musa_fused_gemv(x, weight, use_rms_norm=True)
