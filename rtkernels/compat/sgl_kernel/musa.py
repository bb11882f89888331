"""The calls that sgl-kernel has for Moore Threads GPUs. Here they run on NVIDIA's."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import split_heads
from rtkernels.compat.flashinfer.rope import apply_rope_with_cos_sin_cache_inplace
from rtkernels.compat.flashinfer.sampling import (
    min_p_sampling_from_probs,
    top_k_renorm_probs,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)

__all__ = [
    "min_p_sampling_from_probs",
    "musa_batched_rotary_embedding_contiguous",
    "musa_fused_gemv",
    "musa_fused_moe_gemv",
    "musa_fused_mul_add",
    "musa_rotary_embedding_contiguous",
    "top_k_renorm_probs",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]


musa_rotary_embedding_contiguous = apply_rope_with_cos_sin_cache_inplace


def musa_batched_rotary_embedding_contiguous(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rot_dim: int,
    cos_sin_cache_offsets: Tensor,
) -> None:
    """`rk.rope` in place, with stacked tables whose rows are `rot_dim` wide."""
    heads = split_heads(query, head_size), split_heads(key, head_size)
    table, offsets = cos_sin_cache.view(-1, rot_dim), cos_sin_cache_offsets
    rk.rope(
        *heads, positions, cos_sin=table, interleaved=not is_neox, table_offsets=offsets, out=heads
    )


def musa_fused_mul_add(self: Tensor, bias: Tensor, scale: float, accurate: bool = True) -> Tensor:
    """`self * scale + bias`: a new tensor if `accurate`, and otherwise written to `bias`."""
    return rk.scaled_add(self, bias, x_scale=scale, out=None if accurate else bias)


def musa_fused_gemv(
    x: Tensor,
    qweight: Tensor,
    x_scales: Tensor | None = None,
    qweight_scales: Tensor | None = None,
    use_swigelu: bool = False,
    use_rms_norm: bool = False,
    gamma: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """`rk.linear`, then SwiGLU or an RMS normalisation of the result.

    The weight is 16-bit, or e4m3 in square blocks, or else with scales int4. That is offset by 8 if
    it has groups, and two's complement with one scale a row. `x_scales` go with an e4m3 `x`.
    """
    if use_rms_norm and (use_swigelu or gamma is None):
        raise ValueError("use_rms_norm needs gamma, and excludes use_swigelu")
    is_fp8 = qweight.dtype == torch.float8_e4m3fn
    y = rk.linear(
        *_operands(x, x_scales, qweight, qweight_scales, qweight_scales is not None and not is_fp8),
        activation="silu" if use_swigelu else None,
        gated=use_swigelu,
        out_dtype=torch.bfloat16 if is_fp8 else x.dtype,
    )
    return rk.rmsnorm(y, gamma, eps=eps, out=y) if use_rms_norm else y


def musa_fused_moe_gemv(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    A_scale: Tensor | None,
    B_scale: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    mul_routed_weight: bool,
    topk: int,
    use_int4_w4a16: bool,
    use_swigelu: bool,
) -> None:
    """`C[t, j] = B[topk_ids[t, j]] @ A[t]`, in the formats of `musa_fused_gemv`.

    An id of no expert gives zeros. The routing weight multiplies both halves before SwiGLU.
    """
    order = rk.moe_sort(topk_ids.view(len(A), topk), num_experts=len(B))
    x = rk.gather_rows(A, order.tokens)
    x_scales = None if A_scale is None else rk.gather_rows(A_scale, order.tokens)
    operands = _operands(x, x_scales, B, B_scale, use_int4_w4a16)
    y = rk.grouped_linear(*operands, order.offsets, out_dtype=C.dtype)
    weights = topk_weights.reshape(-1, 1) if mul_routed_weight else None
    out = C.view(len(y), C.shape[-1])
    y = rk.moe_combine(y, weights, order.rows.view(-1, 1), out=None if use_swigelu else out)
    if use_swigelu:
        rk.gated_activation(y, out=out)


def _operands(
    x: Tensor, x_scales: Tensor | None, weight: Tensor, scales: Tensor | None, is_int4: bool
) -> tuple[Any, Any]:
    if not is_int4 and weight.dtype != torch.float8_e4m3fn:
        return x, weight
    if scales is None:
        raise ValueError("the weight is quantized, but its scales are None")
    groups = scales.shape[-1]
    size = 128 if groups == 1 else -(-x.shape[-1] // groups)
    if not is_int4:
        if x.dtype == weight.dtype:
            x = rk.Quantized(x, x_scales, rk.Format("e4m3", (1, size)))
        return x, rk.Quantized(weight, scales, rk.Format("e4m3", (size, size)))
    if groups == 1:
        format = rk.Format("int4", (1, -1), scales.dtype)
        return x, rk.Quantized(weight.view(torch.uint8), scales, format)
    words = weight.view(torch.int32)
    return x, rk.import_weight(words, scales, source="compressed-tensors", group_size=size)
