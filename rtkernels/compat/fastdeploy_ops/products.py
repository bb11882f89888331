"""Quantizers, and products of quantized matrices."""

from typing import Any

from paddle import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.fastdeploy_ops._kernels import launch
from rtkernels.compat.fastdeploy_ops._tensors import as_matrix

GROUP_SIZE = 128
HADAMARD_SIZE = 32
LEAST_ABS = 1e-10  # that a group's scale is measured with

_BY_COLUMN = rk.Format("e4m3", scale_layout="transposed")
_ELEMENTS = dict(int8="int8", float8_e4m3fn="e4m3", float8_e5m2="e5m2")


def per_token_quant(input: Tensor, block_size: int) -> list[Tensor]:
    """Codes, and a scale for each token and group of columns."""
    _check_groups(block_size)
    result = rk.quantize(input, rk.FP8_GROUP, min_abs=LEAST_ABS)
    return [result.values, result.scales]


def per_token_quant_padding(input: Tensor, block_size: int) -> list[Tensor]:
    """The scales are a column-major view, with rows up to a multiple of 4."""
    _check_groups(block_size)
    result = rk.quantize(input, _BY_COLUMN, min_abs=LEAST_ABS)
    return [result.values, result.scales.T]


def masked_per_token_quant(
    input: Tensor, recv_expert_count: Tensor, block_size: int
) -> list[Tensor]:
    """Of the first rows of each expert's slab. Each slab's scales are a column-major view."""
    _check_groups(block_size)
    result = rk.quantize(input, _BY_COLUMN, min_abs=LEAST_ABS, valid_tokens=recv_expert_count)
    return [result.values, result.scales.transpose([0, 2, 1])[:, : input.shape[1]]]


def _check_groups(block_size: int) -> None:
    if block_size != GROUP_SIZE:
        refuse("*per_token_quant*", "a block_size other than 128", "see rk.quantize")


def static_scaled_fp8_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    codes = rk.Quantized(out, scale.new_empty([]), rk.FP8_TENSOR)
    rk.quantize(input, rk.FP8_TENSOR, scale=scale.reshape([]), out=codes)


def dynamic_scaled_fp8_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    rk.quantize(input, rk.FP8_TENSOR, out=rk.Quantized(out, scale.reshape([]), rk.FP8_TENSOR))


def dynamic_per_token_scaled_fp8_quant(
    out: Tensor, input: Tensor, scales: Tensor, scale_ub: float
) -> None:
    """A positive `scale_ub` bounds a row's largest magnitude, not its scale."""
    x = as_matrix(input)
    codes = rk.Quantized(as_matrix(out), scales.flatten()[: len(x)], rk.FP8_ROW)
    rk.quantize(x, rk.FP8_ROW, max_abs=scale_ub if scale_ub > 0 else None, out=codes)


def dequant_int8(input: Tensor, out_scale: Tensor, dtype: str) -> Tensor:
    """The int32 sums of a product, times a scale for each column."""
    return rk.dequantize(rk.Quantized(input, out_scale, rk.Format("int32", (-1, 1))), dtype=dtype)


def fused_hadamard_quant_fp8(input: Tensor, scale: float) -> Tensor:
    return _hadamard(input.reshape([-1, HADAMARD_SIZE]), rk.FP8_TENSOR, scale).reshape(input.shape)


def moe_fused_hadamard_quant_fp8(
    input: Tensor, scale: Tensor, topk_ids: Tensor, top_k: int, intermediate_size: int, tiled: bool
) -> Tensor:
    """A row for each choice, over its expert's scale. Unless `tiled`, `input` has one a token."""
    x = input.reshape([-1, 1, intermediate_size]).contiguous()
    copies = 1 if tiled else top_k
    x = x.as_strided([len(x), copies, intermediate_size], [intermediate_size, 0, 1], x.offset)
    scales = rk.gather_rows(scale.reshape([-1, 1]), topk_ids.flatten()[: len(x) * copies])
    return as_matrix(_hadamard(x, rk.FP8_ROW, scales.reshape([len(x), copies, 1])))


def _hadamard(x: Tensor, format: rk.Format, scale: Any) -> Tensor:
    codes = rk.hadamard_transform(x, size=HADAMARD_SIZE, scale=1.0, quant=format, quant_scale=scale)
    return codes.values


def cutlass_scaled_mm(
    c: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    """`c = a @ b.T + bias`, where each operand has one scale or one for each row."""
    bias = None if bias is None else bias.flatten()
    rk.linear(_scaled(a, a_scales), _scaled(b, b_scales), bias=bias, out=c)


def cutlass_scaled_mm_azp(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    azp_adj: Tensor,
    azp: Tensor | None,
    bias: Tensor | None,
) -> None:
    """As `cutlass_scaled_mm`, with `azp[row] * azp_adj[column]` taken from each integer sum."""
    product = rk.linear(_scaled(a, a_scales), _scaled(b, b_scales), out_dtype="float32")
    if c.shape != product.shape:
        raise ValueError(f"c has shape {list(c.shape)}; expected {list(product.shape)}")
    vectors = dict(a_scales=a_scales, b_scales=b_scales, azp_adj=azp_adj, azp=azp, bias=bias)
    vectors = {name: x.flatten() for name, x in vectors.items() if x is not None}
    for name, sizes in dict(azp_adj=[len(b)], bias=[len(b)], azp=[len(a), 1]).items():
        if name in vectors and len(vectors[name]) not in sizes:
            raise ValueError(f"{name} has {len(vectors[name])} elements; expected {sizes[0]}")
    launch("subtract_zero_points", vectors, len(c), product=product, c=c)


def cutlass_fp8_fp8_half_gemm_fused(
    x: Tensor,
    y: Tensor,
    bias: Tensor | None,
    transpose_x: bool,
    transpose_y: bool,
    scale: float,
    output_dtype: str,
    activation_type: str,
) -> Tensor:
    """`activation(scale * x @ y.T + bias)`. `y` is one matrix, or has the leading axes of `x`."""
    if transpose_x or not transpose_y:
        refuse(
            "cutlass_fp8_fp8_half_gemm_fused",
            "transpose_x=True or transpose_y=False",
            "make K the last axis of both",
        )
    activation = None if activation_type in ("", "identity") else activation_type
    factor, one = (x.new_full([], value, dtype="float32") for value in (scale, 1))
    if y.ndim == 2:
        operands = _scaled(x, factor), _scaled(y, one)
        return rk.linear(*operands, bias=bias, activation=activation, out_dtype=output_dtype)
    out = x.new_empty([*x.shape[:-1], y.shape[-2]], dtype=output_dtype)
    x, y, results = (z.flatten(0, -3) for z in (x, y, out))
    rk.batched_linear(
        *(_scaled(x.transpose([1, 0, 2]), factor), _scaled(y, one)),
        bias=None if bias is None else bias.as_strided(y.shape[:2], [0, 1], bias.offset),
        activation=activation,
        out=results.transpose([1, 0, 2]),
    )
    return out


def _scaled(codes: Tensor, scales: Tensor) -> rk.Quantized:
    if (dtype := rk.DType(codes.dtype)) not in _ELEMENTS:
        raise TypeError(f"an operand has dtype {dtype}; expected one of {', '.join(_ELEMENTS)}")
    scales = scales.flatten()
    if len(scales) == 1:
        return rk.Quantized(codes, scales.reshape([]), rk.Format(_ELEMENTS[dtype], -1))
    return rk.Quantized(codes, scales, rk.Format(_ELEMENTS[dtype], (1, -1)))
