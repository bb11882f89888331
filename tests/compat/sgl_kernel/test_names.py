"""The names of sgl-kernel 0.3.9.post2 and those that we have of later releases, by submodule."""

import importlib
import re

from rtkernels.compat import sgl_kernel
from tests.support import ROOT

NAMES = {
    "allreduce": """
        all_reduce dispose get_graph_buffer_ipc_meta init_custom_ar meta_size mscclpp_allreduce
        mscclpp_generate_unique_id mscclpp_init_context register_buffer register_graph_buffers
    """,
    "attention": """
        cutlass_mla_decode cutlass_mla_get_workspace_size lightning_attention_decode merge_state
        merge_state_v2
    """,
    "cutlass_moe": "cutlass_w4a8_moe_mm get_cutlass_w4a8_moe_mm_data",
    "elementwise": """
        FusedSetKVBufferArg apply_rope_with_cos_sin_cache_inplace concat_mla_k copy_to_gpu_no_ce
        downcast_fp8 fused_add_rmsnorm gelu_and_mul gelu_quick gelu_tanh_and_mul
        gemma_fused_add_rmsnorm gemma_rmsnorm rmsnorm silu_and_mul
        concat_mla_absorb_q rotary_embedding
    """,
    "fused_moe": "fused_marlin_moe",
    "gemm": """
        awq_dequantize bmm_fp8 cutlass_scaled_fp4_mm dsv3_fused_a_gemm dsv3_router_gemm
        fp8_blockwise_scaled_mm fp8_scaled_mm gptq_gemm gptq_marlin_gemm gptq_shuffle int8_scaled_mm
        qserve_w4a8_per_chn_gemm qserve_w4a8_per_group_gemm scaled_fp4_experts_quant
        scaled_fp4_grouped_quant scaled_fp4_quant sgl_per_tensor_quant_fp8
        sgl_per_token_group_quant_fp8 sgl_per_token_group_quant_int8 sgl_per_token_quant_fp8
        shuffle_rows silu_and_mul_scaled_fp4_grouped_quant sgl_per_token_group_quant_8bit
    """,
    "grammar": "apply_token_bitmask_inplace_cuda",
    "kvcacheio": """
        transfer_kv_all_layer transfer_kv_all_layer_mla transfer_kv_per_layer
        transfer_kv_per_layer_mla
    """,
    "mamba": "causal_conv1d_fwd causal_conv1d_update",
    "marlin": "awq_marlin_moe_repack awq_marlin_repack gptq_marlin_repack",
    "memory": "set_kv_buffer_kernel weak_ref_tensor",
    "moe": """
        apply_shuffle_mul_sum cutlass_fp4_group_mm fp8_blockwise_scaled_grouped_mm
        moe_align_block_size moe_fused_gate prepare_moe_input topk_softmax
        es_fp8_blockwise_scaled_grouped_mm moe_sum moe_sum_reduce topk_sigmoid
        es_sm100_mxfp8_blockscaled_grouped_mm es_sm100_mxfp8_blockscaled_grouped_quant
    """,
    "quantization": """
        ggml_dequantize ggml_moe_a8 ggml_moe_a8_vec ggml_moe_get_block_size ggml_mul_mat_a8
        ggml_mul_mat_vec_a8
    """,
    "sampling": """
        min_p_sampling_from_probs top_k_mask_logits top_k_renorm_prob
        top_k_top_p_sampling_from_logits top_k_top_p_sampling_from_probs top_p_renorm_prob
        top_p_sampling_from_probs
    """,
    "spatial": "create_greenctx_stream_by_value get_sm_available",
    "speculative": """
        build_tree_kernel_efficient segment_packbits tree_speculative_sampling_target_only
        verify_tree_greedy
    """,
    "top_k": "fast_topk fast_topk_transform_fused fast_topk_transform_ragged_fused fast_topk_v2",
    "musa": """
        min_p_sampling_from_probs musa_batched_rotary_embedding_contiguous musa_fused_gemv
        musa_fused_moe_gemv musa_fused_mul_add musa_rotary_embedding_contiguous top_k_renorm_probs
        top_k_top_p_sampling_from_probs top_p_renorm_probs top_p_sampling_from_probs
    """,
}


def test_each_name_is_in_its_submodule_and_at_the_top():
    exported = {"__version__", "musa"}
    for submodule, names in NAMES.items():
        module = importlib.import_module(f"{sgl_kernel.__name__}.{submodule}")
        for name in names.split():
            assert callable(getattr(module, name))
            if submodule != "musa":
                assert getattr(sgl_kernel, name) is getattr(module, name)
                exported.add(name)
    assert set(sgl_kernel.__all__) == exported
    assert sgl_kernel.__version__ == "0.3.9.post2"


def test_each_name_has_a_test():
    paths = {
        *ROOT.glob("tests/compat/sgl_kernel/test_*.py"),
        *ROOT.glob("tests/compat/test_*.py"),
        ROOT / "tests/comm/test_frameworks.py",
    }
    source = " ".join(path.read_text() for path in paths if path.name != "test_names.py")
    words = set(re.findall(r"\w+", source))
    words |= {f"{word}_mla" for word in words if word.startswith("transfer_kv")}
    assert set(" ".join(NAMES.values()).split()) <= words
