"""Multi-head latent attention in its absorbed form.

To the kernels it is paged attention with one KV head (MQA), whose keys are the rotary parts and
whose values are the latents, and with a second query that multiplies the values.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, Unpack, overload

from rtkernels.ops.attention import (
    MAX_COMPRESS_RATIO,
    MAX_HEAD_DIM,
    MaskKeywords,
    Operand,
    PagedAttention,
    Results,
    cache_as_one_head,
    check_operand,
    declare,
    dispatch,
    without_channels,
)
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.quantized_argument import storage_dtypes, values_of
from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.mla.packed_rows import PackedRows
from rtkernels.ops.mla.sm90 import decode as mla_sm90
from rtkernels.runtime import HALVES, A, Array, Device, Launch, Op, Ranking, Spec
from rtkernels.runtime.index_check import IndexRange

MAX_PE_DIM = 128
PACKED_AND_SPLIT = "cache has packed rows, and there is a pe_cache; the rows hold both parts"

RANKING = Ranking("latent attention", mla_sm90.IMPLEMENTATION, *dispatch.GENERAL)


class _Keywords(MaskKeywords, total=False):
    pe_cache: Array | None
    page_indptr: Array | None
    layer: Array | int | None
    compress_ratio: int


# fmt: off
@overload
def mla_attention(q_nope: A | Quantized[A], q_pe: Array, cache: Array, block_table: Array,
    seq_lens: Array, *, scale: float, return_lse: Literal[False] = False,
    **options: Unpack[_Keywords]) -> A: ...
@overload
def mla_attention(q_nope: A | Quantized[A], q_pe: Array, cache: Array, block_table: Array,
    seq_lens: Array, *, scale: float, return_lse: Literal[True],
    **options: Unpack[_Keywords]) -> tuple[A, A]: ...
@overload
def mla_attention(q_nope: Array, q_pe: Array, cache: Array, block_table: Array, seq_lens: Array, *,
    scale: float, return_lse: bool, **options: Unpack[_Keywords]) -> Any: ...
# fmt: on
def mla_attention(
    q_nope: Array | Quantized,
    q_pe: Array | None,
    cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    scale: float,
    pe_cache: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    compress_ratio: int = 1,
    causal: bool | Array = True,
    layer: Array | int | None = None,
    window: tuple[Array | int | None, Array | int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    mask: Array | None = None,
    mask_new_keys: bool = False,
    rope_inv_freq: Array | None = None,
    rope_interleaved: bool = False,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """`softmax(scale * (q_nope @ latent.T + q_pe @ pe.T)) @ latent` over a paged cache.

    All heads share each token's latent and its rotary part `pe`. `latent_dim` is at most 512, and
    `pe_dim` at most 128. The options that are not listed here, and the other limits, are those
    of `paged_attention`.

    Args:
        q_nope: `[batch, heads, latent_dim]`, one query per request; `[tokens, heads, latent_dim]`
            with `cu_seqlens_q`; or `[batch, tokens, heads, latent_dim]`. float16 or bfloat16.
            With a `Quantized` cache it may be `Quantized` too, per tensor, head or token.
        q_pe: Likewise with `pe_dim`, already rotated unless there is `rope_inv_freq`; None if the
            latents are the whole keys. Beside a `Quantized` `q_nope`, codes under the same scales.
        cache: `[pages, page_size, latent_dim + pe_dim]`, or with `pe_cache` only the latents. The
            joined form may be `Quantized` to e4m3, e5m2 or int8, with positive float32 scales per
            tensor, layer, channel or token. Or it is uint8, with the engines' packed rows: 512 e4m3
            codes, a float32 scale for each 128 of them, and `pe` in the queries' dtype. With a
            `pe_dim` of 64, that is 656 bytes.
        block_table: `[batch, width]`: each request's pages in order. With pages of one token, -1
            skips that token.
        seq_lens: `[batch]`: each request's keys, this step's included.
        scale: It has no default, since it comes from the head size before absorption.
        pe_cache: `[pages, page_size, pe_dim]`, if the rotary parts are kept apart.
        compress_ratio: How many tokens each row of the cache stands for, up to 1024. `seq_lens`
            counts tokens, and a query sees the rows whose last token it would see.

    Returns:
        An array like `q_nope`, or bfloat16 if that is `Quantized`; with `return_lse`, also float32
        `q_nope.shape[:-1]`.

    Example:
        >>> cache = xp.zeros((4, 16, 64 + 16), "float16")
        >>> cache[3], cache[1] = 1.0, 6.0
        >>> q = xp.zeros((1, 2, 64 + 16), "float16")
        >>> table, seq_lens = xp.asarray([[3, 1]]), xp.asarray([20])
        >>> rk.mla_attention(q[..., :64], q[..., 64:], cache, table, seq_lens, scale=0.1)[0, :, 0]
        array([2., 2.], dtype=float16)
    """
    return MlaAttention.call(
        *(q_nope, q_pe, cache, block_table, seq_lens, scale, pe_cache, cu_seqlens_q, page_indptr),
        *(causal, layer, window, softcap, sinks, mask, mask_new_keys, max_seqlen_q, max_seqlen_k),
        *(batch_invariant, return_lse, out, rope_inv_freq, rope_interleaved, compress_ratio),
    )


def check_latents(cache: Operand) -> Spec:
    if isinstance(cache, Quantized) and cache.zeros is not None:
        raise ValueError("cache has zeros; a cache of latents takes none")
    return check_operand(cache, "cache", key_axes=slice(-3, -1))


def split_cache(
    cache: Operand, pe_cache: Spec | None, layer: Spec | int | None, latent_dim: int, pe_dim: int
) -> tuple[Operand, Operand]:
    """Check a joined or split cache, and give its rotary parts and latents as K and V caches."""
    pages = ("pages", "page_size") if layer is None else ("layers", "pages", "page_size")
    stored = check_latents(cache)
    if pe_cache is None:
        stored.require(shape=(*pages, latent_dim + pe_dim))
        return cache_as_one_head(cache, latent_dim), cache_as_one_head(cache, 0, latent_dim)
    if isinstance(cache, Quantized):
        raise TypeError("cache is Quantized, and there is a pe_cache; only a joined cache can be")
    cache.require(shape=(*pages, latent_dim))
    pe_cache.require(cache.dtype, (*cache.shape[:-1], pe_dim))
    return cache_as_one_head(pe_cache), cache_as_one_head(cache)


class MlaAttention(Op):
    q_nope: Operand
    q_pe: Spec | None
    cache: Operand
    block_table: Spec
    seq_lens: Spec
    scale: float
    pe_cache: Spec | None
    cu_seqlens_q: Spec | None
    page_indptr: Spec | None
    causal: bool | Spec
    layer: Spec | int | None
    window: tuple[Spec | int | None, Spec | int | None] | None
    softcap: float | None
    sinks: Spec | None
    mask: Spec | None
    mask_new_keys: bool
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    batch_invariant: bool
    return_lse: bool
    out: Spec | None
    rope_inv_freq: Spec | None
    rope_interleaved: bool
    compress_ratio: int = 1

    def check(self) -> Results:
        q = check_operand(self.q_nope, "q_nope")
        is_plain = isinstance(self.q_nope, Spec)
        q.require(HALVES if is_plain else None, (..., "tokens", "heads", "latent_dim"))
        if self.q_pe is not None:
            self.q_pe.require(storage_dtypes(q.dtype), (*q.shape[:-1], "pe_dim"))
        elif self.pe_cache is not None or self.rope_inv_freq is not None:
            raise ValueError("q_pe is None; expected no pe_cache and no rope_inv_freq either")
        for part, limit in (q, MAX_HEAD_DIM), (self.q_pe, MAX_PE_DIM):
            if part and not 0 < part.shape[-1] <= limit:
                raise ValueError(
                    f"{part.name} has heads of {part.shape[-1]}; expected 1 to {limit}"
                )
        if not is_plain and not isinstance(self.cache, Quantized):
            raise TypeError("q_nope is Quantized, but cache is not; expected both to be")
        if self.page_indptr is None:
            self.block_table.require(shape=("batch", "width"))
        if self._packed() and self.pe_cache is not None:
            raise TypeError(PACKED_AND_SPLIT)
        check_range("compress_ratio", self.compress_ratio, 1, MAX_COMPRESS_RATIO)
        if self.compress_ratio > 1 and (self.window or self.mask_new_keys or self.rope_inv_freq):
            raise ValueError(
                f"compress_ratio is {self.compress_ratio}; with window, mask_new_keys or"
                " rope_inv_freq, expected 1"
            )
        return self._stand_in().check()

    @property
    def _dims(self) -> tuple[int, int]:
        return self.q_nope.shape[-1], self.q_pe.shape[-1] if self.q_pe else 0

    def _packed(self) -> PackedRows | None:
        return PackedRows.of(self.cache, values_of(self.q_nope).dtype, *self._dims)

    def _keys_and_values(self) -> tuple[Operand, Operand]:
        """Those of packed rows are only fit to be checked."""
        cache = packed.stand_in() if (packed := self._packed()) else self.cache
        return split_cache(cache, self.pe_cache, self.layer, *self._dims)

    def _stand_in(self) -> PagedAttention:
        """A call with the same checks. No call has keys without channels."""
        k, v = self._keys_and_values()
        if self.q_pe is None:
            return self._as_paged(self.q_nope, v, v)
        return self._as_paged(self._rotary_queries(), k, v)

    def _rotary_queries(self) -> Operand:
        if self.q_pe is None:
            return without_channels(self.q_nope)
        if isinstance(self.q_nope, Spec):
            return self.q_pe
        return dataclasses.replace(self.q_nope, values=self.q_pe)

    def _as_paged(self, q: Operand, k: Operand, v: Operand) -> PagedAttention:
        own = "q_nope", "q_pe", "cache", "pe_cache", "compress_ratio"
        options = {name: value for name, value in vars(self).items() if name not in own}
        return declare(PagedAttention, q=q, k_cache=k, v_cache=v, layout=CacheLayout.NHD, **options)

    def index_ranges(self) -> Iterable[IndexRange]:
        return self._stand_in().index_ranges(self.compress_ratio)

    def plan(self, results: Results, device: Device) -> Iterable[Launch]:
        packed = self._packed()
        caches = (packed.rotary(), packed.latents()) if packed else self._keys_and_values()
        problem = self._as_paged(self._rotary_queries(), *caches).problem(
            results,
            latent_q=values_of(self.q_nope),
            key_tokens=self.compress_ratio,
            has_packed_rows=packed is not None,
        )
        if problem.is_empty:
            return dispatch.launches(problem, device)
        return RANKING.plan(problem, device)
