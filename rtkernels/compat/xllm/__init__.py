"""The functions of xLLM's `kernels/ops_api.h`, for torch tensors. See docs/migrating.md.

The fields of a function's parameter struct are its keywords, and an undefined tensor is None.
Where xLLM's backends take different fields, each field has the meaning of the one that reads it.
"""

from rtkernels.compat.xllm.all2all import (
    moe_all2all_combine,
    moe_all2all_create,
    moe_all2all_destroy,
    moe_all2all_dispatch,
    moe_all2all_gen_gather_index,
    moe_all2all_gen_send_layout,
    moe_all2all_init,
)
from rtkernels.compat.xllm.cache import (
    dequant_from_paged_cache,
    quant_to_paged_cache,
    reshape_from_cache,
    reshape_paged_cache,
)
from rtkernels.compat.xllm.linear_attention import (
    causal_conv1d_update,
    chunk_gated_delta_rule,
    fused_gdn_gating,
    fused_qkvzba_split_reshape_cat,
    fused_recurrent_gated_delta_rule,
    recurrent_gated_delta_rule,
)
from rtkernels.compat.xllm.mla import (
    fused_indexer_k,
    fused_indexer_q,
    fused_mla_kv,
    fused_mla_q,
    masked_indexer_select_paged_kv,
)
from rtkernels.compat.xllm.moe import (
    gather_split,
    moe_active_topk,
    moe_combine_result,
    moe_expand_input,
    moe_gen_idx,
    moe_init_routing_v2,
)
from rtkernels.compat.xllm.norm import (
    active,
    fused_add_rms_norm_static_fp8_quant,
    fused_layernorm,
    gated_layer_norm,
    gemma_rms_norm,
    l2_norm,
    rms_norm_static_fp8_quant,
)
from rtkernels.compat.xllm.products import fp8_scaled_matmul, group_gemm, matmul, scaled_matmul
from rtkernels.compat.xllm.quantization import (
    fp8_scaled_quantize,
    scaled_quantize,
    static_scaled_fp8_quant,
)
from rtkernels.compat.xllm.rope import (
    apply_rotary,
    build_split_qkv_rmsnorm_mrope_gather_pattern,
    has_split_qkv_rmsnorm_mrope_specialization,
    partial_rotary_embedding,
    split_qkv_rmsnorm_mrope,
)
from rtkernels.compat.xllm.sampling import apply_top_k_top_p, random_sample, rejection_sample

__all__ = [
    "active",
    "apply_rotary",
    "apply_top_k_top_p",
    "build_split_qkv_rmsnorm_mrope_gather_pattern",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "dequant_from_paged_cache",
    "fp8_scaled_matmul",
    "fp8_scaled_quantize",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_gdn_gating",
    "fused_indexer_k",
    "fused_indexer_q",
    "fused_layernorm",
    "fused_mla_kv",
    "fused_mla_q",
    "fused_qkvzba_split_reshape_cat",
    "fused_recurrent_gated_delta_rule",
    "gated_layer_norm",
    "gather_split",
    "gemma_rms_norm",
    "group_gemm",
    "has_split_qkv_rmsnorm_mrope_specialization",
    "l2_norm",
    "masked_indexer_select_paged_kv",
    "matmul",
    "moe_active_topk",
    "moe_all2all_combine",
    "moe_all2all_create",
    "moe_all2all_destroy",
    "moe_all2all_dispatch",
    "moe_all2all_gen_gather_index",
    "moe_all2all_gen_send_layout",
    "moe_all2all_init",
    "moe_combine_result",
    "moe_expand_input",
    "moe_gen_idx",
    "moe_init_routing_v2",
    "partial_rotary_embedding",
    "quant_to_paged_cache",
    "random_sample",
    "recurrent_gated_delta_rule",
    "rejection_sample",
    "reshape_from_cache",
    "reshape_paged_cache",
    "rms_norm_static_fp8_quant",
    "scaled_matmul",
    "scaled_quantize",
    "split_qkv_rmsnorm_mrope",
    "static_scaled_fp8_quant",
]
