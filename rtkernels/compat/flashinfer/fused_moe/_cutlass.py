"""Experts for tokens that are already routed, with weights in their natural order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._library import opaque
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import with_scales
from rtkernels.compat.flashinfer._layouts import (
    TILED,
    block_format,
    block_scaled_weight,
    deinterleaved_scales,
    with_plain_scales,
)
from rtkernels.compat.flashinfer.fused_moe._experts import FP8_EXPERT, Experts, scaled_to_fp8
from rtkernels.compat.flashinfer.fused_moe.prepare import plain_mxfp4
from rtkernels.compat.flashinfer.tllm_enums import ActivationType

INT4_GROUP = rk.Format("int4", (1, 128), "bfloat16")
TILED_NVFP4 = block_format("e2m1", 16, False, TILED)
TILED_MXFP4 = block_format("e2m1", 32, True, TILED)
TILED_MXFP8 = block_format("e4m3", 32, True, TILED)
ACTIVATIONS = {
    ActivationType.Swiglu: "silu",
    ActivationType.SwigluBias: "silu",
    ActivationType.Geglu: "gelu",
    ActivationType.GegluTanh: "gelu_tanh",
}
UNGATED = {
    ActivationType.Gelu: "gelu",
    ActivationType.Relu: "relu",
    ActivationType.Relu2: "relu2",
    ActivationType.Silu: "silu",
}


@opaque
def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor | None,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: Sequence[Tensor] | None,
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = 3,
    use_fused_finalize: bool | None = None,
) -> list[Tensor]:
    """This rank's part of the experts' weighted sum, as a list of one. The first half is up.

    The weights' dtype and the flags say what `quant_scales` holds: see docs/compat.md.
    """
    if min_latency_mode or cluster_size != 1:
        refuse(
            "flashinfer.cutlass_fused_moe",
            "min_latency_mode or cluster_size",
            "leave them out, as FlashInfer 0.3.1 also requires",
        )
    if activation_type not in ACTIVATIONS | UNGATED:
        refuse(
            "flashinfer.cutlass_fused_moe",
            "an activation_type other than SwiGLU, GeGLU, SiLU, GELU, ReLU or its square",
            "use rk.grouped_linear",
        )
    weights, scales = (fc1_expert_weights, fc2_expert_weights), list(quant_scales or ())
    x: Any = input
    inner_factors = None
    if use_deepseek_fp8_block_scale:
        up_gate, down = map(rk.Quantized, weights, _counted(scales, 2), [rk.FP8_BLOCK] * 2)
    elif fc1_expert_weights.dtype == torch.quint4x2:
        _, _, x_factors, inner_factors, *zeros, _, _ = _counted(scales, 8)
        if not use_w4_group_scaling or any(tensor.numel() for tensor in zeros):
            refuse(
                "flashinfer.cutlass_fused_moe",
                "int4 weights with zeros, or without use_w4_group_scaling",
                "give rk.fused_moe a Quantized of the checkpoint's codes",
            )
        x = scaled_to_fp8(input, x_factors)
        up_gate, down = map(_int4, weights, scales[:2], scales[6:])
    elif use_w4_group_scaling and _counted(scales, 2)[0].ndim == 5:  # interleaved for Hopper
        up_gate, down = map(plain_mxfp4, weights, scales)
    elif use_w4_group_scaling:
        up_gate, down = map(with_plain_scales, weights, scales, [rk.MXFP4] * 2)
    elif fc1_expert_weights.dtype == torch.int64:
        x, up_gate, down = _fp4(input, input_sf, *weights, scales, use_mxfp8_act_scaling)
    elif fc1_expert_weights.dtype == torch.float8_e4m3fn:
        first, inner_quant, second, input_scale = _counted(scales, 4)
        x = with_scales(input)
        up_gate = rk.Quantized(weights[0], first / input_scale if x is input else first, FP8_EXPERT)
        down = rk.Quantized(weights[1], second * inner_quant, FP8_EXPERT)
    else:
        up_gate, down = weights
    experts = Experts(
        up_gate,
        down,
        first_id=ep_rank * len(fc2_expert_weights),
        up_gate_bias=fc1_expert_biases,
        down_bias=fc2_expert_biases if tp_rank == 0 else None,
        activation=(ACTIVATIONS | UNGATED)[ActivationType(activation_type)],
        is_gated=activation_type in ACTIVATIONS,
        swiglu=(swiglu_alpha, swiglu_beta, swiglu_limit),
        input_quant=rk.FP8_GROUP if use_deepseek_fp8_block_scale else None,
        inner_factors=inner_factors,
    ).arranged()
    if output is None:
        output = input.new_empty((input.shape[0], fc2_expert_weights.shape[1]), dtype=output_dtype)
    return [experts.run(x, token_final_scales, token_selected_experts, output)]


def _int4(codes: Tensor, scales: Tensor, factor: Tensor) -> rk.Quantized:
    """`scales` holds bfloat16 bits, whatever its dtype."""
    return rk.Quantized(
        codes.view(torch.uint8),
        deinterleaved_scales(scales.view(torch.bfloat16), codes.shape[1]),
        INT4_GROUP,
        global_scale=factor.flatten() if factor.numel() else None,
    )


def _fp4(
    x: Tensor,
    x_scales: Tensor | None,
    up_gate: Tensor,
    down: Tensor,
    scales: list[Tensor],
    is_mxfp8: bool,
) -> tuple[Any, rk.Quantized, rk.Quantized]:
    """The operands. A product's factor undoes its input's global scale, which ours do not have."""
    operand: Any = x
    if x.dtype != torch.float8_e4m3fn:
        format = TILED_NVFP4
        x_quant, first_blocks, first, inner_quant, second_blocks, second = _counted(scales, 6)
        second = second * inner_quant
        if x_scales is None:
            first = first * x_quant
        else:
            operand = with_plain_scales(x, x_scales, format)
    elif is_mxfp8:
        if x_scales is None:
            raise ValueError("use_mxfp8_act_scaling is True, but there is no input_sf")
        format, operand = TILED_MXFP4, with_plain_scales(x, x_scales, TILED_MXFP8)
        first_blocks, first, second_blocks, second = _counted(scales, 4)
    else:
        format, operand = TILED_MXFP4, with_scales(x)
        first_blocks, first, inner_quant, second_blocks, second = _counted(scales, 5)
        second = second * inner_quant
    return (
        operand,
        block_scaled_weight(up_gate, first_blocks, format, first),
        block_scaled_weight(down, second_blocks, format, second),
    )


def _counted(scales: list[Tensor], count: int) -> list[Tensor]:
    if len(scales) != count:
        raise ValueError(f"quant_scales has {len(scales)} tensors; these weights need {count}")
    return scales
