"""The `forward` methods that take the place of a model's own. They keep no state."""

import sys
from typing import Any, NamedTuple

import torch
from torch.nn import Linear, Module
from transformers.modeling_rope_utils import dynamic_rope_update
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rtkernels as rk

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_of(config: Any) -> str:
    return config.hidden_activation if config.model_type == "gemma2" else config.hidden_act


def norm(self: Module, x: torch.Tensor) -> torch.Tensor:
    return rk.rmsnorm(x, self.weight, eps=self.variance_epsilon)


def gemma_norm(self: Module, x: torch.Tensor) -> torch.Tensor:
    return rk.rmsnorm(x, self.weight, eps=self.eps, weight_offset=1.0)


class Rotation(NamedTuple):
    """What the attention layers get instead of cosines and sines."""

    positions: torch.Tensor
    inv_freq: torch.Tensor
    magnitude: float


@dynamic_rope_update
def rotary_embedding(self: Module, x: torch.Tensor, position_ids: torch.Tensor) -> Rotation:
    positions = position_ids.expand(x.shape[:2]).flatten()
    return Rotation(positions, self.inv_freq.float(), self.attention_scaling)


def attention(
    self: Module,
    hidden_states: torch.Tensor,
    position_embeddings: Rotation,
    attention_mask: torch.Tensor | None = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, Any]:
    batch, length, _ = hidden_states.shape
    q, k, v = (
        projection(hidden_states).view(batch * length, -1, self.head_dim)
        for projection in (self.q_proj, self.k_proj, self.v_proj)
    )
    if hasattr(self, "q_norm"):
        q, k = self.q_norm(q), self.k_norm(k)
    positions, inv_freq, magnitude = position_embeddings
    rotated: Any = rk.rope(q, k, positions, inv_freq=inv_freq, magnitude=magnitude)
    q, k, v = (x.view(batch, length, -1, self.head_dim).transpose(1, 2) for x in (*rotated, v))

    cache = kwargs.pop("cache", past_key_values)  # its name depends on the version
    if cache is not None:
        k, v = cache.update(k, v, self.layer_idx)

    eager = sys.modules[type(self).__module__].eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
    options = dict(
        dropout=self.attention_dropout if self.training else 0.0,
        scaling=self.scaling,
        sliding_window=_window_of(self),
        softcap=getattr(self, "attn_logit_softcapping", None),
        s_aux=getattr(self, "sinks", None),
    )
    out, weights = attend(self, q, k, v, attention_mask, **options, **kwargs)
    return self.o_proj(out.reshape(batch, length, -1)), weights


def _window_of(layer: Module) -> int | None:
    has_one_for_all_layers = layer.config.model_type in ("mistral", "mixtral")
    return getattr(layer.config if has_one_for_all_layers else layer, "sliding_window", None)


def mlp(self: Module, x: torch.Tensor) -> torch.Tensor:
    inner = self.intermediate_size
    gate_up = x.new_empty(*x.shape[:-1], 2 * inner)
    _project(self.gate_proj, x, gate_up[..., :inner])
    _project(self.up_proj, x, gate_up[..., inner:])
    activation = ACTIVATIONS[activation_of(self.config)]
    return self.down_proj(rk.gated_activation(gate_up, activation=activation))


def _project(projection: Module, x: torch.Tensor, out: torch.Tensor) -> None:
    if type(projection) is Linear:
        rk.linear(x, projection.weight, bias=projection.bias, out=out)
    else:  # an adapter, or another library's quantized layer
        out.copy_(projection(x))


def router(self: Module, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
    logits = rk.linear(hidden_states.flatten(0, -2), self.weight, bias=getattr(self, "bias", None))
    renormalize = getattr(self, "norm_topk_prob", True)
    return logits, *rk.moe_route(logits, top_k=self.top_k, renormalize=renormalize)


def experts(
    self: Module, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    activation = ACTIVATIONS[activation_of(self.config)]
    return rk.fused_moe(
        x, self.gate_up_proj, self.down_proj, weights, expert_ids, activation=activation
    )


def gpt_oss_experts(
    self: Module, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Needs the layout that `_gpt_oss.rearrange` gives."""
    return rk.fused_moe(
        x,
        self.gate_up_proj.mT,
        self.down_proj.mT,
        weights,
        expert_ids,
        activation="clamped_swiglu",
        gate_up_bias=self.gate_up_proj_bias,
        down_bias=self.down_proj_bias,
    )
