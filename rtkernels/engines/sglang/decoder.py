"""Whole decoder layers of the Llama kind on one rank, with the fusions that span SGLang's modules.

The norms go into the products that follow them, and the products add to the residual stream.
"""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.layer_boundary.residual.add_norm import PLAIN_ADD
from sglang.srt.layers.layer_boundary.residual.batch import stream_of
from torch import Tensor

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.layers import GatedMlp, Linear, plain
from rtkernels.engines.sglang import attention
from rtkernels.engines.takeover import feed_forward_of

# A class belongs here once its forward is known to be the one that `Layer` computes.
LAYERS = {
    f"{name}DecoderLayer" for name in ("GptOss", "Llama", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
}


def _with_bias(module: Any) -> Linear:
    return dataclasses.replace(module.rtkernels_linear, bias=plain(module.bias))


class Layer:
    """Overrides for a layer whose modules are ours already."""

    def prepare(self: Any, backend: attention.Backend) -> None:
        self.backend = backend
        self.qkv, self.output = map(_with_bias, (self.self_attn.qkv_proj, self.self_attn.o_proj))
        self.dense = None
        mlp = feed_forward_of(self)
        if hasattr(mlp, "gate_up_proj"):
            gate_up, down = map(_with_bias, (mlp.gate_up_proj, mlp.down_proj))
            self.dense = GatedMlp(gate_up, mlp.activation, down)

    def forward(
        self: Any,
        positions: Tensor,
        hidden_states: Tensor,
        forward_batch: Any,
        *extras: Any,
        **named: Any,
    ) -> Tensor:
        if any(extra is not None for extra in (*extras, *named.values())):  # a draft reads it
            return super().forward(positions, hidden_states, forward_batch, *extras, **named)  # type: ignore[misc]
        ledger = stream_of(forward_batch)
        latest, residual = ledger.export(hidden_states)
        stream, addend = (latest, None) if residual is None else (residual, latest)
        self.output(self._attend(stream, addend, forward_batch), residual=ledger.write(stream))
        norm = self.post_attention_layernorm.norm
        if self.dense:
            self.dense(stream, norm, residual=stream)
            return stream
        return ledger.record(feed_forward_of(self)(norm(stream)), PLAIN_ADD)

    def _attend(self: Any, stream: Tensor, addend: Tensor | None, step: Any) -> Tensor:
        """Only a decode's graph is whole. Others are cut between the projection and the cache."""
        product = self.qkv.arguments(stream, self.input_layernorm.norm, addend)
        if step.forward_mode.is_decode():
            return self.backend.decode_from(product, self.self_attn.attn, step)
        return self.self_attn.attend(rk.linear(**product), step)

    def rehearse(self: Any, plan: rehearsal.Rehearsal, most: int, max_requests: int) -> None:
        first, second = self.input_layernorm.norm, self.post_attention_layernorm.norm
        rotation, caches = self.self_attn.attn.rotation, self.backend.caches(self.self_attn.attn)

        def decode(tokens: int) -> None:
            stream = plan.empty(tokens, self.qkv.in_features, dtype=self.qkv.dtype)
            indices = plan.empty(tokens, dtype=torch.int64)
            for addend in None, torch.empty_like(stream):
                product = self.qkv.arguments(stream, first, addend)
                rotation.of_product(product, indices, caches, indices)

        def run(tokens: int) -> None:
            stream, addend, attended = (
                plan.empty(tokens, linear.in_features, dtype=linear.dtype)
                for linear in (self.qkv, self.qkv, self.output)
            )
            self.qkv(stream, first)
            self.qkv(stream, first, addend)
            self.output(attended, residual=stream)
            if self.dense:
                self.dense(stream, second, residual=stream)

        plan.add_by_tokens(run, most, self.qkv, self.output, self.dense)
        plan.add_by_tokens(decode, max_requests, self.qkv, rotation, caches)
