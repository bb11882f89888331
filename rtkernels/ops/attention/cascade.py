"""Attention over levels of shared prefixes: paged attention for each level, then a merge."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Unpack, overload

from rtkernels.ops.attention.calls import declare
from rtkernels.ops.attention.declarations import PagedAttention
from rtkernels.ops.attention.keywords import SoftmaxKeywords
from rtkernels.ops.attention.operands import Operand
from rtkernels.ops.attention.options import Results
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.tiling import ceil_div, vector_size
from rtkernels.ops.common.views import elements_as_rows
from rtkernels.runtime import HALVES, A, Array, Device, Kernel, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange

MAX_LEVELS = 32
THREADS = 128


class _Keywords(SoftmaxKeywords, total=False):
    page_indptr: Sequence[Array | None] | None
    causal: bool
    layout: str
    layer: Array | int | None
    scale: float | None


# fmt: off
@overload
def cascade_attention(q: A, k_cache: Array, v_cache: Array, block_table: Sequence[Array],
    seq_lens: Sequence[Array], *, cu_seqlens_q: Sequence[Array | None],
    return_lse: Literal[False] = False, **options: Unpack[_Keywords]) -> A: ...
@overload
def cascade_attention(q: A, k_cache: Array, v_cache: Array, block_table: Sequence[Array],
    seq_lens: Sequence[Array], *, cu_seqlens_q: Sequence[Array | None], return_lse: Literal[True],
    **options: Unpack[_Keywords]) -> tuple[A, A]: ...
@overload
def cascade_attention(q: Array, k_cache: Array, v_cache: Array, block_table: Sequence[Array],
    seq_lens: Sequence[Array], *, cu_seqlens_q: Sequence[Array | None], return_lse: bool,
    **options: Unpack[_Keywords]) -> Any: ...
# fmt: on
def cascade_attention(
    q: Array,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    block_table: Sequence[Array],
    seq_lens: Sequence[Array],
    *,
    cu_seqlens_q: Sequence[Array | None],
    page_indptr: Sequence[Array | None] | None = None,
    causal: bool = True,
    layout: str = "NHD",
    layer: Array | int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """`paged_attention` for requests that share prefixes, each read once for all who share it.

    Each level divides the tokens into groups of consecutive ones, and gives each group some pages.
    A token attends to its group's keys in every level. The last level has the requests' own keys,
    and only there does `causal` apply. The lists have an entry for each of up to 32 levels. The
    options that are not listed here, the limits and the results are those of `paged_attention`.

    Args:
        q: `[tokens, heads, head_dim]`; float16 or bfloat16.
        block_table: Each `[groups, width]`, or flat with its `page_indptr`.
        seq_lens: Each `[groups]`: a group's keys in this level alone. It may be 0, and need not
            fill its last page.
        cu_seqlens_q: Each `[groups + 1]`, or None for a group per token. Tokens outside a level's
            groups have no keys in it; those outside the last level's are padding.
        page_indptr: Each `[groups + 1]`, or None.
        batch_invariant: A token's bits depend only on how its own keys are divided into levels.

    Example:
        >>> k_cache, v_cache = xp.zeros((2, 4, 16, 1, 64), "float16")
        >>> v_cache[1], v_cache[2] = 2.0, 4.0
        >>> tables = [xp.asarray([[0]]), xp.asarray([[1], [2]])]
        >>> seq_lens = [xp.asarray([16]), xp.asarray([16, 16])]
        >>> q, groups = xp.ones((2, 1, 64), "float16"), [xp.asarray([0, 2]), None]
        >>> rk.cascade_attention(q, k_cache, v_cache, tables, seq_lens, cu_seqlens_q=groups)[..., 0]
        array([[1.],
               [2.]], dtype=float16)
    """
    return CascadeAttention.call(
        *(q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, page_indptr, causal, layout),
        *(layer, scale, softcap, sinks, batch_invariant, return_lse, out),
    )


class CascadeAttention(Op):
    q: Spec
    k_cache: Operand
    v_cache: Operand
    block_table: tuple[Spec, ...]
    seq_lens: tuple[Spec, ...]
    cu_seqlens_q: tuple[Spec | None, ...]
    page_indptr: tuple[Spec | None, ...] | None
    causal: bool
    layout: CacheLayout
    layer: Spec | int | None
    scale: float | None
    softcap: float | None
    sinks: Spec | None
    batch_invariant: bool
    return_lse: bool
    out: Spec | None

    def check(self) -> Results:
        self.q.require(HALVES, ("tokens", "heads", "head_dim"))
        count = len(self.block_table)
        if not 0 < count <= MAX_LEVELS:
            raise ValueError(f"block_table has {count} levels; expected 1 to {MAX_LEVELS}")
        for name in "seq_lens", "cu_seqlens_q", "page_indptr":
            if (levels := getattr(self, name)) is not None and len(levels) != count:
                raise ValueError(f"{name} has {len(levels)} levels; expected block_table's {count}")
        return [level.check() for level in self._levels()][-1]

    def _levels(self) -> Iterator[PagedAttention]:
        count = len(self.block_table)
        for i in range(count):
            own = dict(
                block_table=self.block_table[i],
                seq_lens=self.seq_lens[i],
                cu_seqlens_q=self.cu_seqlens_q[i],
                page_indptr=self.page_indptr and self.page_indptr[i],
            )
            prefix = dict(causal=False, sinks=None) if i < count - 1 else {}
            yield declare(PagedAttention, **vars(self) | own | prefix)

    def index_ranges(self) -> Iterator[IndexRange]:
        for level in self._levels():
            yield from level.index_ranges()

    def plan(self, results: Results, device: Device) -> Iterator[Launch]:
        out, lse = results if isinstance(results, tuple) else (results, None)
        tokens, heads, width = out.shape
        count = len(self.block_table)
        outs, masses = (Spec((count, tokens, heads, size), "float32") for size in (width, 2))
        for i, level in enumerate(self._levels()):
            part = outs.select(i), masses.select(i)
            yield from dataclasses.replace(level, out=part[0]).plan(part, device)

        vector = vector_size(width, out)
        kernel = Kernel("attention/merge_levels.cu", THREADS=THREADS, T=out.dtype, VECTOR=vector)
        starts = self.cu_seqlens_q[-1]
        params = dict(
            outs=outs,
            masses=masses,
            out=out,
            lse=lse and elements_as_rows(lse),
            first_token=starts.select(0) if starts else 0,
            end_token=starts.select(-1) if starts else tokens,
            keeps_padding=self.out is not None,
            num_levels=count,
            num_heads=heads,
            width=width,
        )
        yield Launch(
            kernel, grid=(tokens, ceil_div(heads * width // vector, THREADS)), params=params
        )
