"""Routing and experts in one call, on weights that are reordered for TensorRT-LLM's kernels.

Each has three factors per expert: for the first product's gate half, for its up half, which also
scales the result for quantizing, and for the second product. Biases, limits and betas apply to the
sums before these factors.
"""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat._library import opaque
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import with_scales
from rtkernels.compat.flashinfer._layouts import (
    TILED,
    block_format,
    block_scaled_weight,
    with_plain_scales,
)
from rtkernels.compat.flashinfer.fused_moe._experts import FP8_EXPERT, Experts
from rtkernels.compat.flashinfer.tllm_enums import GatedActType, RoutingMethodType, WeightLayout

ROUTERS: dict[int, dict[str, Any]] = {
    RoutingMethodType.Default: dict(renormalize=False),
    RoutingMethodType.Renormalize: {},
    RoutingMethodType.DeepSeekV3: dict(scoring="sigmoid"),
    RoutingMethodType.Llama4: dict(scoring="sigmoid", renormalize=False),
    RoutingMethodType.RenormalizeNaive: {},
    RoutingMethodType.TopK: dict(scoring="none", renormalize=False),
}


@opaque
def trtllm_fp8_per_tensor_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    tile_tokens_dim: int = 8,
    routing_method_type: int = 0,
    enable_pdl: bool | None = None,
) -> Tensor:
    """FP8 experts, interleaved and shuffled for tiles of 128. The result is bfloat16."""
    routing = top_k, n_group, topk_group, routed_scaling_factor, routing_method_type
    weights, ids = _route(routing_logits, routing_bias, *routing)
    down_scales = output2_scales_scalar * output1_scales_scalar / output1_scales_gate_scalar
    experts = Experts(
        rk.Quantized(gemm1_weights, output1_scales_gate_scalar, FP8_EXPERT),
        rk.Quantized(gemm2_weights, down_scales, FP8_EXPERT),
        local_expert_offset,
        is_interleaved=True,
        shuffle_block=32,
    ).arranged()
    if not use_routing_scales_on_input:
        return experts.run(with_scales(hidden_states), weights, ids, _result(ids, experts))
    codes = hidden_states[:, None].expand(-1, top_k, -1).flatten(0, 1)  # a token for each choice
    y, rows = experts.by_choice(
        rk.Quantized(codes, weights.view(-1, 1), rk.FP8_ROW), ids.view(-1, 1), torch.bfloat16
    )
    return rk.moe_combine(y, None, rows.view(ids.shape))


@opaque
def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    tile_tokens_dim: int = 8,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    enable_pdl: bool | None = None,
) -> Tensor:
    """FP8 experts in blocks, perhaps shuffled for tiles of 64. Tokens' scales are transposed."""
    routing = top_k, n_group, topk_group, routed_scaling_factor, routing_method_type
    weights, ids = _route(routing_logits, routing_bias, *routing)
    experts = Experts(
        rk.Quantized(_by_row(gemm1_weights, weight_layout), gemm1_weights_scale, rk.FP8_BLOCK),
        rk.Quantized(_by_row(gemm2_weights, weight_layout), gemm2_weights_scale, rk.FP8_BLOCK),
        local_expert_offset,
        shuffle_block=16 if use_shuffled_weight else 0,
        input_quant=rk.FP8_GROUP,
    ).arranged()
    x = rk.Quantized(hidden_states, hidden_states_scale.T, rk.FP8_GROUP)
    return experts.run(x, weights, ids, _result(ids, experts))


@opaque
def trtllm_fp4_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    tile_tokens_dim: int = 8,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gated_act_type: int = 0,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
) -> list[Tensor]:
    """NVFP4 or MXFP4 experts, interleaved and shuffled for tiles of 128.

    The list holds the bfloat16 result; or without `do_finalize` a row for each choice, the choices'
    weights and each one's row.
    """
    routing = top_k, n_group, topk_group, routed_scaling_factor, routing_method_type
    weights, ids = _route(routing_logits, routing_bias, *routing)
    experts = _fp4_experts(
        (gemm1_weights, gemm1_weights_scale, gemm1_bias),
        (gemm2_weights, gemm2_weights_scale, gemm2_bias),
        (gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
        (output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar),
        local_expert_offset,
        gated_act_type,
    )
    return _run_fp4(experts, hidden_states, hidden_states_scale, weights, ids, do_finalize, output)


@opaque
def trtllm_fp4_block_scale_routed_moe(
    topk_ids: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    tile_tokens_dim: int = 8,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gated_act_type: int = 0,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
) -> list[Tensor]:
    """`trtllm_fp4_block_scale_moe` for int32 choices: an id above a bfloat16 weight."""
    halves = topk_ids.contiguous().view(torch.int16)
    weights, ids = halves[:, ::2].view(torch.bfloat16).float(), halves[:, 1::2].int()
    experts = _fp4_experts(
        (gemm1_weights, gemm1_weights_scale, gemm1_bias),
        (gemm2_weights, gemm2_weights_scale, gemm2_bias),
        (gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
        (output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar),
        local_expert_offset,
        gated_act_type,
    )
    return _run_fp4(experts, hidden_states, hidden_states_scale, weights, ids, do_finalize, output)


def _route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    groups: int | None,
    top_groups: int | None,
    scale: float | None,
    method: int,
) -> tuple[Tensor, Tensor]:
    if method not in ROUTERS:
        raise ValueError(f"routing_method_type is {method}; expected 0 to {len(ROUTERS) - 1}")
    options = ROUTERS[method]
    if method == RoutingMethodType.DeepSeekV3:  # as in FlashInfer, no other reads these
        options = dict(options, bias=bias, num_groups=groups or 1, top_groups=top_groups or 1)
        options.update(scale=1.0 if scale is None else scale)
    return rk.moe_route(logits, top_k=top_k, **options)


def _by_row(weights: Tensor, layout: int) -> Tensor:
    if layout not in (WeightLayout.MajorK, WeightLayout.BlockMajorK):
        raise ValueError(f"weight_layout is {layout}; expected 0 or 2")
    return weights if layout == WeightLayout.MajorK else _from_blocks(weights)


@kept
def _from_blocks(weights: Tensor) -> Tensor:
    """From `[experts, blocks along k, rows, block]`."""
    return weights.transpose(1, 2).flatten(2)


def _result(ids: Tensor, experts: Experts) -> Tensor:
    return ids.new_empty((ids.shape[0], experts.down.shape[1]), dtype=torch.bfloat16)


def _fp4_experts(
    first: tuple[Tensor, Tensor, Tensor | None],
    second: tuple[Tensor, Tensor, Tensor | None],
    swiglu: tuple[Tensor | None, ...],
    factors: tuple[Tensor | None, ...],
    first_id: int,
    gated_act_type: int,
) -> Experts:
    """From each product's codes, scales and bias, and the factors for up, gate and down."""
    (up_gate, up_gate_scales, up_gate_bias), (down, down_scales, down_bias) = first, second
    is_gelu = GatedActType(gated_act_type) == GatedActType.GeGlu
    if is_gelu and any(constant is not None for constant in swiglu):
        refuse(
            "flashinfer.trtllm_fp4_block_scale_*moe",
            "GeGlu with gemm1_alpha, gemm1_beta or gemm1_clamp_limit",
            "leave them None",
        )
    ones = down.new_ones(len(down), dtype=torch.float32)
    up_factor, gate_factor, down_factor = (ones if factor is None else factor for factor in factors)
    group = 2 * up_gate.numel() // up_gate_scales.numel()
    format = block_format("e2m1", 32 if group > 16 else 16, group > 16, TILED)
    alpha, beta, limit = swiglu
    return Experts(
        block_scaled_weight(up_gate, up_gate_scales, format, gate_factor),
        block_scaled_weight(down, down_scales, format, down_factor * up_factor / gate_factor),
        first_id,
        up_gate_bias=_times(up_gate_bias, gate_factor[:, None]),
        down_bias=_times(down_bias, down_factor[:, None]),
        activation="gelu" if is_gelu else "silu",
        swiglu=(alpha, _times(beta, gate_factor), _times(limit, gate_factor)),
        is_interleaved=True,
        shuffle_block=32,
    ).arranged()


def _times(parameter: Tensor | None, factor: Tensor) -> Tensor | None:
    return None if parameter is None else parameter * factor


def _run_fp4(
    experts: Experts,
    x: Tensor,
    x_scales: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    do_finalize: bool,
    out: Tensor | None,
) -> list[Tensor]:
    operand: Any = x
    if x_scales is not None:
        operand = with_plain_scales(x, x_scales, rk.NVFP4 if x.dtype == torch.uint8 else rk.MXFP8)
    if do_finalize:
        return [experts.run(operand, weights, ids, _result(ids, experts) if out is None else out)]
    y, rows = experts.by_choice(operand, ids, torch.bfloat16)
    return [y, weights.bfloat16(), rows.flatten()]


def trtllm_mxint4_block_scale_moe(*arguments: object, **options: object) -> None:
    """SGLang imports it on every GPU, and calls it only on Blackwell."""
    refuse("flashinfer.trtllm_mxint4_block_scale_moe", "any call", "use rk.fused_moe")
