"""Multi-head latent attention in its absorbed form.

To the kernels it is paged attention with one KV head (MQA), whose keys are the rotary parts and
whose values are the latents, and with a second query that multiplies the values.
"""

from collections.abc import Iterable
from typing import Any, Literal, Unpack, overload

from rtkernels.ops.attention import (
    MAX_HEAD_DIM,
    MaskKeywords,
    Operand,
    PagedAttention,
    Results,
    cache_as_one_head,
    check_operand,
    declare,
    dispatch,
)
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.mla.sm90 import decode as mla_sm90
from rtkernels.runtime import HALVES, A, Array, Device, Launch, Op, Ranking, Spec
from rtkernels.runtime.index_check import IndexRange

MAX_PE_DIM = 128

RANKING = Ranking("latent attention", mla_sm90.IMPLEMENTATION, *dispatch.GENERAL)


class _Keywords(MaskKeywords, total=False):
    pe_cache: Array | None
    page_indptr: Array | None
    layer: Array | int | None


# fmt: off
@overload
def mla_attention(q_nope: A, q_pe: Array, cache: Array, block_table: Array, seq_lens: Array, *,
    scale: float, return_lse: Literal[False] = False, **options: Unpack[_Keywords]) -> A: ...
@overload
def mla_attention(q_nope: A, q_pe: Array, cache: Array, block_table: Array, seq_lens: Array, *,
    scale: float, return_lse: Literal[True], **options: Unpack[_Keywords]) -> tuple[A, A]: ...
@overload
def mla_attention(q_nope: Array, q_pe: Array, cache: Array, block_table: Array, seq_lens: Array, *,
    scale: float, return_lse: bool, **options: Unpack[_Keywords]) -> Any: ...
# fmt: on
def mla_attention(
    q_nope: Array,
    q_pe: Array,
    cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    scale: float,
    pe_cache: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    causal: bool | Array = True,
    layer: Array | int | None = None,
    window: tuple[int | None, int | None] | None = None,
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
        q_pe: Likewise with `pe_dim`, already rotated unless there is `rope_inv_freq`.
        cache: `[pages, page_size, latent_dim + pe_dim]`, or with `pe_cache` only the latents. The
            joined form may be `Quantized` to e4m3, e5m2 or int8, with positive float32 scales per
            tensor, layer, channel or token.
        block_table: `[batch, width]`: each request's pages in order. With pages of one token, -1
            skips that token.
        seq_lens: `[batch]`: each request's keys, this step's included.
        scale: It has no default, since it comes from the head size before absorption.
        pe_cache: `[pages, page_size, pe_dim]`, if the rotary parts are kept apart.

    Returns:
        An array like `q_nope`; with `return_lse`, also float32 `q_nope.shape[:-1]`.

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
        *(batch_invariant, return_lse, out, rope_inv_freq, rope_interleaved),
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
    q_nope: Spec
    q_pe: Spec
    cache: Operand
    block_table: Spec
    seq_lens: Spec
    scale: float
    pe_cache: Spec | None
    cu_seqlens_q: Spec | None
    page_indptr: Spec | None
    causal: bool | Spec
    layer: Spec | int | None
    window: tuple[int | None, int | None] | None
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

    def check(self) -> Results:
        self.q_nope.require(HALVES, (..., "tokens", "heads", "latent_dim"))
        self.q_pe.require(self.q_nope.dtype, (*self.q_nope.shape[:-1], "pe_dim"))
        for q, limit in (self.q_nope, MAX_HEAD_DIM), (self.q_pe, MAX_PE_DIM):
            if not 0 < q.shape[-1] <= limit:
                raise ValueError(f"{q.name} has heads of {q.shape[-1]}; expected 1 to {limit}")
        return self._as_paged().check()

    def _as_paged(self) -> PagedAttention:
        dims = self.q_nope.shape[-1], self.q_pe.shape[-1]
        k, v = split_cache(self.cache, self.pe_cache, self.layer, *dims)
        own = "q_nope", "q_pe", "cache", "pe_cache"
        options = {name: value for name, value in vars(self).items() if name not in own}
        return declare(
            PagedAttention, q=self.q_pe, k_cache=k, v_cache=v, layout=CacheLayout.NHD, **options
        )

    def index_ranges(self) -> Iterable[IndexRange]:
        selects_tokens = self.cache.shape[-2] == 1
        return self._as_paged().index_ranges(least_page=-1 if selects_tokens else 0)

    def plan(self, results: Results, device: Device) -> Iterable[Launch]:
        problem = self._as_paged().problem(results, latent_q=self.q_nope)
        if problem.is_empty:
            return dispatch.launches(problem, device)
        return RANKING.plan(problem, device)
