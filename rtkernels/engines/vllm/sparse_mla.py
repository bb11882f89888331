"""The sparse attention of DeepSeek V3.2 and GLM: an indexer, and MLA over the keys that it selects.

On NVIDIA's GPUs vLLM has a class for these models that calls its kernels by name. We register the
one that it uses elsewhere, which is made of modules and attention backends.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.v1.kv_cache_layout import KVCacheLayout

from rtkernels.engines import latent, rehearsal
from rtkernels.engines.indexer import Indexer
from rtkernels.engines.layers import plain
from rtkernels.engines.vllm import attention, mla, modules, scope
from rtkernels.engines.vllm.steps import Step

SCORES_BYTES = 2**28  # the most scratch that `rk.indexer_select` takes


def register_model(config: Any) -> None:
    if not (scope.why_not_layers(config) or scope.why_not_sparse(config)):
        architecture = config.model_config.architecture
        path = f"vllm.model_executor.models.deepseek_v2:{scope.SPARSE_MODELS[architecture]}"
        ModelRegistry.register_model(architecture, path)


class Builder(attention.Builder):
    def build(self, *args: Any, **kwargs: Any) -> Any:
        return mla.Metadata(super().build(*args, **kwargs))


class Impl(mla.Impl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def rehearse(self, layer: Any, table: Tensor, plan: rehearsal.Rehearsal, config: Any) -> None:
        if layer.indexer:
            most, indexer = config.scheduler_config.max_num_batched_tokens, layer.indexer.ours

            def run(tokens: int) -> None:
                split = latent.Split(indexer.stand_in(plan, tokens))
                self.run_on_stand_ins(layer, plan, _by_token(layer.kv_cache), tokens, split)

            indexer.rehearse(plan, most, layer.indexer.k_cache.kv_cache, table, layer.act_dtype)
            plan.add_by_tokens(run, most, layer.kv_cache)


def _by_token(kv_cache: Tensor) -> Tensor:
    return kv_cache.view(-1, 1, kv_cache.shape[-1])


class Backend(mla.Backend):
    @staticmethod
    def get_name() -> str:
        return "RTKERNELS_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """A layer's rows must be evenly spaced, since a selection names them by their slots."""
        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC


class Layer(mla.Layer):
    """Overrides for `MLAAttention`. One without an indexer keeps the latest selection."""

    def forward_impl(
        self: Any,
        q: Tensor,
        k_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: latent.Split | None,
        output: Tensor,
        q_dcp_replicated: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring its memory
            q.new_empty(SCORES_BYTES, dtype=torch.uint8)
            return super().forward_impl(q, k_c_normed, k_pe, kv_cache, None, output)
        context = get_forward_context()
        if self.indexer:
            context.rtkernels_selected = self.indexer.ours.select(
                q_dcp_replicated,
                self.indexer.k_cache.kv_cache,
                context.slot_mapping[self.layer_name],
                attn_metadata.short,
            )
        split = latent.Split(context.rtkernels_selected)
        return super().forward_impl(q, k_c_normed, k_pe, _by_token(kv_cache), split, output)


def is_ours(module: Any) -> bool:
    """Whether `SelfAttention` is for this module."""
    is_wrapper = isinstance(module, MultiHeadLatentAttentionWrapper)
    return is_wrapper and isinstance(module.mla_attn.impl, Impl)


class SelfAttention:
    """Overrides for the module that holds the projections, the indexer and `MLAAttention`."""

    def prepare(self: Any) -> None:
        if stock := self.indexer:
            norm = stock.k_norm
            key_norm = dict(weight=plain(norm.weight), bias=plain(norm.bias), eps=norm.eps)
            rope = modules.rope_options(self.indexer_rope_emb)
            assert rope
            stock.ours = ours = Indexer(stock.n_head, stock.topk_tokens, key_norm, rope)
            stock.k_cache.get_attn_backend = lambda: Backend
            self.rotate = Step(lambda rows, _, at: ours.rotate(rows, at), norm.weight.device, 0)

    def forward(self: Any, positions: Tensor, x: Tensor, llama_4_scaling: None = None) -> Tensor:
        widths = [self.q_lora_rank, self.kv_lora_rank, self.qk_rope_head_dim]
        q_latent, latents, pe = self.fused_qkv_a_proj(x)[0].split(widths, dim=1)
        q_latent, latents = self.q_a_layernorm(q_latent), self.kv_a_layernorm(latents)
        q = self.q_b_proj(q_latent)[0].view(-1, self.num_heads, self.qk_head_dim)
        rotary = slice(self.qk_nope_head_dim, None)
        q[..., rotary], pe = self.rotary_emb(positions, q[..., rotary], pe[:, None])
        projected = None
        if self.indexer:
            parts = self.indexer.wq_b(q_latent)[0], self.indexer.wk_weights_proj(x)[0]
            projected = torch.cat(parts, dim=1)
            self.rotate(None, positions, stream=projected)
        shape = x.shape[0], self.num_heads * self.v_head_dim
        # Selecting needs the batch, so it joins the attention op, by that op's one spare argument.
        return self.o_proj(self.mla_attn(q, latents, pe, shape, q_dcp_replicated=projected))[0]
