"""Mixtures of experts, in the conventions of FlashInfer's CUTLASS and TensorRT-LLM kernels."""

from rtkernels.compat.flashinfer.fused_moe._cutlass import cutlass_fused_moe
from rtkernels.compat.flashinfer.fused_moe._trtllm import (
    GatedActType,
    RoutingMethodType,
    reorder_rows_for_gated_act_gemm,
    trtllm_fp4_block_scale_moe,
    trtllm_fp4_block_scale_routed_moe,
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_per_tensor_scale_moe,
)

__all__ = [
    "GatedActType",
    "RoutingMethodType",
    "cutlass_fused_moe",
    "reorder_rows_for_gated_act_gemm",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_per_tensor_scale_moe",
]
