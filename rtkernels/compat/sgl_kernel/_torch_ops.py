"""`torch.ops.sgl_kernel`. An op's schema is the signature of the function that runs it."""

import functools
import re

import torch

from rtkernels.compat import sgl_kernel
from rtkernels.compat._library import define
from rtkernels.compat.sgl_kernel import kvcacheio
from rtkernels.compat.sgl_kernel._op_forms import FORMS

# The ops that take the arguments of the function of their name, with those that they write.
LIKE_FUNCTIONS = {
    "all_reduce": "out",
    "apply_shuffle_mul_sum": "output",
    "awq_dequantize": "",
    "awq_marlin_repack": "",
    "build_tree_kernel_efficient": (
        "tree_mask positions retrive_index retrive_next_token retrive_next_sibling"
    ),
    "causal_conv1d_fwd": "x conv_states",
    "causal_conv1d_update": "x conv_state",
    "concat_mla_k": "k",
    "copy_to_gpu_no_ce": "output",
    "cutlass_mla_get_workspace_size": "",
    "cutlass_w4a8_moe_mm": "d",
    "dispose": "",
    "downcast_fp8": "k_out v_out",
    "es_fp8_blockwise_scaled_grouped_mm": "output",
    "fp8_blockwise_scaled_grouped_mm": "output",
    "fp8_blockwise_scaled_mm": "",
    "fp8_scaled_mm": "",
    "fused_add_rmsnorm": "input residual",
    "gemma_fused_add_rmsnorm": "input residual",
    "get_cutlass_w4a8_moe_mm_data": "expert_offsets problem_sizes1 problem_sizes2",
    "get_graph_buffer_ipc_meta": "",
    "ggml_dequantize": "",
    "ggml_moe_a8": "",
    "ggml_moe_a8_vec": "",
    "ggml_moe_get_block_size": "",
    "ggml_mul_mat_a8": "",
    "ggml_mul_mat_vec_a8": "",
    "gptq_gemm": "",
    "gptq_marlin_repack": "",
    "gptq_shuffle": "q_weight",
    "init_custom_ar": "",
    "int8_scaled_mm": "",
    "lightning_attention_decode": "output new_kv",
    "merge_state": "v_merged s_merged",
    "merge_state_v2": "v_merged s_merged",
    "meta_size": "",
    "moe_align_block_size": "sorted_token_ids experts_ids num_tokens_post_pad",
    "moe_fused_gate": "",
    "moe_sum": "output_tensor",
    "moe_sum_reduce": "output_tensor",
    "mscclpp_allreduce": "out",
    "mscclpp_generate_unique_id": "",
    "mscclpp_init_context": "",
    "qserve_w4a8_per_chn_gemm": "out_feats",
    "qserve_w4a8_per_group_gemm": "out_feats",
    "register_buffer": "",
    "register_graph_buffers": "",
    "rotary_embedding": "query key",
    "segment_packbits": "y",
    "sgl_per_tensor_quant_fp8": "output_q output_s",
    "sgl_per_token_group_quant_8bit": "output_q output_s",
    "sgl_per_token_group_quant_fp8": "output_q output_s",
    "sgl_per_token_group_quant_int8": "output_q output_s",
    "sgl_per_token_quant_fp8": "output_q output_s",
    "topk_sigmoid": "topk_weights topk_ids",
    "topk_softmax": "topk_weights topk_ids",
    "transfer_embedding_ranges_direct": "dst",
    "transfer_kv_all_layer": "dst_k_layers dst_v_layers",
    "transfer_kv_all_layer_direct_lf_pf": "dst_ptrs",
    "transfer_kv_all_layer_lf_pf": "dst_k dst_v",
    "transfer_kv_all_layer_lf_ph": "dst_k dst_v",
    "transfer_kv_all_layer_mla": "dst_layers",
    "transfer_kv_all_layer_mla_lf_pf": "dst",
    "transfer_kv_direct": "dst_layers",
    "transfer_kv_per_layer": "dst_k dst_v",
    "transfer_kv_per_layer_direct_pf_lf": "dst_ptrs",
    "transfer_kv_per_layer_mla": "dst",
    "transfer_kv_per_layer_mla_pf_lf": "dst",
    "transfer_kv_per_layer_pf_lf": "dst_k dst_v",
    "transfer_kv_per_layer_ph_lf": "dst_k dst_v",
    "tree_speculative_sampling_target_only": "predicts accept_index accept_token_num",
    "verify_tree_greedy": "predicts accept_index accept_token_num",
}
# In 0.3.9 these end with the current stream, which later releases no longer take.
WITH_STREAM = re.compile("downcast_fp8|segment_packbits|tree_speculative.*|verify_tree_greedy")
MAY_KEEP_WEIGHTS = re.compile("ggml_m.*a8.*|gptq_gemm|.*marlin_gemm|.*w4a8.*mm|.*fp4.*mm")


@functools.cache
def register() -> torch.library.Library:
    """Once for a process, and never beside the real library."""
    library = torch.library.Library("sgl_kernel", "FRAGMENT")
    functions = {**vars(kvcacheio), **vars(sgl_kernel)}
    like_functions = {name: (functions[name], written) for name, written in LIKE_FUNCTIONS.items()}
    for name, (function, written) in (like_functions | FORMS).items():
        define(
            *(library, name, function, written.split()),
            gives_nothing=name in LIKE_FUNCTIONS and bool(written),
            ignored=["int cuda_stream=0"] * bool(WITH_STREAM.fullmatch(name)),
            keeps_weights=bool(MAY_KEEP_WEIGHTS.fullmatch(name)),
        )
    return library
