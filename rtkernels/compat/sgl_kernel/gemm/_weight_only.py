"""Products with the packed weights of AWQ, GPTQ, Marlin and QServe."""

import dataclasses

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.sgl_kernel._marlin_layout import fp4_weight, fp8_weight, integer_weight
from rtkernels.compat.sgl_kernel._packed import (
    given,
    group_size,
    grouped_weight,
    imported_codes,
    stored_codes,
    unpacked_zeros,
)
from rtkernels.compat.sgl_kernel.gemm._products import by_row
from rtkernels.compat.sgl_kernel.scalar_type import ScalarType, scalar_types

MARLIN_TYPES = ("uint4", "uint8", "uint4b8", "uint8b128", "float8_e4m3fn", "float4_e2m1f")


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """`[in_features, out_features]`, in the dtype of `scales`."""
    size = group_size(len(qweight), len(scales))
    weight = rk.import_weight(qweight, scales, source="awq", zeros=qzeros, group_size=size)
    return rk.dequantize(weight, dtype=scales.dtype).T.contiguous()


def gptq_shuffle(q_weight: Tensor, q_perm: Tensor, bit: int) -> None:
    """Repacks in place for `gptq_gemm`. 3-bit codes stay as they are: ours would not fit."""
    if bit != 3:
        features = q_weight.shape[1]
        codes = imported_codes(q_weight, "gptq", bit, features, q_perm)
        stored_codes(q_weight, features).copy_(codes.view(torch.uint8))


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
    scales, groups = b_gptq_scales, given(b_g_idx)
    if use_shuffle and bit != 3:
        codes, zeros = stored_codes(b_q_weight, scales.shape[1]), unpacked_zeros(b_gptq_qzeros, bit)
        return rk.linear(
            _reordered(a, groups), grouped_weight(codes, f"int{bit}", scales, zeros + 1)
        )
    size = group_size(a.shape[-1], len(scales))
    if use_shuffle and groups is not None:
        groups = groups.argsort() // size
    weight = rk.import_weight(
        b_q_weight,
        scales,
        source="gptq_v2",
        bits=bit,
        zeros=b_gptq_qzeros,
        g_idx=groups,
        group_size=size if groups is None else None,
    )
    assert weight.zeros is not None
    return rk.linear(a, dataclasses.replace(weight, zeros=weight.zeros + 1))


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
    """`rk.linear` with a weight from `gptq_marlin_repack` or `awq_marlin_repack`.

    Scales and zero points are in Marlin's order. Act-order takes the `perm` that the weight was
    repacked with, and the sorted `g_idx`.
    """
    if b_q_type not in (getattr(scalar_types, name) for name in MARLIN_TYPES):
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
    if (global_scale is None) == (b_q_type == scalar_types.float4_e2m1f):
        raise ValueError("global_scale goes with a b_q_type of float4_e2m1f, and with no other")
    if global_scale is not None:
        weight = fp4_weight(b_q_weight, b_scales, global_scale)
    elif b_q_type.is_floating_point():
        weight = fp8_weight(b_q_weight, b_scales)
    else:
        groups = None if is_k_full else given(g_idx)
        weight = integer_weight(b_q_weight, b_q_type.size_bits, b_scales, zeros, groups)
    return rk.linear(_reordered(a, given(perm)), weight, out=c)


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
    scales = wscales.flatten()
    weight = rk.import_weight(kernel, scales, source="qserve", zeros=torch.zeros_like(scales))
    product = rk.linear(by_row(in_feats, ascales, "int8"), weight, out_dtype=torch.float32)
    offsets = rk.linear(a_ssums.reshape(-1, 1), w_szs.reshape(-1, 1), out_dtype=torch.float32)
    y = rk.scaled_add(product, offsets, y_scale=-1.0, out=product)
    return y.half() if out_feats is None else out_feats.copy_(y)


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
    weight = rk.import_weight(
        kernel, wscales.flatten(), source="qserve", zeros=zeros, group_scales=scales_i8
    )
    x = by_row(in_feats, ascales, "int8")
    return rk.linear(x, weight, out_dtype=torch.float16, out=out_feats)


def _reordered(a: Tensor, columns: Tensor | None) -> Tensor:
    return a if columns is None else a.index_select(-1, columns)
