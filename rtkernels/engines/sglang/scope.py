"""Where SGLang keeps its own kernels. Each function gives the reason, or None."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import caller_supplied
from sglang.srt.environ import envs

from rtkernels.engines.layers import HALVES
from rtkernels.engines.takeover import first

Arguments = Any  # a ServerArgs

BACKEND = "rtkernels"
CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
TABLED_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
# A model belongs here once its attention and MLP are known to be those that modules.py computes.
ARCHITECTURES = {
    f"{name}ForCausalLM"
    for name in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma2")
}


def _flags(arguments: Arguments, switches: str = "", sizes: str = "") -> str | None:
    """Names the first of these switches that is on, or of these sizes that is above 1."""
    values = resolving_view(arguments)
    found = [name for name in switches.split() if getattr(values, name)]
    found += [name for name in sizes.split() if (getattr(values, name) or 1) > 1]
    return f"--{found[0].replace('_', '-')} is set" if found else None


def why_nothing(arguments: Arguments) -> str | None:
    model, values = model_config_of(arguments), resolving_view(arguments)
    architecture = model.hf_config.architectures[0]
    return first(
        (architecture not in ARCHITECTURES, f"the model is a {architecture}"),
        (model.dtype not in HALVES, f"the model is in {model.dtype}"),
        (values.model_impl not in ("auto", "sglang"), f"--model-impl is {values.model_impl}"),
        (values.offload_group_size > 0, "--offload-group-size is set"),
    ) or _flags(
        arguments,
        switches="enable_lora lora_paths cpu_offload_gb enable_torch_compile is_embedding"
        " enable_deterministic_inference rl_on_policy_target enable_two_batch_overlap"
        " enable_prefill_cp enable_layernorm_sp enable_nvidia_megakernel training_free_loop",
        sizes="attn_dp_size attn_cp_size dcp_size dwdp_size dense_dwdp_size",
    )


def why_not_attention(arguments: Arguments) -> str | None:
    values, config = resolving_view(arguments), model_config_of(arguments).hf_config
    rope = config.rope_parameters
    rope_type = "mrope" if "mrope_section" in rope else rope.get("rope_type", "default")
    backends = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
    reason = why_nothing(arguments) or first(
        (any(caller_supplied(arguments, name) for name in backends), "this backend was asked for"),
        (rope_type not in TABLED_ROPE_TYPES, f"rope is of the type {rope_type}"),
        (getattr(config, "dual_chunk_attention_config", None), "it attends by dual chunks"),
        (values.kv_cache_dtype not in CACHE_DTYPES, f"the cache is in {values.kv_cache_dtype}"),
        (values.cuda_graph_config.prefill.backend == "full", "prefill is one whole graph"),
        (envs.SGLANG_USE_HND_KVCACHE.get(), "SGLANG_USE_HND_KVCACHE is set"),
    )
    return reason or _flags(
        arguments,
        switches="speculative_algorithm dllm_algorithm enable_mis enable_hisparse"
        " enable_unified_memory enable_page_major_kv_layout enable_kv_cache_sharding",
    )


def why_not_experts(arguments: Arguments) -> str | None:
    values = resolving_view(arguments)
    return first(
        (values.moe_runner_backend != "auto", f"the backend is {values.moe_runner_backend}"),
        (values.moe_a2a_backend != "none", "tokens move between ranks"),
        (values.init_expert_location != "trivial", "--init-expert-location is set"),
    ) or _flags(
        arguments,
        switches="enable_eplb ep_num_redundant_experts enable_return_routed_experts"
        " expert_distribution_recorder_mode enable_fused_moe_sum_all_reduce",
        sizes="ep_size",
    )
