"""Where vLLM keeps its own kernels. Each function gives the reason, or None."""

from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform

from rtkernels.engines import indexer
from rtkernels.engines.layers import HALVES
from rtkernels.engines.takeover import first

Config = Any  # a VllmConfig

# With the class that vLLM has for each on other platforms.
SPARSE_MODELS = {
    "DeepseekV32ForCausalLM": "DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "GlmMoeDsaForCausalLM",
}


def why_no_kernels(config: Config) -> str | None:
    dtype = config.model_config.dtype
    return first(
        (dtype not in HALVES, f"the model is in {dtype}"),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set"),
    )


def why_nothing(config: Config) -> str | None:
    """For all layers but hyper-connections."""
    model = config.model_config
    if model.architecture in SPARSE_MODELS:
        return why_no_kernels(config) or why_not_sparse(config)
    module = getattr(model.registry.models.get(model.architecture), "module_name", "")
    has_own_kernels = module.startswith("vllm.models.") and module != "vllm.models.nemotron_h"
    return why_no_kernels(config) or first(
        (has_own_kernels, "vLLM builds this model around kernels of its own")
    )


def why_not_sparse(config: Config) -> str | None:
    """For an indexer and the attention that goes by it."""
    model, parallel = config.model_config, config.parallel_config
    if model.architecture not in SPARSE_MODELS:
        return f"no indexer for {model.architecture}"
    text, attention = model.hf_text_config, config.attention_config
    drafts = config.speculative_config
    heads_fit = text.index_head_dim == indexer.HEAD_DIM and text.index_n_heads <= indexer.MAX_HEADS
    shares = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    return first(
        (attention.backend, "this backend was asked for"),
        (model.model_class_overrides, "this model class was asked for"),
        (current_platform.has_device_capability(100), "vLLM has a better kernel for this GPU"),
        (not heads_fit, "no kernel for the indexer's heads"),
        (attention.indexer_kv_dtype not in ("auto", "fp8"), "the indexer's keys are not in FP8"),
        (getattr(text, "llama_4_scaling", None), "queries are scaled by position"),
        (attention.hisparse_config, "HiSparse is enabled"),
        (config.lora_config, "LoRA is enabled"),
        (drafts and drafts.method != "ngram", "a draft model shares the indexer's selections"),
        (shares * parallel.pipeline_parallel_size > 1, "ranks share its layers or its context"),
    )


def why_not_weights(config: Config) -> str | None:
    """For every layer that has weights: ours keep hold of the tensors that were loaded."""
    offload = config.offload_config
    is_shared = config.model_share_config or "cache" in config.load_config.load_format
    return why_nothing(config) or first(
        (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "weights are offloaded",
        ),
        (is_shared, "weights are shared with other processes"),
    )


def why_not_layers(config: Config) -> str | None:
    """For those that we compute as a whole, so that an adapter would be passed by."""
    return why_not_weights(config) or first((config.lora_config, "LoRA is enabled"))


def why_not_states(layer: Any, config: Config) -> str | None:
    """For a layer with a convolution and a recurrence."""
    conv_dtype, state_dtype = layer.get_state_dtype()[:2]
    return why_not_layers(config) or first(
        (config.speculative_config, "speculation is enabled"),
        (layer.use_replayssm, "ReplaySSM is enabled"),
        (conv_dtype != config.model_config.dtype, f"the convolution's state is in {conv_dtype}"),
        (state_dtype not in (*HALVES, torch.float32), f"the state is in {state_dtype}"),
    )


def is_lossless(config: Config) -> bool:
    return config.additional_config["rtkernels_lossless"] and not why_not_layers(config)
