"""Products in 16 bits, FP8, int8 and NVFP4. A `mat_b` is column-major `[k, n]`."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat import flashinfer


def dsv3_fused_a_gemm(mat_a: Tensor, mat_b: Tensor, output: Tensor | None = None) -> Tensor:
    """`mat_a @ mat_b`, at any size."""
    return rk.linear(mat_a, mat_b.T, out=output)


def dsv3_router_gemm(
    hidden_states: Tensor, router_weights: Tensor, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`rk.linear`."""
    return rk.linear(hidden_states, router_weights, out_dtype=out_dtype)


def int8_scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`rk.linear` with a scale for each row of `mat_a` and each column of `mat_b`."""
    x, weight = by_row(mat_a, scales_a, "int8"), by_row(mat_b.T, scales_b, "int8")
    return rk.linear(x, weight, bias=bias, out_dtype=out_dtype)


def fp8_scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`int8_scaled_mm` for e4m3."""
    x, weight = by_row(mat_a, scales_a, "e4m3"), by_row(mat_b.T, scales_b, "e4m3")
    return rk.linear(x, weight, bias=bias, out_dtype=out_dtype)


def fp8_blockwise_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`rk.linear` of `FP8_GROUP` by `FP8_BLOCK`; `scales_b` is `[k / 128, n / 128]`."""
    x = rk.Quantized(mat_a, scales_a, rk.FP8_GROUP)
    return rk.linear(x, rk.Quantized(mat_b.T, scales_b.T, rk.FP8_BLOCK), out_dtype=out_dtype)


def bmm_fp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """FlashInfer's `bmm_fp8`."""
    return flashinfer.bmm_fp8(A, B, A_scale, B_scale, dtype, out)


def cutlass_scaled_fp4_mm(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    alpha: Tensor,
    out_dtype: torch.dtype,
) -> Tensor:
    """`alpha * a @ b.T`, for two results of `scaled_fp4_quant`."""
    return flashinfer.mm_fp4(a, b.T, block_scale_a, block_scale_b.T, alpha, out_dtype)


def by_row(codes: Tensor, scales: Tensor, element: str) -> rk.Quantized:
    return rk.Quantized(codes, scales.flatten(), rk.Format(element, (1, -1), scales.dtype))
