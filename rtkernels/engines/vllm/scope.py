"""Where vLLM keeps its own kernels. Each function gives the reason, or None."""

from typing import Any

import torch
from vllm import envs

from rtkernels.engines.layers import HALVES
from rtkernels.engines.takeover import first

Config = Any  # a VllmConfig


def why_nothing(config: Config) -> str | None:
    model = config.model_config
    module = getattr(model.registry.models.get(model.architecture), "module_name", "")
    has_own_kernels = module.startswith("vllm.models.") and module != "vllm.models.nemotron_h"
    return first(
        (model.dtype not in HALVES, f"the model is in {model.dtype}"),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set"),
        (has_own_kernels, "vLLM builds this model around kernels of its own"),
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
