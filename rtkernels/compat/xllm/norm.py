"""Norms and activations."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import is_tracing
from rtkernels.compat._tensors import into_fp8
from rtkernels.compat.xllm._operands import ACTIVATIONS, one_of, quantize_rows, quantized


def fused_layernorm(
    *,
    input: Tensor,
    output: Tensor | None = None,
    residual: Tensor | None = None,
    weight: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    residual_out: Tensor | None = None,
    smooth_quant_scale: Tensor | None = None,
    normed_out: Tensor | None = None,
    mode: str = "rmsnorm",
    eps: float,
    store_output_before_norm: bool = False,
    store_output_after_norm: bool = False,
    dynamic_quant: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The norm of `input + bias + residual`, and that sum.

    The sum goes to `residual_out` with `store_output_before_norm`, and otherwise to `residual`.
    With `quant_scale`, the norm is multiplied by it and rounded to the codes of `output`;
    `dynamic_quant` first divides each token by a scale, which goes to `smooth_quant_scale`.
    """
    is_layernorm = one_of("mode", mode, "rmsnorm", "layernorm") == "layernorm"
    if dynamic_quant and (quant_scale is None or smooth_quant_scale is None):
        raise ValueError("dynamic_quant is True; expected quant_scale and smooth_quant_scale")
    if store_output_before_norm and residual_out is not None and residual_out is not residual:
        residual = residual_out.zero_() if residual is None else residual_out.copy_(residual)
    out = output if quant_scale is None else normed_out if store_output_after_norm else None
    options: dict[str, Any] = dict(eps=eps, bias=beta if is_layernorm else None, input_bias=bias)
    if residual is None:
        normed = (rk.layernorm if is_layernorm else rk.rmsnorm)(input, weight, **options, out=out)
    else:
        add_norm: Any = rk.add_layernorm if is_layernorm else rk.add_rmsnorm
        normed, _ = add_norm(input, residual, weight, **options, out=out)
    if quant_scale is None:
        return normed, residual
    output = torch.empty_like(normed, dtype=torch.int8) if output is None else output
    rows, smoothing = normed.view(-1, quant_scale.numel()), quant_scale.flatten()
    codes = output.view(rows.shape)
    if dynamic_quant and smooth_quant_scale is not None:
        quantize_rows(rows, codes, smooth_quant_scale.view(-1), smoothing=smoothing)
    else:
        static = quantized(codes, smoothing.new_empty(()), -1)
        rk.quantize(rows, static.format, scale=1.0, smoothing=smoothing, out=static)
    return output, residual


def gemma_rms_norm(
    *,
    x: Tensor,
    gamma: Tensor,
    epsilon: float,
    rstd_out: Tensor | None = None,
    norm_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives `norm_out` and `rstd_out`. The norm spans the axes of `gamma`, which has 1 added."""
    rows = x.flatten(-gamma.ndim)
    out = None if norm_out is None else norm_out.view(rows.shape)
    normed, rstd = rk.rmsnorm(
        rows, gamma.flatten(), eps=epsilon, weight_offset=1.0, return_rstd=True, out=out
    )
    rstd = rstd.view(*rstd.shape, *[1] * gamma.ndim)
    return normed.view(x.shape), rstd if rstd_out is None else rstd_out.copy_(rstd)


def rms_norm_static_fp8_quant(
    *, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> Tensor:
    """The norm over `scale`, in e4m3."""
    codes = input.new_empty(input.shape, dtype=torch.float8_e4m3fn)
    rk.rmsnorm(input, weight, eps=epsilon, **into_fp8(codes, scale))
    return codes


def fused_add_rms_norm_static_fp8_quant(
    *, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The same of `residual += input`, which it also gives."""
    codes = input.new_empty(input.shape, dtype=torch.float8_e4m3fn)
    rk.add_rmsnorm(input, residual, weight, eps=epsilon, **into_fp8(codes, scale))
    return codes, residual


def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`rk.l2_normalize`."""
    return rk.l2_normalize(x, eps=eps)


def gated_layer_norm(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float,
    z: Tensor | None = None,
    group_size: int = -1,
    norm_before_gate: bool = True,
    is_rms_norm: bool = True,
) -> Tensor:
    """`rk.gated_norm` with SiLU. Without `z` the gate is `relu(1)`, which changes nothing."""
    return rk.gated_norm(
        x,
        x.new_ones(x.shape[-1]).expand(x.shape) if z is None else z,
        weight,
        bias,
        kind="rms" if is_rms_norm else "layer",
        eps=eps,
        group_size=group_size if group_size > 0 else None,
        activation="relu" if z is None else "silu",
        norm_before_gate=norm_before_gate,
    )


def active(
    *,
    input: Tensor,
    output: Tensor | None = None,
    bias: Tensor | None = None,
    cusum_token_count: Tensor | None = None,
    act_mode: str,
    is_gated: bool = True,
    start_expert_id: int = 0,
    expert_size: int = 0,
) -> Tensor:
    """The activation of `input` plus its expert's bias. Row 0 is the first of `start_expert_id`."""
    offsets = None
    if bias is not None and cusum_token_count is not None:
        offsets = cusum_token_count[start_expert_id : start_expert_id + len(bias) + 1]
        offsets = offsets - offsets[0]
    op: Any = rk.gated_activation if is_gated else rk.activation
    options = dict(activation=ACTIVATIONS.get(act_mode, act_mode), bias=bias, offsets=offsets)
    # xLLM's experts write over the gate's half of the input, which a graph does not show.
    if output is not None and (is_tracing() or torch._C._is_alias_of(input, output)):
        return output.copy_(op(input, **options))
    return op(input, **options, out=output)
