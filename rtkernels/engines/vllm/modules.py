"""Reads vLLM's modules as our layers. Each function gives None for one that differs."""

import dataclasses
from typing import Any

from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.model_executor.layers.rotary_embedding import base, deepseek_scaling_rope
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from rtkernels.engines.layers import HALVES, GatedMlp, Linear, Norm, plain
from rtkernels.engines.vllm.linear import Dense, Product

# Those whose forward is `down_proj(act_fn(gate_up_proj(x)))`.
MLPS = {
    *("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3MoeMLP", "Qwen3NextMLP"),
    *("Qwen2MoeMLP", "DeepseekV2MLP", "Glm4MoeMLP", "Gemma2MLP", "Gemma3MLP"),
}
# Methods whose `apply` is the kernel's alone. Others may transform its input or result first.
PLAIN_METHODS = {
    *("UnquantizedLinearMethod", "AutoAWQMarlinLinearMethod", "AutoGPTQLinearMethod"),
    *("Fp8LinearMethod", "CompressedTensorsLinearMethod", "Fp8PerTensorOnlineLinearMethod"),
}


def _computes_as(module: Any, kind: type) -> bool:
    """Subclasses count if they only differ in how they are made."""
    methods = ("forward_native", "forward_cuda")
    return isinstance(module, kind) and all(
        getattr(type(module), name) is getattr(kind, name) for name in methods
    )


def product_of(module: Any) -> Product | None:
    method = getattr(module, "quant_method", None)
    if type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        is_matrix = module.weight.ndim == 2 and module.weight.dtype in HALVES
        return Dense() if is_matrix else None
    return getattr(module, "rtkernels_product", None)


def linear_of(module: Any) -> Linear | None:
    """With the bias that this rank adds."""
    product = product_of(module)
    if not product or type(module.quant_method).__name__ not in PLAIN_METHODS:
        return None
    if module.skip_bias_add or getattr(module, "gather_output", False):
        return None
    is_later_shard = hasattr(module, "reduce_results") and module.tp_rank > 0
    bias = None if is_later_shard else plain(module.bias)
    return dataclasses.replace(product.linear(module), bias=bias)


def norm_of(module: Any) -> Norm | None:
    if _computes_as(module, layernorm.GemmaRMSNorm):
        return Norm(plain(module.weight), module.variance_epsilon, weight_offset=1.0)
    if _computes_as(module, layernorm.RMSNorm) and module.variance_size_override is None:
        return Norm(plain(module.weight) if module.has_weight else None, module.variance_epsilon)
    return None


def gated_norm_options(module: Any) -> dict[str, Any] | None:
    """Those of `rk.gated_norm`."""
    if _computes_as(module, Mixer2RMSNormGated):
        is_local = module.use_rms_norm and module.n_groups % module.tp_size == 0
        shape = dict(group_size=module.group_size, norm_before_gate=False)
        eps = module.variance_epsilon
        return dict(weight=plain(module.weight), eps=eps, **shape) if is_local else None
    name = {"swish": "silu", "silu": "silu", "sigmoid": "sigmoid"}.get(
        getattr(module, "activation", "")
    )
    if not (name and _computes_as(module, layernorm.RMSNormGated)):
        return None
    shape = dict(group_size=module.group_size, norm_before_gate=module.norm_before_gate)
    return dict(weight=plain(module.weight), eps=module.eps, activation=name, **shape)


def activation_of(module: Any) -> str | None:
    module = getattr(module, "act", module)  # for transformers' models, vLLM wraps it
    if _computes_as(module, activation.GeluAndMul):
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return "silu" if _computes_as(module, activation.SiluAndMul) else None


def mlp_of(module: Any) -> GatedMlp | None:
    if type(module).__name__ not in MLPS or getattr(module, "expert_gate", None) is not None:
        return None
    gate_up, down = (
        linear_of(getattr(module, name, None)) for name in ("gate_up_proj", "down_proj")
    )
    name = activation_of(module.act_fn)
    if gate_up and down and name and module.down_proj.input_is_parallel:
        return GatedMlp(gate_up, name, down)
    return None


def rope_options(module: Any) -> dict[str, Any] | None:
    """Those of `rk.rope`."""
    kinds = base.RotaryEmbedding, deepseek_scaling_rope.DeepseekScalingRotaryEmbedding
    if not any(_computes_as(module, kind) for kind in kinds):
        return None
    return dict(cos_sin=module.cos_sin_cache, interleaved=not module.is_neox_style)
