"""Whole decoder layers of the Llama kind, with the fusions that span vLLM's modules.

A layer becomes four steps: norm, projection, rope and cache write; vLLM's attention op, where its
graphs are cut; the output product with the residual; and norm and MLP. The model around the layers
stays vLLM's, and with it pipelines, embeddings and the hidden states that drafts read.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context

from rtkernels.engines import rehearsal
from rtkernels.engines.layers import GatedMlp, Linear, Norm, Rotation
from rtkernels.engines.takeover import class_path, feed_forward_of, layer_over
from rtkernels.engines.vllm import attention, modules
from rtkernels.engines.vllm.steps import Step

# A class belongs here once its forward is known to be the one that `Block` computes.
NATIVE_LAYERS = {
    f"vllm.model_executor.models.{name}DecoderLayer"
    for name in (
        "llama.Llama",
        "mistral.Mistral",
        "mixtral.Mixtral",
        "qwen3.Qwen3",
        "qwen3_moe.Qwen3Moe",
    )
}
TRANSFORMERS_LAYERS = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}DecoderLayer"
    for name in ("Llama", "Qwen2", "Qwen3")
}
# The others read their frequencies again at every step.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class NotFusedError(Exception):
    """Its message says what keeps a layer from being fused."""


def _required(part: Any, reason: str) -> Any:
    if not part:
        raise NotFusedError(reason)
    return part


@dataclasses.dataclass(eq=False)
class Block:
    """The parts of one layer. Without `mlp`, its result is the input of a mixture of experts."""

    layer_name: str
    query_width: int
    attention_norm: Norm
    qkv: Linear
    rotation: Rotation
    output: Linear
    mlp_norm: Norm
    mlp: GatedMlp | None

    def queries(self, stream: Tensor, addend: Tensor | None, positions: Tensor) -> Tensor:
        _, layer, cache, slots = get_attention_context(self.layer_name)
        if slots is None or not cache.numel():  # vLLM is measuring its memory
            product = stream.new_zeros(len(stream), self.qkv.out_features)
            return product[:, : self.query_width].contiguous()
        if len(slots) < len(stream):  # the rows that pad a batch have none
            slots = torch.nn.functional.pad(slots, (0, len(stream) - len(slots)), value=-1)
        caches = layer.impl.caches(layer, cache)
        return self.project(stream, addend, positions.view(-1), caches, slots[: len(stream)])

    def project(self, stream: Tensor, addend: Tensor | None, *written: Any) -> Tensor:
        """`written` are the positions, the caches and the slots."""
        product = self.qkv.arguments(stream, self.attention_norm, addend)
        return self.rotation.of_product(product, *written).flatten(1)

    def add_output(self, stream: Tensor, attended: Tensor, _: None) -> None:
        self.output(attended, residual=stream)

    def feed(self, stream: Tensor, addend: Tensor | None, _: None) -> Tensor:
        return (
            self.mlp(stream, self.mlp_norm, addend) if self.mlp else self.mlp_norm(stream, addend)
        )

    def add_mlp(self, stream: Tensor, *_: None) -> None:
        assert self.mlp
        self.mlp(stream, self.mlp_norm, residual=stream)


class Layer:
    """What the overrides for both kinds of decoder layer share."""

    def prepare(self: Any, block: Block, is_first: bool) -> None:
        device = self.input_layernorm.weight.device
        self.block, self.is_first = block, is_first
        self.is_sharded = self.self_attn.o_proj.tp_size > 1
        self.has_experts = block.mlp is None
        self.queries = Step(block.queries, device, block.query_width)
        self.add_output = Step(block.add_output, device, 0)
        self.feed = Step(block.feed, device)
        self.add_mlp = Step(block.add_mlp, device, 0)
        self.self_attn.attn.is_written_by_rope = True

    def attend(
        self: Any, stream: Tensor, addend: Tensor | None, positions: Tensor
    ) -> Tensor | None:
        """Adds attention to the stream, or where ranks must sum it first gives it."""
        q = self.queries(addend, positions, stream=stream)
        attended = self.self_attn.attn(q.flatten(0, -2), None, None)
        if self.is_sharded:
            return self.self_attn.o_proj.quant_method.apply(self.self_attn.o_proj, attended)
        self.add_output(attended, stream=stream)
        return None

    def mlp_result(self: Any, stream: Tensor, attended: Tensor | None) -> Tensor:
        result = self.feed(None if attended is None else all_reduce(attended), stream=stream)
        if self.has_experts:
            return feed_forward_of(self)(result)
        return all_reduce(result) if self.is_sharded else result

    def rehearse(self: Any, plan: rehearsal.Rehearsal, most: int) -> None:
        block = self.block
        traits = dataclasses.replace(block, layer_name="")

        def run(tokens: int) -> None:
            def rows(width: int) -> Tensor:
                return plan.empty(tokens, width, dtype=block.output.dtype)

            stream, addend = rows(block.output.out_features), rows(block.output.out_features)
            if self.is_sharded:
                block.output(rows(block.query_width))
            else:
                block.add_output(stream, rows(block.query_width), None)
            if self.is_sharded or self.carries_addend:
                block.feed(stream, addend if self.is_sharded else None, None)
            else:
                block.add_mlp(stream)

        plan.add_by_tokens(run, most, traits)

    def rehearse_with_cache(self: Any, plan: rehearsal.Rehearsal, most: int) -> None:
        block, layer = self.block, self.self_attn.attn
        caches = layer.impl.caches(layer, layer.kv_cache)

        def run(tokens: int) -> None:
            stream, addend = (
                plan.empty(tokens, block.qkv.in_features, dtype=block.qkv.dtype) for _ in range(2)
            )
            indices = plan.empty(tokens, dtype=torch.int64)
            block.project(stream, None, indices, caches, indices)
            if self.carries_addend:
                block.project(stream, addend, indices, caches, indices)

        plan.add_by_tokens(run, most, dataclasses.replace(block, layer_name=""), caches)


class NativeLayer(Layer):
    """vLLM's own models pass a layer's result on beside the stream."""

    carries_addend = True

    def forward(
        self: Any,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        t_cond: None = None,
    ) -> tuple[Tensor, Tensor]:
        stream, addend = (
            (hidden_states.clone(), None) if residual is None else (residual, hidden_states)
        )
        return self.mlp_result(stream, self.attend(stream, addend, positions)), stream


class TransformersLayer(Layer):
    """transformers' models pass on the stream alone, so the last product adds to it."""

    carries_addend = False

    def forward(self: Any, hidden_states: Tensor, *, position_ids: Tensor, **_: Any) -> Tensor:
        stream = hidden_states.clone() if self.is_first else hidden_states
        attended = self.attend(stream, None, position_ids)
        if self.is_sharded:
            return self.mlp_result(stream, attended) + stream
        self.add_mlp(None, stream=stream)
        return stream


def _rope(layer: Any, decoder: Any) -> dict[str, Any]:
    if class_path(layer) in NATIVE_LAYERS:
        rope = layer.self_attn.rotary_emb
        return _required(modules.rope_options(rope), f"rope is a {type(rope).__name__}")
    rope = decoder.rotary_emb
    _required(rope.rope_type in FIXED_ROPE_TYPES, f"rope is of the type {rope.rope_type}")
    _required(rope.inv_freq.dtype == torch.float32, f"rope is in {rope.inv_freq.dtype}")
    return dict(inv_freq=rope.inv_freq, magnitude=float(rope.attention_scaling))


def _block(layer: Any, decoder: Any) -> Block:
    def norm(module: Any) -> Norm:
        found = modules.norm_of(module)
        return _required(found and found.weight is not None and found, "a norm is not ours")

    def linear(module: Any) -> Linear:
        return _required(modules.linear_of(module), "a product is not ours")

    parts, mlp = layer.self_attn, feed_forward_of(layer)
    attn = parts.attn
    _required(
        type(attn) is Attention and isinstance(attn.impl, attention.Impl), "attention is not ours"
    )
    _required(attn.kv_sharing_target_layer_name is None, "it shares another layer's cache")
    _required(not getattr(parts, "do_llama_4_scaling", False), "queries are scaled by position")
    _required(getattr(layer, "ada_rms_norm_t_cond", None) is None, "its norm is conditioned")
    _required(
        parts.o_proj.tp_size == 1 or parts.o_proj.bias is None, "a sharded product has a bias"
    )
    has_head_norms = hasattr(parts, "q_norm") and getattr(parts, "qk_norm", True)
    head_norms = [norm(parts.q_norm), norm(parts.k_norm)] if has_head_norms else []
    return Block(
        attn.layer_name,
        attn.num_heads * attn.head_size,
        norm(layer.input_layernorm),
        linear(getattr(parts, "qkv_proj", None)),
        Rotation(_rope(layer, decoder), *head_norms),
        linear(parts.o_proj),
        norm(layer.post_attention_layernorm),
        None if hasattr(mlp, "experts") else _required(modules.mlp_of(mlp), "the MLP is not ours"),
    )


def fuse(layer: Any, decoder: Any, is_first: bool) -> str | None:
    """Take a layer of `decoder` over, or give the reason not to."""
    path = class_path(layer)
    if path not in NATIVE_LAYERS | TRANSFORMERS_LAYERS:
        return f"no fusions for {type(layer).__name__}"
    try:
        block = _block(layer, decoder)
    except NotFusedError as reason:
        return str(reason)
    layer_over(layer, NativeLayer if path in NATIVE_LAYERS else TransformersLayer)
    layer.prepare(block, is_first)
    return None
