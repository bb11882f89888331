"""Products with the packed weights of AWQ, GPTQ, Marlin and QServe."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat._library import opaque
from rtkernels.compat.sgl_kernel import _exllama_layout
from rtkernels.compat.sgl_kernel._marlin_layout import fp4_weight, fp8_weight, integer_weight
from rtkernels.compat.sgl_kernel._packed import given, group_size
from rtkernels.compat.sgl_kernel.gemm._products import by_row
from rtkernels.compat.sgl_kernel.scalar_type import ScalarType

MARLIN_TYPES = ("uint4", "uint8", "uint4b8", "uint8b128", "float8_e4m3fn", "float4_e2m1f")


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """`[in_features, out_features]`, in the dtype of `scales`."""
    size = group_size(qweight.shape[0], scales.shape[0])
    weight = rk.import_weight(qweight, scales, source="awq", zeros=qzeros, group_size=size)
    return rk.dequantize(weight, dtype=scales.dtype).T.contiguous()


def gptq_shuffle(q_weight: Tensor, q_perm: Tensor, bit: int) -> None:
    """Reorders the codes in place for `gptq_gemm`; the inputs by `q_perm`, unless it is empty."""
    order = given(q_perm)
    q_weight.copy_(
        _exllama_layout.shuffled(
            q_weight, bit, None if order is None else order.to(q_weight.device)
        )
    )


def gptq_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_gptq_qzeros: Tensor,
    b_gptq_scales: Tensor,
    b_g_idx: Tensor,
    use_shuffle: bool,
    bit: int,
) -> Tensor:
    """`rk.linear` with a GPTQ checkpoint's tensors, in 2, 3, 4 or 8 bits.

    `b_g_idx` is empty, or each input's group, or with `use_shuffle` the `q_perm` of `gptq_shuffle`.
    """
    return _gptq_gemm(a, b_q_weight, b_gptq_qzeros, b_gptq_scales, given(b_g_idx), use_shuffle, bit)


@opaque
def _gptq_gemm(
    a: Tensor,
    words: Tensor,
    zeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    is_shuffled: bool,
    bits: int,
) -> Tensor:
    return rk.linear(a, _exllama_layout.weight(words, zeros, scales, g_idx, is_shuffled, bits))


def gptq_marlin_gemm(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor,
    b_q_type: ScalarType,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool = True,
    use_atomic_add: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Tensor:
    """`rk.linear` with codes, scales and zero points in Marlin's layouts.

    Act-order takes the `perm` that the weight was repacked with, and the sorted `g_idx`.
    """
    if str(b_q_type) not in MARLIN_TYPES:
        raise ValueError(f"b_q_type is {b_q_type}; expected one of {', '.join(MARLIN_TYPES)}")
    if (*a.shape, b_scales.shape[-1]) != (size_m, size_k, size_n):
        raise ValueError(
            f"a and b_scales have shapes {list(a.shape)} and {list(b_scales.shape)};"
            f" expected [{size_m}, {size_k}] and [groups, {size_n}]"
        )
    zeros, global_scale = given(b_zeros), given(global_scale)
    if (zeros is None) == (b_q_type.is_integer() and not b_q_type.has_bias()):
        raise ValueError("b_zeros goes with a b_q_type of uint4 or uint8, and with no other")
    if zeros is not None and zeros.is_floating_point() != is_zp_float:
        raise ValueError(f"b_zeros has dtype {zeros.dtype}, but is_zp_float is {is_zp_float}")
    if (global_scale is None) == (str(b_q_type) == "float4_e2m1f"):
        raise ValueError("global_scale goes with a b_q_type of float4_e2m1f, and with no other")
    weight = b_q_weight, b_scales, global_scale, zeros, given(g_idx), given(perm)
    return _marlin_gemm(a, *weight, b_q_type.size_bits, b_q_type.is_integer(), c)


@opaque
def _marlin_gemm(
    a: Tensor,
    words: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    groups: Tensor | None,
    order: Tensor | None,
    bits: int,
    is_integer: bool,
    out: Tensor | None = None,
) -> Tensor:
    if is_integer:
        return rk.linear(a, integer_weight(words, bits, scales, zeros, groups, order), out=out)
    if order is not None:
        a = a.index_select(-1, order)
    weight = (
        fp8_weight(words, scales)
        if global_scale is None
        else fp4_weight(words, scales, global_scale)
    )
    return rk.linear(a, weight, out=out)


@opaque
def qserve_w4a8_per_chn_gemm(
    in_feats: Tensor,
    kernel: Tensor,
    wscales: Tensor,
    ascales: Tensor,
    w_szs: Tensor,
    a_ssums: Tensor,
    out_feats: Tensor | None = None,
) -> Tensor:
    """The scaled product with unsigned codes, less the outer product of `a_ssums` and `w_szs`."""
    weight = _qserve_weight(kernel, wscales, None, None)
    y = rk.linear(by_row(in_feats, ascales, "int8"), weight, out_dtype=torch.float32)
    y = rk.linear(a_ssums.reshape(-1, 1), _negated(w_szs).view(-1, 1), residual=y)
    return y.half() if out_feats is None else out_feats.copy_(y)


@opaque
def qserve_w4a8_per_group_gemm(
    in_feats: Tensor,
    kernel: Tensor,
    zeros: Tensor,
    scales_i8: Tensor,
    wscales: Tensor,
    ascales: Tensor,
    out_feats: Tensor | None = None,
) -> Tensor:
    """`rk.linear` of int8 rows by QServe's weights with two levels of scales, in float16."""
    weight = _qserve_weight(kernel, wscales, zeros, scales_i8)
    x = by_row(in_feats, ascales, "int8")
    return rk.linear(x, weight, out_dtype=torch.float16, out=out_feats)


@kept
def _qserve_weight(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, group_scales: Tensor | None
) -> Any:
    scales = scales.flatten()
    zeros = torch.zeros_like(scales) if zeros is None else zeros
    return rk.prepare_weight(
        rk.import_weight(codes, scales, source="qserve", zeros=zeros, group_scales=group_scales)
    )


@kept
def _negated(x: Tensor) -> Tensor:
    return -x
