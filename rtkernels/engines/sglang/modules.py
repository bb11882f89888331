"""Overrides for SGLang's modules. Sums across ranks and quantized products stay its own."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

import rtkernels as rk
from rtkernels.engines.layers import Experts, Linear, Norm, Rotation


class LinearMethod:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.rtkernels_linear(x, bias=bias)


class LogitsProcessor:
    head: Linear

    def _compute_lm_head(
        self, x: Tensor, lm_head: Any, embedding_bias: Tensor | None = None, *, out: Any = None
    ) -> Tensor:
        """`out` is only an offer."""
        return self.head(x, bias=embedding_bias)


class RmsNorm:
    norm: Norm

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: Any = None,
    ) -> Any:
        """The product that `quant_linear` names can also quantize its input itself."""
        if residual is None:
            return self.norm(x)
        if post_residual_addition is not None:
            residual = residual + post_residual_addition
        return self.norm(residual, x), residual


class SelfAttention:
    """The heads' norms, rope and the cache write are one kernel."""

    rotation: Rotation

    def forward(self: Any, positions: Tensor, hidden_states: Any, forward_batch: Any) -> Tensor:
        backend, (qkv, _) = get_attn_backend(), self.qkv_proj(hidden_states)
        caches, slots = backend.caches(self.attn), backend.new_slots(self.attn, forward_batch)
        q = self.rotation(qkv.unflatten(1, (-1, self.head_dim)), positions, caches, slots)
        attended = self.attn(q.flatten(1), None, None, forward_batch, save_kv_cache=False)
        return self.o_proj(attended)[0]


class Mlp:
    """The activation is the first product's epilogue."""

    activation: str

    def inner(self: Any, x: Tensor) -> Tensor:
        return self.gate_up_proj.rtkernels_linear(x, activation=self.activation, gated=True)

    def forward(self: Any, x: Tensor, forward_batch: Any = None) -> Tensor:
        return self.down_proj(self.inner(x), forward_batch=forward_batch)[0]


class Router:
    def route(self: Any, logits: Tensor, valid_tokens: Tensor | None) -> Any:
        config = self.topk_config
        return rk.moe_route(
            logits, top_k=config.top_k, renormalize=config.renormalize, valid_tokens=valid_tokens
        )

    def forward(self: Any, hidden_states: Tensor, router_logits: Tensor) -> Any:
        """The rows that pad a batch to a graph's size cost the experts nothing."""
        count, _ = self.routing_inputs()
        valid_tokens = None if count is None else count.view(()).int()
        return StandardTopKOutput(*self.route(router_logits, valid_tokens), router_logits)


class ExpertsMethod:
    experts: Experts

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        weights, expert_ids, _ = dispatch_output.topk_output
        return StandardCombineInput(
            self.experts(dispatch_output.hidden_states, weights, expert_ids)
        )


class Sampler:
    """One kernel filters and draws. Greedy batches never come here."""

    @staticmethod
    def draw(probs: Tensor, **filters: Tensor) -> Tensor:
        # torch's generator is the one that SGLang seeds alike on every rank.
        seed = torch.randint(2**62, (), device=probs.device)
        return rk.sample(probs, input="probs", joint=True, seed=seed, offset=0, **filters)

    def _sample_from_probs(
        self, probs: Tensor, sampling_info: Any, positions: Tensor, simple_sampling_case: bool
    ) -> Any:
        info = sampling_info
        if info.sampling_mask_batch_indices is not None or info.sampling_seeds is not None:
            return super()._sample_from_probs(probs, info, positions, simple_sampling_case)  # type: ignore[misc]
        if simple_sampling_case:
            return self.draw(probs), None
        return self.draw(probs, top_k=info.top_ks, top_p=info.top_ps, min_p=info.min_ps), None
