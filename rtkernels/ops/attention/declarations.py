"""The two attention ops: how each checks its keys, and says where they lie."""

from collections.abc import Iterable, Iterator
from typing import Any

from rtkernels.ops.attention import dispatch
from rtkernels.ops.attention.operands import Operand, check_keys_and_values
from rtkernels.ops.attention.options import MAX_LENGTH, Options, Quantizing, Results, count_requests
from rtkernels.ops.attention.page_use import PageUse
from rtkernels.ops.attention.problem import Keys, Problem, Spans, mask_columns
from rtkernels.ops.common.cache_layout import CacheLayout, cache_rows, check_kv_caches, layer_range
from rtkernels.ops.common.formats import Format
from rtkernels.ops.common.quantized_argument import values_of
from rtkernels.ops.common.tiling import round_up
from rtkernels.ops.common.views import broadcast_to
from rtkernels.runtime import INDICES, Device, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange, offsets_range

_IN_PLACE = {"out.scales": "quant_scale"}


class Attention(Op, Options):
    k: Operand
    v: Operand
    cu_seqlens_k: Spec | None
    kv_start: Spec | int | None
    kv_end: Spec | int | None
    quant: Format | None = None
    quant_scale: Spec | float | None = None

    in_place = _IN_PLACE

    def check(self) -> Results:
        q = self.check_queries()
        k, v = check_keys_and_values(self.k, self.v, ("k", "v"))
        k.require(shape=(*q.shape[:-3], "keys", "kv_heads", q.shape[-1]))
        v.require(shape=(*k.shape[:-1], "head_dim"))
        num_keys = k.shape[-3]
        if num_keys > MAX_LENGTH:
            raise ValueError(f"k has {num_keys} keys; the limit is {MAX_LENGTH}")
        if (self.cu_seqlens_q is None) != (self.cu_seqlens_k is None):
            raise ValueError("only one of cu_seqlens_q and cu_seqlens_k is given; both are needed")
        batch = self._count_requests()
        if self.cu_seqlens_k is not None:
            self.cu_seqlens_k.require(INDICES, (batch + 1,))
        for name, bound in ("kv_start", self.kv_start), ("kv_end", self.kv_end):
            if isinstance(bound, Spec):
                bound.require(INDICES, (batch,) if bound.ndim else ())
            elif bound is not None and not 0 <= bound <= num_keys:
                raise ValueError(f"{name} is {bound}; expected 0 to {num_keys}")
        results = self.check_options(
            k, v, k.shape[-2], batch, given=self.k, quant=_quantizing(self)
        )
        if self.mask is not None and self.cu_seqlens_k is None and not self.mask_new_keys:
            wanted = round_up(num_keys, 8) if self.mask.dtype == "uint8" else num_keys
            if mask_columns(self.mask) != wanted:
                raise ValueError(f"mask has {mask_columns(self.mask)} columns; expected {wanted}")
        return results

    def _count_requests(self) -> int:
        if self.cu_seqlens_q is not None:
            return count_requests(self.cu_seqlens_q)
        return self.q.shape[0] if len(self.q.shape) == 4 else 1

    def plan(self, results: Results, device: Device) -> Iterable[Launch]:
        num_keys = self.k.shape[-3]
        keys = Keys(
            self.k,
            self.v,
            as_rows=_dense_rows,
            max_entries=num_keys,
            starts=self.cu_seqlens_k,
            used=Spans(self.kv_start or 0, num_keys if self.kv_end is None else self.kv_end),
        )
        problem = Problem(self, keys, self._count_requests(), results, quant_scale=self.quant_scale)
        return dispatch.launches(problem, device)

    def index_ranges(self) -> Iterator[IndexRange]:
        yield from offsets_range(self.cu_seqlens_q, self.q.shape[-3])
        yield from offsets_range(self.cu_seqlens_k, self.k.shape[-3])
        for bound in self.kv_start, self.kv_end:
            if isinstance(bound, Spec):
                yield bound, 0, self.k.shape[-3]


class PagedAttention(Op, Options):
    k_cache: Operand
    v_cache: Operand
    block_table: Spec
    seq_lens: Spec
    page_indptr: Spec | None
    layout: CacheLayout
    layer: Spec | int | None
    quant: Format | None = None
    quant_scale: Spec | float | None = None

    in_place = _IN_PLACE

    def check(self) -> Results:
        q = self.check_queries()
        names = "k_cache", "v_cache"
        k, v = check_keys_and_values(self.k_cache, self.v_cache, names, self.layout)
        cache, _ = check_kv_caches(k, v, self.layout, self.layer, head_dim=q.shape[-1])
        batch = self.q.shape[0] if self.cu_seqlens_q is None else count_requests(self.cu_seqlens_q)
        self.seq_lens.require(INDICES, (batch,))
        if self.page_indptr is None:
            heads = (cache.kv_heads,) if self.block_table.ndim == 3 else ()
            self.block_table.require(INDICES, (batch, *heads, "width"))
        else:
            self.page_indptr.require(INDICES, (batch + 1,))
            self.block_table.require(INDICES, ("entries",))
        return self.check_options(
            k, v, cache.kv_heads, batch, given=self.k_cache, quant=_quantizing(self)
        )

    def plan(self, results: Results, device: Device) -> Iterable[Launch]:
        return dispatch.launches(self.problem(results), device)

    def problem(self, results: Results, latent_q: Spec | None = None, **storage: Any) -> Problem:
        """`storage` has further fields of `Keys`."""
        entries = self.block_table.shape[-1] if all(self.v_cache.shape) else 0
        keys = Keys(
            self.k_cache,
            self.v_cache,
            as_rows=lambda cache: cache_rows(cache, self.layout),
            max_entries=entries,
            starts=self.page_indptr,
            used=Spans(0, self.seq_lens),
            table=self.block_table,
            layer=self.layer,
            **storage,
        )
        return Problem(self, keys, self.seq_lens.shape[0], results, latent_q, self.quant_scale)

    def index_ranges(self, key_tokens: int = 1) -> Iterator[IndexRange]:
        _, pages, page_size, _, _ = cache_rows(values_of(self.k_cache), self.layout).shape
        use = PageUse(
            self, self.block_table, self.seq_lens, self.page_indptr, page_size, key_tokens
        )
        yield from offsets_range(self.cu_seqlens_q, self.q.shape[0])
        yield from offsets_range(self.page_indptr, self.block_table.shape[-1])
        yield self.seq_lens, 0, use.capacities
        least_page = -1 if page_size == 1 else 0  # which skips a token
        yield self.block_table, least_page, pages - 1, use.entries
        yield from layer_range(values_of(self.k_cache), self.layer)


def _dense_rows(array: Spec) -> Spec:
    """Keys without pages as a cache of one layer, with a page for each row of the batch."""
    return broadcast_to(array, (1,) * (5 - array.ndim) + array.shape)


def _quantizing(op: Attention | PagedAttention) -> Quantizing:
    return Quantizing(op.quant, op.quant_scale)
