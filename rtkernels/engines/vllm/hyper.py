"""The hyper-connections of GLM-5.3, the one model that asks vLLM's replaceable ops for them."""

from typing import Any

from torch import Tensor

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.layers import plain
from rtkernels.engines.takeover import first
from rtkernels.engines.vllm import scope

LAYER = "Glm5NextDecoderLayer"


def why_not(layer: Any, model: Any, config: Any) -> str | None:
    if type(layer).__name__ != LAYER:
        return "the model calls its kernels by name"
    is_fused = layer.use_mega_mhc or getattr(model, "specialized_decode_config", None)
    return scope.why_no_kernels(config) or first((is_fused, "vLLM fuses them with other layers"))


class Layer:
    """Overrides for the decoder layer. vLLM gives `post` a last axis of one."""

    def _connect(self: Any, streams: Tensor, *weights: Tensor, **options: Any) -> Any:
        options.update(eps=self.hc_eps, iterations=self.mhc_sinkhorn_iterations)
        x, post, comb, *_ = rk.hyper_connection(streams, *map(plain, weights), **options)
        return post[..., None], comb, x

    def hc_pre(self, x: Tensor, *weights: Tensor, **norm: Any) -> Any:
        return self._connect(x, *weights, **norm)

    def hc_post(self, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        return rk.hyper_mix(residual, x, post[..., 0], comb)

    def hc_fused_post_pre(
        self,
        x: Tensor,
        residual: Tensor,
        post: Tensor,
        comb: Tensor,
        *weights: Tensor,
        fn_split: None,
        **norm: Any,
    ) -> Any:
        return residual, *self._connect(
            residual, *weights, previous=(x, post[..., 0], comb), **norm
        )

    def rehearse(self: Any, plan: rehearsal.Rehearsal, most: int) -> None:
        weights = self.hc_attn_fn, self.hc_attn_scale, self.hc_attn_base
        gains = self.input_layernorm.weight.data
        norm = dict(norm_weight=gains, norm_eps=self.rms_norm_eps)

        def run(tokens: int) -> None:
            streams = gains.new_empty(tokens, self.n, len(gains))
            post, comb, x = self.hc_pre(streams, *weights, **norm)
            self.hc_fused_post_pre(x, streams, post, comb, *weights, fn_split=None, **norm)
            self.hc_post(x, streams, post, comb)

        plan.add_by_tokens(run, most, weights)
