"""FastDeploy's module of GPU ops, on Paddle tensors. See docs/migrating.md."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rtkernels.compat.fastdeploy_ops.attention import (
    append_attention,
    fused_rotary_position_encoding,
    get_block_shape_and_split_kv_block,
    gqa_rope_write_cache,
    pre_cache_len_concat,
)
from rtkernels.compat.fastdeploy_ops.batch import (
    extract_text_token_output,
    get_padding_offset,
    get_position_ids_and_mask_encoder_batch,
    rebuild_padding,
    set_stop_value_multi_ends,
    set_stop_value_multi_seqs,
    set_value_by_flags_and_idx,
    speculate_get_padding_offset,
    text_image_gather_scatter,
    text_image_index_out,
    update_inputs,
)
from rtkernels.compat.fastdeploy_ops.dispatch import (
    ep_moe_expert_combine,
    ep_moe_expert_dispatch,
    ep_moe_expert_dispatch_fp8,
    moe_deepgemm_depermute,
    moe_deepgemm_permute,
    moe_expert_dispatch,
    moe_expert_reduce,
)
from rtkernels.compat.fastdeploy_ops.drafting import (
    draft_model_postprocess,
    draft_model_preprocess,
    draft_model_update,
    eagle_get_hidden_states,
    eagle_get_self_hidden_states,
    mtp_step_paddle,
    ngram_match,
)
from rtkernels.compat.fastdeploy_ops.experts import (
    MoeWna16MarlinGemmApi,
    fused_expert_moe,
    fused_moe,
    group_swiglu_with_masked,
    moe_expert_ffn,
    moe_expert_ffn_wint2,
)
from rtkernels.compat.fastdeploy_ops.latent import (
    decode_mla_write_cache,
    multi_head_latent_attention,
    prefill_mla_write_cache,
)
from rtkernels.compat.fastdeploy_ops.memory import (
    CudaError,
    all_reduce,
    allocate_shared_buffer_and_handle,
    cuda_host_alloc,
    cuda_host_free,
    dispose,
    free_shared_buffer,
    get_graph_buffer_ipc_meta,
    init_custom_all_reduce,
    meta_size,
    open_mem_handle,
    register_buffer,
    register_graph_buffers,
)
from rtkernels.compat.fastdeploy_ops.products import (
    cutlass_fp8_fp8_half_gemm_fused,
    cutlass_scaled_mm,
    cutlass_scaled_mm_azp,
    dequant_int8,
    dynamic_per_token_scaled_fp8_quant,
    dynamic_scaled_fp8_quant,
    fused_hadamard_quant_fp8,
    masked_per_token_quant,
    moe_fused_hadamard_quant_fp8,
    per_token_quant,
    per_token_quant_padding,
    static_scaled_fp8_quant,
)
from rtkernels.compat.fastdeploy_ops.routing import (
    count_tokens_per_expert_func,
    f_moe_redundant_topk_select,
    get_expert_token_num,
    moe_topk_select,
    noaux_tc,
    tritonmoe_preprocess_func,
)
from rtkernels.compat.fastdeploy_ops.signals import (
    get_output_kv_signal,
    init_kv_signal_per_query,
    init_signal_layerwise,
    open_shm_and_get_meta_signal,
    speculate_save_output,
)
from rtkernels.compat.fastdeploy_ops.speculation import (
    speculate_clear_accept_nums,
    speculate_get_output_padding_offset,
    speculate_get_seq_lens_output,
    speculate_get_token_penalty_multi_scores,
    speculate_set_stop_value_multi_seqs,
    speculate_set_value_by_flags_and_idx,
    speculate_step_paddle,
    speculate_update_v3,
    speculate_verify,
)

__all__ = [
    "CudaError",
    "MoeWna16MarlinGemmApi",
    "all_reduce",
    "allocate_shared_buffer_and_handle",
    "append_attention",
    "count_tokens_per_expert_func",
    "cuda_host_alloc",
    "cuda_host_free",
    "cutlass_fp8_fp8_half_gemm_fused",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "decode_mla_write_cache",
    "dequant_int8",
    "dispose",
    "draft_model_postprocess",
    "draft_model_preprocess",
    "draft_model_update",
    "dynamic_per_token_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "eagle_get_hidden_states",
    "eagle_get_self_hidden_states",
    "ep_moe_expert_combine",
    "ep_moe_expert_dispatch",
    "ep_moe_expert_dispatch_fp8",
    "extract_text_token_output",
    "f_moe_redundant_topk_select",
    "free_shared_buffer",
    "fused_expert_moe",
    "fused_hadamard_quant_fp8",
    "fused_moe",
    "fused_rotary_position_encoding",
    "get_block_shape_and_split_kv_block",
    "get_expert_token_num",
    "get_graph_buffer_ipc_meta",
    "get_output_kv_signal",
    "get_padding_offset",
    "get_position_ids_and_mask_encoder_batch",
    "gqa_rope_write_cache",
    "group_swiglu_with_masked",
    "init_custom_all_reduce",
    "init_kv_signal_per_query",
    "init_signal_layerwise",
    "masked_per_token_quant",
    "meta_size",
    "moe_deepgemm_depermute",
    "moe_deepgemm_permute",
    "moe_expert_dispatch",
    "moe_expert_ffn",
    "moe_expert_ffn_wint2",
    "moe_expert_reduce",
    "moe_fused_hadamard_quant_fp8",
    "moe_topk_select",
    "mtp_step_paddle",
    "multi_head_latent_attention",
    "ngram_match",
    "noaux_tc",
    "open_mem_handle",
    "open_shm_and_get_meta_signal",
    "per_token_quant",
    "per_token_quant_padding",
    "pre_cache_len_concat",
    "prefill_mla_write_cache",
    "rebuild_padding",
    "register_buffer",
    "register_graph_buffers",
    "set_stop_value_multi_ends",
    "set_stop_value_multi_seqs",
    "set_value_by_flags_and_idx",
    "speculate_clear_accept_nums",
    "speculate_get_output_padding_offset",
    "speculate_get_padding_offset",
    "speculate_get_seq_lens_output",
    "speculate_get_token_penalty_multi_scores",
    "speculate_save_output",
    "speculate_set_stop_value_multi_seqs",
    "speculate_set_value_by_flags_and_idx",
    "speculate_step_paddle",
    "speculate_update_v3",
    "speculate_verify",
    "static_scaled_fp8_quant",
    "text_image_gather_scatter",
    "text_image_index_out",
    "tritonmoe_preprocess_func",
    "update_inputs",
]


def install(ops: ModuleType) -> None:
    """Put these ops into `fastdeploy.model_executor.ops.gpu`, before its layers import them.

    Its other ops stay. Like its own wrappers, these give a list's only tensor by itself.
    """
    for name in __all__:
        setattr(ops, name, _unwrapping(globals()[name]) if name in _GIVE_ONE else globals()[name])


_GIVE_ONE = (
    "eagle_get_hidden_states",
    "eagle_get_self_hidden_states",
    "extract_text_token_output",
    "moe_deepgemm_depermute",
    "multi_head_latent_attention",
    "noaux_tc",
    "speculate_get_seq_lens_output",
)


def _unwrapping(op: Callable[..., list[Any]]) -> Callable[..., Any]:
    return functools.wraps(op)(lambda *args, **kwargs: op(*args, **kwargs)[0])
