"""Mixtures of experts, in the conventions of FlashInfer's CUTLASS and TensorRT-LLM kernels."""

from rtkernels.compat.flashinfer.fused_moe._cutlass import cutlass_fused_moe
from rtkernels.compat.flashinfer.fused_moe._trtllm import (
    trtllm_fp4_block_scale_moe,
    trtllm_fp4_block_scale_routed_moe,
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_mxint4_block_scale_moe,
)
from rtkernels.compat.flashinfer.fused_moe.core import (
    convert_to_block_layout,
    reorder_rows_for_gated_act_gemm,
)
from rtkernels.compat.flashinfer.fused_moe.fused_routing_dsv3 import fused_topk_deepseek
from rtkernels.compat.flashinfer.fused_moe.prepare import (
    interleave_moe_scales_for_sm90_mixed_gemm,
    interleave_moe_weights_for_sm90_mixed_gemm,
)
from rtkernels.compat.flashinfer.tllm_enums import (
    ActivationType,
    GatedActType,
    RoutingMethodType,
    WeightLayout,
)

__all__ = [
    "ActivationType",
    "GatedActType",
    "RoutingMethodType",
    "WeightLayout",
    "convert_to_block_layout",
    "cutlass_fused_moe",
    "fused_topk_deepseek",
    "interleave_moe_scales_for_sm90_mixed_gemm",
    "interleave_moe_weights_for_sm90_mixed_gemm",
    "reorder_rows_for_gated_act_gemm",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_mxint4_block_scale_moe",
]
