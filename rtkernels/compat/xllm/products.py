"""Matrix products. A weight is `[out_features, in_features]`, unless `trans_b` is False."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import multiply, offsets_of
from rtkernels.compat.xllm._operands import quantized

Tensors = Sequence[Tensor] | None

BLOCK = 128, 128


def matmul(
    *,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Tensor:
    """`alpha * a @ b.T + beta * c + bias`, with one `b` or one for each matrix of `a`."""
    if b.ndim == 2 and alpha == 1 and (c is None or beta == 0):
        return rk.linear(a, b, bias=bias)
    if b.ndim == 2 or len(b) == 1:
        sums = rk.linear(a, b.view(b.shape[-2:]), out_dtype=torch.float32)
    else:
        sums = a.new_empty(len(b), a.shape[1], b.shape[1], dtype=torch.float32)
        rk.batched_linear(a.expand(len(b), -1, -1).transpose(0, 1), b, out=sums.transpose(0, 1))
    sums = _plus(sums, alpha, c, beta)
    return _plus(sums, 1.0, bias, 1.0).to(a.dtype)


def _plus(sums: Tensor, alpha: float, term: Tensor | None, beta: float) -> Tensor:
    if term is None or beta == 0:
        return sums if alpha == 1 else multiply(sums, alpha)
    return rk.scaled_add(sums, term.expand(sums.shape), x_scale=alpha, y_scale=beta)


def scaled_matmul(
    *,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor,
    output_dtype: torch.dtype,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    act_mode: str = "none",
    quant_bit_size: int = 8,
    alpha: float = 1.0,
    beta: float = 1.0,
    use_hp_active: bool = False,
    a_quant_bit_size: int = -1,
    a_calib: Tensor | None = None,
    b_calib: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """`alpha * activation(a @ b.T + bias) + beta * c`, with scales per row, group or block."""
    if 4 in (quant_bit_size, a_quant_bit_size) or a_calib is not None or b_calib is not None:
        refuse("xllm.scaled_matmul", "4 bits, a_calib or b_calib", "use 8 bits, as xLLM requires")
    operands = _scaled(a, a_scale), _scaled(b, b_scale)
    options: dict[str, Any] = dict(bias=bias, activation=None if act_mode == "none" else act_mode)
    if output is None:
        output = a.new_empty(*a.shape[:-1], len(b), dtype=output_dtype)
    if alpha == 1 and c is None:
        return rk.linear(*operands, **options, out=output)
    sums = rk.linear(*operands, **options, out_dtype=torch.float32)
    return output.copy_(_plus(sums, alpha, c, beta))


def fp8_scaled_matmul(
    *,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    output: Tensor | None = None,
    output_dtype: torch.dtype,
    input_shape: Sequence[int] | None = None,
) -> Tensor:
    """`a @ b.T + bias`, with the leading axes of `input_shape`."""
    dtype = output_dtype if output is None else None
    y = rk.linear(_scaled(a, a_scale), _scaled(b, b_scale), bias=bias, out_dtype=dtype, out=output)
    return y if input_shape is None else y.view(*input_shape[:-1], len(b))


def _scaled(codes: Tensor, scales: Tensor | None) -> Any:
    """The shape of the scales tells what shares one: all, a row, a group in a row, or a block."""
    if scales is None:
        return codes
    if scales.numel() == 1:
        return quantized(codes, scales.reshape(()), -1)
    if scales.ndim < codes.ndim:
        return quantized(codes, scales)
    (rows, width), (row_blocks, groups) = codes.shape[-2:], scales.shape[-2:]
    block = (1, -1 if groups == 1 else width // groups) if row_blocks == rows else BLOCK
    return quantized(codes, scales, block)


def group_gemm(
    *,
    a: Tensor | None = None,
    b: Tensor | None = None,
    token_count: Tensor | None = None,
    output: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    quant_flag: Sequence[int] | None = None,
    max_dim: int = 0,
    trans_a: bool = False,
    trans_b: bool = False,
    a_quant_bit: int = -1,
    x_list: Tensors = None,
    weight_list: Tensors = None,
    bias_list: Tensors = None,
    scale_list: Tensors = None,
    offset_list: Tensors = None,
    antiquant_scale_list: Tensors = None,
    antiquant_offset_list: Tensors = None,
    per_token_scale_list: Tensors = None,
    group_list: Tensor | None = None,
    activation_input_list: Tensors = None,
    activation_quant_scale_list: Tensors = None,
    activation_quant_offset_list: Tensors = None,
    split_item: int | None = 2,
    group_type: int | None = 0,
    group_list_type: int | None = 1,
    act_type: int | None = None,
    tuning_config: Sequence[int] | None = None,
    output_dtype: torch.dtype | None = None,
    combine_idx: Tensor | None = None,
) -> Tensor:
    """Each expert's rows of `a` times its matrix. A list of one tensor stands for that tensor."""
    a, b, bias = _only(x_list, a), _only(weight_list, b), _only(bias_list, None)
    a_scale = _only(per_token_scale_list, a_scale)
    b_scale = _only(scale_list or antiquant_scale_list, b_scale)
    counts = token_count if group_list is None else group_list
    if a is None or b is None or counts is None:
        raise ValueError("an operand is missing; expected a, b, and token_count or group_list")
    fused = activation_input_list or activation_quant_scale_list or activation_quant_offset_list
    if fused or act_type or offset_list or antiquant_offset_list or combine_idx is not None:
        refuse(
            "xllm.group_gemm",
            "act_type, combine_idx, or lists of offsets or for an activation",
            "use rk.grouped_linear",
        )
    if b.ndim != 3 or group_type or split_item not in (2, 3) or group_list_type not in (0, 1):
        refuse("xllm.group_gemm", "groups other than runs of rows", "use rk.linear for each")
    if a_quant_bit == 4 or 4 in (quant_flag or ()):
        refuse("xllm.group_gemm", "4 bits", "give rk.grouped_linear a Quantized of int4")
    if bias is not None and not bias.is_floating_point():
        refuse("xllm.group_gemm", "an integer bias", "multiply it by the scales")
    if quant_flag and b_scale is not None:
        b_scale = b_scale.permute(1, 2, 0)  # from [groups, experts, out_features]
    if a_scale is not None and a_scale.ndim == 2:
        a_scale = a_scale.T
    weights = b if trans_b else b.mT
    weights = weights if weights.stride(-1) == 1 else _dense(weights)
    is_summed = group_list is not None and group_list_type == 0
    return rk.grouped_linear(
        _scaled(a.T.contiguous() if trans_a else a, a_scale),
        _scaled(weights, b_scale),
        torch.nn.functional.pad(counts, (1, 0)) if is_summed else offsets_of(counts),
        bias=bias,
        out_dtype=output_dtype if output is None else None,
        out=output,
    )


def _only(tensors: Tensors, otherwise: Tensor | None) -> Tensor | None:
    if tensors and len(tensors) > 1:
        refuse("xllm.group_gemm", "lists of several tensors", "stack them at load")
    return tensors[0] if tensors else otherwise


@kept
def _dense(weights: Tensor) -> Tensor:
    return weights.contiguous()
