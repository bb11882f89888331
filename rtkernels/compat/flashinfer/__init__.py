"""FlashInfer 0.3.1's interface and what engines use of later ones. See docs/compat.md."""

from rtkernels.compat.flashinfer import jit
from rtkernels.compat.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from rtkernels.compat.flashinfer.attention import (
    BatchAttention,
    BatchAttentionWithAttentionSinkWrapper,
    BatchPrefillWithCausalBidirectionalRangesWrapper,
)
from rtkernels.compat.flashinfer.autotuner import autotune
from rtkernels.compat.flashinfer.cascade import (
    BatchDecodeWithSharedPrefixPagedKVCacheWrapper,
    BatchPrefillWithSharedPrefixPagedKVCacheWrapper,
    MultiLevelCascadeAttentionWrapper,
    merge_state,
    merge_state_in_place,
    merge_states,
)
from rtkernels.compat.flashinfer.decode import (
    BatchDecodeMlaWithPagedKVCacheWrapper,
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    cudnn_batch_decode_with_kv_cache,
    fast_decode_plan,
    single_decode_with_kv_cache,
)
from rtkernels.compat.flashinfer.fp4_quantization import (
    SfLayout,
    block_scale_interleave,
    e2m1_and_ufp8sf_scale_to_float,
    fp4_quantize,
    mxfp4_dequantize,
    mxfp4_dequantize_host,
    mxfp4_quantize,
    nvfp4_block_scale_interleave,
    nvfp4_quantize,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from rtkernels.compat.flashinfer.fp8_quantization import mxfp8_dequantize_host, mxfp8_quantize
from rtkernels.compat.flashinfer.fused_moe import (
    GatedActType,
    RoutingMethodType,
    cutlass_fused_moe,
    reorder_rows_for_gated_act_gemm,
    trtllm_fp4_block_scale_moe,
    trtllm_fp4_block_scale_routed_moe,
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_per_tensor_scale_moe,
)
from rtkernels.compat.flashinfer.gdn_prefill import chunk_gated_delta_rule
from rtkernels.compat.flashinfer.gemm import SegmentGEMMWrapper, bmm_fp8, mm_bf16, mm_fp4
from rtkernels.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper
from rtkernels.compat.flashinfer.norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
    rmsnorm_quant,
)
from rtkernels.compat.flashinfer.page import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping,
)
from rtkernels.compat.flashinfer.pod import PODWithPagedKVCacheWrapper
from rtkernels.compat.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from rtkernels.compat.flashinfer.quantization import packbits, segment_packbits
from rtkernels.compat.flashinfer.rope import (
    apply_llama31_rope,
    apply_llama31_rope_inplace,
    apply_llama31_rope_pos_ids,
    apply_llama31_rope_pos_ids_inplace,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)
from rtkernels.compat.flashinfer.sampling import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    softmax,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)
from rtkernels.compat.flashinfer.sparse import (
    BlockSparseAttentionWrapper,
    VariableBlockSparseAttentionWrapper,
)
from rtkernels.compat.flashinfer.tllm_enums import ActivationType
from rtkernels.compat.flashinfer.topk import (
    TopKTieBreak,
    top_k,
    top_k_page_table_transform,
    top_k_ragged_transform,
)
from rtkernels.compat.flashinfer.utils import next_positive_power_of_2
from rtkernels.compat.flashinfer.xqa import xqa

__version__ = "0.3.1"

__all__ = [
    "ActivationType",
    "BatchAttention",
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchDecodeMlaWithPagedKVCacheWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithCausalBidirectionalRangesWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "BlockSparseAttentionWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "GatedActType",
    "MultiLevelCascadeAttentionWrapper",
    "PODWithPagedKVCacheWrapper",
    "RoutingMethodType",
    "SegmentGEMMWrapper",
    "SfLayout",
    "TopKTieBreak",
    "VariableBlockSparseAttentionWrapper",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "autotune",
    "block_scale_interleave",
    "bmm_fp8",
    "chain_speculative_sampling",
    "chunk_gated_delta_rule",
    "cudnn_batch_decode_with_kv_cache",
    "cutlass_fused_moe",
    "e2m1_and_ufp8sf_scale_to_float",
    "fast_decode_plan",
    "fp4_quantize",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "get_batch_indices_positions",
    "get_seq_lens",
    "jit",
    "layernorm",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "min_p_sampling_from_probs",
    "mm_bf16",
    "mm_fp4",
    "mxfp4_dequantize",
    "mxfp4_dequantize_host",
    "mxfp4_quantize",
    "mxfp8_dequantize_host",
    "mxfp8_quantize",
    "next_positive_power_of_2",
    "nvfp4_block_scale_interleave",
    "nvfp4_quantize",
    "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
    "packbits",
    "reorder_rows_for_gated_act_gemm",
    "rmsnorm",
    "rmsnorm_quant",
    "sampling_from_logits",
    "sampling_from_probs",
    "segment_packbits",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "silu_and_mul",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "softmax",
    "top_k",
    "top_k_mask_logits",
    "top_k_page_table_transform",
    "top_k_ragged_transform",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "xqa",
]
