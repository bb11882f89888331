"""Where SGLang keeps its own kernels. Each function gives the reason, or None."""

from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import caller_supplied
from sglang.srt.arg_groups.speculative_hook import _auto_choose_speculative_params
from sglang.srt.configs.model_config import dsa_supports_dense_attention, is_deepseek_dsa
from sglang.srt.environ import envs
from sglang.srt.utils import is_blackwell

from rtkernels.engines import indexer
from rtkernels.engines.layers import HALVES
from rtkernels.engines.takeover import first

Arguments = Any  # a ServerArgs

BACKEND = "rtkernels"
CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
TABLED_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "deepseek_yarn")
# A model belongs here once its attention and MLP are known to be those that modules.py computes.
ARCHITECTURES = {
    f"{name}ForCausalLM"
    for name in (
        *("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3Next", "Gemma2"),
        *("DeepseekV2", "DeepseekV3", "DeepseekV32", "GlmMoeDsa", "GptOss"),
    )
}
# Any other field of a config that starts so changes what SGLang's indexer computes.
INDEXER_FIELDS = {
    *("index_head_dim", "index_n_heads", "index_topk", "index_topk_freq", "index_topk_pattern"),
    *("index_skip_topk_offset", "index_share_for_mtp_iteration", "indexer_rope_interleave"),
    "indexer_types",
}
SPECULATION = (None, "EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM")
# Those that read a checkpoint as it was published, and then let each layer repack its weights.
PLAIN_LOADERS = ("auto", "safetensors", "pt", "mistral", "dummy", "fastsafetensors")


def _flags(arguments: Arguments, switches: str = "", sizes: str = "") -> str | None:
    """Names the first of these switches that is on, or of these sizes that is above 1."""
    values = resolving_view(arguments)
    found = [name for name in switches.split() if getattr(values, name)]
    found += [name for name in sizes.split() if (getattr(values, name) or 1) > 1]
    return f"--{found[0].replace('_', '-')} is set" if found else None


def why_nothing(arguments: Arguments) -> str | None:
    """SGLang's sparse attention reads the weights around it, so they go together."""
    if reason := _why_not_model(arguments):
        return reason
    return why_not_attention(arguments) if is_sparse(arguments) else None


def _why_not_model(arguments: Arguments) -> str | None:
    model, values = model_config_of(arguments), resolving_view(arguments)
    architecture = model.hf_config.architectures[0]
    limit = getattr(model.hf_config, "swiglu_limit", None)
    return first(
        (architecture not in ARCHITECTURES, f"the model is a {architecture}"),
        (limit and architecture != "GptOssForCausalLM", "its MLPs are clamped"),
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
    rope = getattr(config, "rope_parameters", None) or {}
    rope_type = "mrope" if "mrope_section" in rope else rope.get("rope_type", "default")
    backends = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
    reason = _why_not_model(arguments) or first(
        (any(caller_supplied(arguments, name) for name in backends), "this backend was asked for"),
        (rope_type not in TABLED_ROPE_TYPES, f"rope is of the type {rope_type}"),
        (getattr(config, "dual_chunk_attention_config", None), "it attends by dual chunks"),
        (values.kv_cache_dtype not in CACHE_DTYPES, f"the cache is in {values.kv_cache_dtype}"),
        (values.cuda_graph_config.prefill.backend == "full", "prefill is one whole graph"),
        (envs.SGLANG_USE_HND_KVCACHE.get(), "SGLANG_USE_HND_KVCACHE is set"),
        (getattr(config, "llama_4_scaling", None), "queries are scaled by position"),
        (is_hybrid(arguments) and is_blackwell(), "it names this GPU's backends for hybrids"),
    )
    return (
        reason
        or (_why_not_sparse if is_sparse(arguments) else _why_not_verify)(arguments)
        or _flags(
            arguments,
            switches="dllm_algorithm enable_mis enable_hisparse speculative_adaptive"
            " enable_unified_memory enable_page_major_kv_layout enable_kv_cache_sharding",
        )
    )


def is_sparse(arguments: Arguments) -> bool:
    return is_deepseek_dsa(model_config_of(arguments).hf_config)


def _why_not_sparse(arguments: Arguments) -> str | None:
    """Our indexer's keys lack SGLang's Hadamard transform, so no other server may read them."""
    values, model = resolving_view(arguments), model_config_of(arguments)
    config = model.hf_config
    fields = {name for name, value in config.to_dict().items() if value}
    unknown = sorted(name for name in fields - INDEXER_FIELDS if name.startswith("index"))
    has_extras = "learnable_sink" in fields or not dsa_supports_dense_attention(config)
    options = "dsa_prefill_backend", "dsa_decode_backend", "indexer_kv_cache_dtype"
    return first(
        (any(caller_supplied(arguments, name) for name in options), "this backend was asked for"),
        (is_blackwell(), "SGLang has a better kernel for this GPU"),
        (unknown, f"no kernel for an indexer with {', '.join(unknown)}"),
        (config.index_n_heads > indexer.MAX_HEADS, "no kernel for the indexer's heads"),
        (has_extras or not config.q_lora_rank, "no kernel for its kind of sparse attention"),
        (model.dtype != torch.bfloat16, f"the model is in {model.dtype}"),
        (values.disaggregation_mode != "null", "it sends the indexer's keys"),
    ) or _flags(
        arguments,
        switches="speculative_algorithm enable_fp4_indexer enable_flashindexer"
        " enable_return_indexer_topk enable_dsa_cache_layer_split hicache_storage_backend"
        " enable_lmcache enable_flexkv enable_unified_cache_external_linker",
        sizes="pp_size",
    )


def is_hybrid(arguments: Arguments) -> bool:
    return model_config_of(arguments).hf_config.architectures[0] == "Qwen3NextForCausalLM"


def drafts_branch(arguments: Arguments) -> bool:
    """Whether a request's drafts are a tree, and not a chain."""
    values, config = resolving_view(arguments), model_config_of(arguments).hf_config
    if values.speculative_algorithm in (None, "NGRAM"):
        return values.speculative_algorithm == "NGRAM"
    _, usual, _ = _auto_choose_speculative_params(arguments, config.architectures[0])
    return (values.speculative_eagle_topk or usual) > 1


def _why_not_verify(arguments: Arguments) -> str | None:
    values, model = resolving_view(arguments), model_config_of(arguments)
    branch, algorithm = drafts_branch(arguments), values.speculative_algorithm
    has_pages = caller_supplied(arguments, "page_size") and values.page_size > 1
    return first(
        (algorithm not in SPECULATION, f"it speculates by {algorithm}"),
        (algorithm and is_hybrid(arguments), "a hybrid model speculates"),
        (branch and has_pages, "it keeps trees of drafts in pages only for its own backends"),
        (branch and model.is_hybrid_swa, "drafts are a tree, and layers have windows"),
    )


def why_not_delta_rule(arguments: Arguments) -> str | None:
    values = resolving_view(arguments)
    backends = [f"linear_attn_{phase}backend" for phase in ("prefill_", "decode_")]
    is_asked_for = any(caller_supplied(arguments, name) for name in backends)
    return first(
        (is_asked_for or values.linear_attn_backend != "triton", "this backend was asked for"),
    ) or _flags(
        arguments,
        switches="speculative_algorithm enable_linear_replayssm enable_int8_mamba_checkpoint"
        " enable_mis enable_unified_memory enable_page_major_kv_layout",
    )


def why_not_repacking(arguments: Arguments) -> str | None:
    values = resolving_view(arguments)
    return first(
        (values.load_format not in PLAIN_LOADERS, f"--load-format is {values.load_format}"),
        (values.weight_cache_mode != "off", "weights are shared with other processes"),
        (values.startup_weight_load_mode != "serial", "weights are loaded after the graphs"),
    )


def why_not_experts(arguments: Arguments, backends: tuple[str, ...] = ("auto",)) -> str | None:
    values = resolving_view(arguments)
    return first(
        (values.moe_runner_backend not in backends, f"the backend is {values.moe_runner_backend}"),
        (values.moe_a2a_backend != "none", "tokens move between ranks"),
        (values.init_expert_location != "trivial", "--init-expert-location is set"),
    ) or _flags(
        arguments,
        switches="enable_eplb ep_num_redundant_experts enable_return_routed_experts"
        " expert_distribution_recorder_mode enable_fused_moe_sum_all_reduce"
        " enable_paged_experts kt_weight_path enable_waterfill enforce_shared_experts_fusion",
        sizes="ep_size",
    )


def is_moe_backend_unasked(arguments: Arguments) -> bool:
    """For gpt-oss, SGLang names a backend by itself. Ours takes the place of these two."""
    architecture = model_config_of(arguments).hf_config.architectures[0]
    is_unasked = arguments._raw_input["moe_runner_backend"] == "auto"
    is_ours = not (why_not_experts(arguments, ("marlin", "triton")) or why_not_repacking(arguments))
    return architecture == "GptOssForCausalLM" and is_unasked and is_ours


def why_not_penalties(arguments: Arguments) -> str | None:
    return why_nothing(arguments) or _flags(arguments, switches="speculative_algorithm")
