"""Quantizing activations."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import offsets_of, to_fp8
from rtkernels.compat.xllm._operands import ACTIVATIONS, quantize_rows, quantized, run_of

LEAST_MAGNITUDE = 448 * 1e-12  # keeps a measured scale of e4m3 at 1e-12 or more


def scaled_quantize(
    *,
    x: Tensor,
    smooth: Tensor | None,
    zero: Tensor | None = None,
    token_count: Tensor | None = None,
    gather_index: Tensor | None = None,
    gather_index_start_position: Tensor | None = None,
    output: Tensor | None = None,
    output_scale: Tensor | None = None,
    act_mode: str = "none",
    active_coef: float = 1.0,
    is_gated: bool = False,
    quant_type: torch.dtype = torch.int8,
) -> tuple[Tensor, Tensor]:
    """Codes and a scale for each row of `activation(x)[gather_index] * smooth[its expert]`."""
    if zero is not None:
        refuse("xllm.scaled_quantize", "zero", "leave it None, as xLLM also requires")
    if act_mode == "swish" and active_coef != 1:
        refuse("xllm.scaled_quantize", "swish with an active_coef", "leave it 1")
    if act_mode != "none":
        op: Any = rk.gated_activation if is_gated else rk.activation
        x = op(x, activation=ACTIVATIONS.get(act_mode, act_mode))
    rows, first = gather_index, gather_index_start_position
    if rows is not None and first is not None:
        rows = run_of(rows, first, len(rows) - first)
    shape = x.shape if rows is None else (len(rows), x.shape[1])
    if output is None:
        output = x.new_empty(shape, dtype=quant_type)
    if output_scale is None:
        output_scale = x.new_empty(shape[:-1], dtype=torch.float32)
    offsets = None if token_count is None else offsets_of(token_count)
    scales = output_scale.view(shape[:-1])
    quantize_rows(x, output, scales, smoothing=smooth, offsets=offsets, rows=rows)
    return output, output_scale


def fp8_scaled_quantize(
    *, input: Tensor, output: Tensor | None = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """e4m3 codes and their one scale, which is measured unless it is given."""
    if output is None:
        output = input.new_empty(input.shape, dtype=torch.float8_e4m3fn)
    if scale is not None:
        return to_fp8(input, scale, output), scale
    out = quantized(output, input.new_empty((), dtype=torch.float32), -1)
    rk.quantize(input, out.format, min_abs=LEAST_MAGNITUDE, out=out)
    return output, out.scales


def static_scaled_fp8_quant(*, output: Tensor, input: Tensor, scale: Tensor) -> None:
    """`output = input / scale`, saturated."""
    to_fp8(input, scale, output)
