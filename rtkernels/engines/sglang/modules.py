"""Overrides for SGLang's modules. Sums across ranks stay its own."""

from typing import Any

from torch import Tensor

import rtkernels as rk
from rtkernels.engines.layers import Linear, Norm, plain


def angles_of(rope: Any) -> dict[str, Any]:
    """The options of `rk.rope`."""
    return dict(cos_sin=rope.cos_sin_cache, interleaved=not rope.is_neox_style)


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


class GatedNorm:
    def forward(self: Any, x: Tensor, gate: Tensor) -> Tensor:
        activation = "silu" if self.activation == "swish" else self.activation
        options = dict(eps=self.eps, activation=activation, norm_before_gate=True)
        return rk.gated_norm(x, gate, weight=plain(self.weight), **options)


class SelfAttention:
    """The heads' norms and rope are left to the backend, whose cache write does them too."""

    def attend(self: Any, qkv: Tensor, forward_batch: Any) -> Tensor:
        return self.attn(*qkv.split([self.q_size, self.kv_size, self.kv_size], 1), forward_batch)

    def forward(self: Any, positions: Tensor, hidden_states: Any, forward_batch: Any) -> Tensor:
        return self.o_proj(self.attend(self.qkv_proj(hidden_states)[0], forward_batch))[0]


class Mlp:
    """The activation is the first product's epilogue."""

    activation: str

    def inner(self: Any, x: Tensor) -> Tensor:
        return self.gate_up_proj.rtkernels_linear(x, activation=self.activation, gated=True)

    def forward(self: Any, x: Tensor, forward_batch: Any = None, *_: Any, **__: Any) -> Tensor:
        return self.down_proj(self.inner(x), forward_batch=forward_batch)[0]
