"""An attention backend that reads vLLM's own page tables and cache."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention import backend as interface

import rtkernels as rk
from rtkernels.engines import rehearsal
from rtkernels.engines.batch import Batch
from rtkernels.engines.layers import KvCache, plain, scaled_cache

CACHE_ELEMENTS = {"fp8": "e4m3", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"}


class Builder(interface.AttentionMetadataBuilder):
    """The kernels divide their work on the device, so a step needs no preparation."""

    _cudagraph_support = interface.AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        requests = step.num_reqs
        batch = Batch.of(
            step.block_table_tensor[:requests],
            step.seq_lens[:requests],
            step.query_start_loc[: requests + 1],
            step.num_actual_tokens,
            step.max_query_len,
        )
        batch.causal = step.causal[:requests] if isinstance(step.causal, Tensor) else step.causal
        return batch

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """Nothing is derived from the lengths that a draft step advances."""


class Impl(interface.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = interface.AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.reach = sliding_window and sliding_window - 1
        self.softcap, self.sinks = logits_soft_cap or None, sinks
        self.alibi_slopes = alibi_slopes and torch.tensor(alibi_slopes, dtype=torch.float32)

    def caches(self, layer: Any, kv_cache: Tensor) -> KvCache:
        """vLLM keeps `[pages, kv_heads, page_size, 2 * head_size]`, each key beside its value."""
        element = CACHE_ELEMENTS.get(self.kv_cache_dtype)
        keys, values = kv_cache.transpose(1, 2).chunk(2, dim=-1)
        return (
            scaled_cache(keys, layer._k_scale, element),
            scaled_cache(values, layer._v_scale, element),
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = min(len(key), len(slot_mapping))
        caches = self.caches(layer, kv_cache)
        rk.write_kv_cache(key[:tokens], value[:tokens], *caches, slot_mapping[:tokens])

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        batch = attn_metadata
        if batch is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        window = None
        if self.reach is not None:
            window = self.reach, 0 if batch.causal is True else self.reach
        rk.paged_attention(
            query[: batch.tokens],
            *self.caches(layer, kv_cache),
            batch.block_table,
            batch.seq_lens,
            cu_seqlens_q=batch.cu_seqlens_q,
            causal=batch.causal,
            scale=self.scale,
            window=window,
            softcap=self.softcap,
            sinks=plain(self.sinks),
            alibi_slopes=self.alibi_slopes,
            max_seqlen_q=batch.query_hint,
            out=output[: batch.tokens],
        )
        return output

    def rehearse(self, layer: Any, table: Tensor, plan: rehearsal.Rehearsal, config: Any) -> None:
        most = config.scheduler_config.max_num_batched_tokens
        causal = not config.attention_config.use_non_causal
        cache = layer.kv_cache

        def heads(tokens: int, count: int) -> Tensor:
            return plan.empty(tokens, count, self.head_size, dtype=layer.dtype)

        def attend() -> None:
            for requests, tokens, hint in rehearsal.batches(len(table), most):
                batch = Batch.stand_in(table, requests, tokens, hint)
                batch.causal = causal
                q, out = heads(tokens, self.num_heads), heads(tokens, self.num_heads)
                self.forward(layer, q, None, None, cache, batch, out)

        def write(tokens: int) -> None:
            k, slots = heads(tokens, self.num_kv_heads), plan.empty(tokens, dtype=torch.int64)
            self.do_kv_cache_update(layer, k, k, cache, slots)

        plan.add(attend, cache, table, vars(self))
        if not getattr(layer, "is_written_by_rope", False):
            plan.add_by_tokens(write, most, cache, self.kv_cache_dtype)


class Backend(interface.AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes = ["auto", "float16", "bfloat16", *CACHE_ELEMENTS]

    @staticmethod
    def get_name() -> str:
        return "RTKERNELS"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Any size works. These go through Hopper's TMA, and are what vLLM's own take."""
        return [interface.MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 512

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
