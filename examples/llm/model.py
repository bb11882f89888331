"""The forward pass. Apart from ops it only takes views, so it runs on any framework's arrays."""

import dataclasses
from typing import Any

import rtkernels as rk

Array = Any
Weight = Array | rk.Quantized


@dataclasses.dataclass
class Layer:
    """Matrices are `[out_features, in_features]`. Projections of one input are stacked."""

    attention_norm: Array
    qkv: Weight
    output: Weight
    mlp_norm: Array
    gate_up: Weight
    down: Weight
    qkv_bias: Array | None = None  # Qwen2
    output_bias: Array | None = None
    gate_up_bias: Array | None = None
    down_bias: Array | None = None
    q_norm: Array | None = None  # Qwen3
    k_norm: Array | None = None
    router: Weight | None = None  # Qwen3-MoE; gate_up and down then have a matrix per expert


@dataclasses.dataclass
class Cache:
    keys: Array  # [layers, pages, page_size, kv_heads, head_dim]
    values: Array
    block_table: Array  # [requests, width]: each request's pages


@dataclasses.dataclass
class Model:
    """Its weights must be complete before `forward` is called: no kernel may still write them."""

    embedding: Array
    layers: list[Layer]
    final_norm: Array
    head: Weight
    inv_freq: Array
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope_magnitude: float = 1.0
    max_length: int | None = None  # past which the rope would need other frequencies
    experts_per_token: int = 0
    renormalize: bool = False
    batch_invariant: bool = False  # a request's logits then do not depend on its batch

    def check_length(self, length: int) -> None:
        if self.max_length is not None and length > self.max_length:
            raise ValueError(f"a request may reach {length} tokens; the limit is {self.max_length}")

    def forward(
        self,
        tokens: Array,
        cache: Cache,
        seq_lens: Array,
        cu_seqlens_q: Array | None = None,
        logit_rows: Array | None = None,
    ) -> Array:
        """Add the tokens to the cache, and give the logits of what follows each.

        Args:
            tokens: This step's, request after request.
            cache: Holds the earlier tokens, and has pages for these.
            seq_lens: Each request's tokens, this step's included.
            cu_seqlens_q: Where each request's tokens start. None is one token each.
            logit_rows: The tokens to give logits for; by default all.
        """
        count = len(tokens)
        requests, positions = rk.token_positions(
            seq_lens, cu_seqlens_q=cu_seqlens_q, num_tokens=None if cu_seqlens_q is None else count
        )
        slots = rk.kv_slots(cache.block_table, requests, positions, page_size=cache.keys.shape[2])
        options = dict(cu_seqlens_q=cu_seqlens_q, batch_invariant=self.batch_invariant)

        def add_attention(x: Array, layer: Layer, k_cache: Array, v_cache: Array) -> Array:
            q, k_cache, v_cache = rk.project_qkv(
                *(x, layer.qkv, positions, k_cache, v_cache, slots),
                bias=layer.qkv_bias,
                norm_weight=layer.attention_norm,
                norm_eps=self.eps,
                batch_invariant=self.batch_invariant,
                constant_weight=True,
                q_weight=layer.q_norm,
                k_weight=layer.k_norm,
                eps=self.eps,
                inv_freq=self.inv_freq,
                magnitude=self.rope_magnitude,
            )
            y = rk.paged_attention(q, k_cache, v_cache, cache.block_table, seq_lens, **options)
            y = y.reshape(count, -1)
            return self.linear(y, layer.output, bias=layer.output_bias, residual=x)

        x = rk.gather_rows(self.embedding, tokens)
        for index, layer in enumerate(self.layers):
            x = add_attention(x, layer, cache.keys[index], cache.values[index])
            x = self.add_mlp(x, layer) if layer.router is None else self.add_experts(x, layer)
        if logit_rows is not None:
            x = rk.gather_rows(x, logit_rows)
        x = rk.rmsnorm(x, self.final_norm, eps=self.eps)
        return self.linear(x, self.head, out_dtype="float32")

    def add_mlp(self, x: Array, layer: Layer) -> Array:
        options = dict(norm_weight=layer.mlp_norm, activation="silu", gated=True)
        inner = self.linear(x, layer.gate_up, bias=layer.gate_up_bias, **options)
        return self.linear(inner, layer.down, bias=layer.down_bias, residual=x)

    def add_experts(self, x: Array, layer: Layer) -> Array:
        y = rk.rmsnorm(x, layer.mlp_norm, eps=self.eps)
        experts, routing = (layer.gate_up, layer.down), self.route(y, layer)
        return rk.fused_moe(y, *experts, *routing, residual=x, batch_invariant=self.batch_invariant)

    def route(self, y: Array, layer: Layer) -> tuple[Array, Array]:
        """Each token's weights and experts."""
        logits = self.linear(y, layer.router, out_dtype="float32")
        return rk.moe_route(logits, top_k=self.experts_per_token, renormalize=self.renormalize)

    def linear(self, x: Array, weight: Weight, **options: Any) -> Array:
        options.update(norm_eps=self.eps, batch_invariant=self.batch_invariant)
        return rk.linear(x, weight, constant_weight=True, **options)
