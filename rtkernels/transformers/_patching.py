"""Which modules of which models get which `forward`."""

import types
from collections.abc import Callable
from typing import Any

import torch

from rtkernels.transformers import _attention, _forwards, _gpt_oss

# By `model_type`, how the names of a model's classes start.
PREFIXES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gemma2": "Gemma2",
    "gpt_oss": "GptOss",
}

# By the rest of a class's name. A whole name comes first.
FORWARDS: dict[str, Callable[..., Any] | None] = {
    "RMSNorm": _forwards.norm,
    "RotaryEmbedding": _forwards.rotary_embedding,
    "Attention": _forwards.attention,
    "MLP": _forwards.mlp,
    "TopKRouter": _forwards.router,
    "Experts": _forwards.experts,
    "Gemma2RMSNorm": _forwards.gemma_norm,
    "GptOssExperts": _forwards.gpt_oss_experts,
    "GptOssMLP": None,  # it only holds the router and the experts
}


def patch(model: Any) -> None:
    _check_model(model)
    pending = []
    for name, module in model.named_modules():
        forward = _forward_for(type(module).__name__, PREFIXES[model.config.model_type])
        current = vars(module).get("forward")
        if forward is None or getattr(current, "__func__", None) is forward:
            continue
        if current is not None:
            raise ValueError(f"{name} has a forward of its own, as a model on several devices has")
        if forward is _forwards.gpt_oss_experts:
            _gpt_oss.check(module)
        pending.append((module, forward))

    _attention.register()
    model.config._attn_implementation = _attention.NAME
    for module, forward in pending:
        module.forward = types.MethodType(forward, module)
        if forward is _forwards.gpt_oss_experts:
            _gpt_oss.rearrange(module)


def _forward_for(class_name: str, prefix: str) -> Callable[..., Any] | None:
    return FORWARDS.get(class_name, FORWARDS.get(class_name.removeprefix(prefix)))


def _check_model(model: Any) -> None:
    config = getattr(model, "config", None)
    model_type = getattr(config, "model_type", None)
    if model_type not in PREFIXES:
        raise ValueError(f"model has type {model_type!r}; expected one of {', '.join(PREFIXES)}")
    if model.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"model has dtype {model.dtype}; expected float16 or bfloat16")
    if (activation := _forwards.activation_of(config)) not in _forwards.ACTIVATIONS:
        known = ", ".join(_forwards.ACTIVATIONS)
        raise ValueError(f"model has activation {activation!r}; expected one of {known}")
    if getattr(config, "use_bidirectional_attention", False):
        raise ValueError("model has use_bidirectional_attention; expected a causal model")
    if hasattr(config, "num_experts_per_tok") and getattr(model, "is_quantized", False):
        raise ValueError("model has quantized experts; load it dequantized")
