"""Block-sparse attention, as paged attention in which each row of blocks is a request.

list_blocks.cu turns the mask into that call's table. Blocks of one size are its pages. Otherwise a
page is one key, and the table has an entry for each block: a run of pages.
"""

from collections.abc import Iterator
from typing import Any, Literal, Unpack, overload

from rtkernels.ops.attention import (
    Attention,
    Keys,
    Problem,
    Results,
    SoftmaxKeywords,
    Spans,
    declare,
    dispatch,
)
from rtkernels.ops.common.cache_layout import CacheLayout, cache_rows
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.common.views import elements_as_rows, with_leading_axes
from rtkernels.runtime import HALVES, INDICES, A, Array, Device, Kernel, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange, offsets_range

THREADS = 128
MAX_BLOCKS = 2**28


class _Keywords(SoftmaxKeywords, total=False):
    block_size: tuple[int, int] | None
    block_offsets: tuple[Array, Array] | None
    causal: bool
    scale: float | None


# fmt: off
@overload
def sparse_attention(q: A, k: Array, v: Array, block_mask: Array, *,
    return_lse: Literal[False] = False, **options: Unpack[_Keywords]) -> A: ...
@overload
def sparse_attention(q: A, k: Array, v: Array, block_mask: Array, *, return_lse: Literal[True],
    **options: Unpack[_Keywords]) -> tuple[A, A]: ...
@overload
def sparse_attention(q: Array, k: Array, v: Array, block_mask: Array, *, return_lse: bool,
    **options: Unpack[_Keywords]) -> Any: ...
# fmt: on
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    block_mask: Array,
    *,
    block_size: tuple[int, int] | None = None,
    block_offsets: tuple[Array, Array] | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """`attention` over some blocks of one sequence's scores, in time proportional to those kept.

    Give exactly one of `block_size` and `block_offsets`. The mask has at most 2**28 entries. The
    options that are not listed here, the other limits and the results are those of `attention`.

    Args:
        q: `[tokens, heads, head_dim]`; float16 or bfloat16.
        k: `[keys, kv_heads, head_dim]`.
        v: Like `k`, with any head size.
        block_mask: bool `[rows, columns]`, or `[kv_heads, rows, columns]`; True keeps a block.
        block_size: The queries and the keys of a block. The last row and column may be smaller.
        block_offsets: For blocks of any sizes, where each row starts in `q`, `[rows + 1]`, and each
            column in `k`, `[columns + 1]`. With a mask for each KV head, either may have that axis
            too. Tokens outside the rows are padding.
        causal: A query sees no key after its position. Whatever the mask says, it does see those
            from the position of its row's first query up to its own.

    Example:
        >>> q = k = xp.ones((4, 1, 64), "float16")
        >>> v = xp.arange(4).astype("float16").reshape(4, 1, 1) * k
        >>> block_mask = xp.asarray([[False, True], [True, True]])
        >>> rk.sparse_attention(q, k, v, block_mask, block_size=(2, 2))[:, 0, 0]
        array([2.5, 2.5, 1.5, 1.5], dtype=float16)
    """
    return SparseAttention.call(
        *(q, k, v, block_mask, block_size, block_offsets, causal, scale, softcap, sinks),
        *(batch_invariant, return_lse, out),
    )


class SparseAttention(Op):
    q: Spec
    k: Spec
    v: Spec
    block_mask: Spec
    block_size: tuple[int, int] | None
    block_offsets: tuple[Spec, Spec] | None
    causal: bool
    scale: float | None
    softcap: float | None
    sinks: Spec | None
    batch_invariant: bool
    return_lse: bool
    out: Spec | None

    def check(self) -> Results:
        self.q.require(HALVES, ("tokens", "heads", "head_dim"))
        results = self._as_dense().check()
        heads = self.k.shape[1:2] if self.block_mask.ndim > 2 else ()
        *_, rows, columns = self.block_mask.require("bool", (*heads, "rows", "columns")).shape
        if self.block_size is None and self.block_offsets is not None:
            for offsets, count in zip(self.block_offsets, (rows, columns), strict=True):
                offsets.require(INDICES, (*(heads if offsets.ndim > 1 else ()), count + 1))
        elif self.block_size is not None and self.block_offsets is None:
            if not all(0 < size <= MAX_BLOCKS for size in self.block_size):
                raise ValueError(f"block_size is {self.block_size}; expected 1 to {MAX_BLOCKS}")
            lengths = self.q.shape[0], self.k.shape[0]
            self.block_mask.require(shape=(*heads, *map(ceil_div, lengths, self.block_size)))
        else:
            raise ValueError("expected exactly one of block_size and block_offsets")
        if self.block_mask.size > MAX_BLOCKS:
            raise ValueError(
                f"block_mask has {self.block_mask.size} entries; the limit is {MAX_BLOCKS}"
            )
        return results

    def _as_dense(self, **changes: object) -> Attention:
        own = "block_mask", "block_size", "block_offsets"
        fields = {name: value for name, value in vars(self).items() if name not in own}
        return declare(Attention, **fields | changes)

    def index_ranges(self) -> Iterator[IndexRange]:
        for offsets, array in zip(self.block_offsets or (), (self.q, self.k), strict=False):
            yield from offsets_range(offsets, array.shape[0])

    def plan(self, results: Results, device: Device) -> Iterator[Launch]:
        lists = BlockLists(self)
        yield lists.launch()
        for pattern in range(lists.patterns):
            yield from dispatch.launches(self._problem(lists, pattern, results), device)

    def _problem(self, lists: "BlockLists", pattern: int, results: Results) -> Problem:
        """For the heads that have this pattern."""

        def own(array: Spec, axis: int = 1) -> Spec:
            heads = array.shape[axis] // lists.patterns
            shape = (*array.shape[:axis], heads, *array.shape[axis + 1 :])
            return array.view(shape, array.strides, pattern * heads * array.strides[axis])

        mean_queries = ceil_div(self.q.shape[0], max(lists.rows, 1))
        options = self._as_dense(
            q=own(self.q),
            sinks=self.sinks and own(self.sinks, axis=0),
            cu_seqlens_q=lists.row_starts.select(pattern),
            max_seqlen_q=self.block_size[0] if self.block_size else mean_queries,
            # Whole rows need no scratch for split keys, which each pattern would have of its own.
            batch_invariant=self.batch_invariant or lists.patterns > 1,
        )
        keys = lists.keys(own(self.k), own(self.v), pattern)
        out = (own(results[0]), own(results[1])) if isinstance(results, tuple) else own(results)
        return Problem(options, keys, lists.rows, out)


class BlockLists:
    """Scratch with a paged call's index arrays for each pattern: one, or one per KV head."""

    def __init__(self, op: SparseAttention) -> None:
        self._op = op
        self._mask = with_leading_axes(op.block_mask, 3)
        self.patterns, self.rows, columns = self._mask.shape
        self._has_runs = not self._blocks_are_pages()
        width = columns + 1 if self._has_runs else max(columns, 1)  # one run for the diagonal
        self._table = Spec((self.patterns, self.rows, width), "int32")
        self._run_starts = Spec(self._table.shape, "int32") if self._has_runs else None
        self._seq_lens = Spec((self.patterns, self.rows), "int32")
        self.row_starts = Spec((self.patterns, self.rows + 1), "int32")

    def _blocks_are_pages(self) -> bool:
        """Only a list's last page may be partial, so a causal diagonal has to start at a page."""
        op = self._op
        if op.block_size is None:
            return False
        queries, keys = op.block_size
        return not op.causal or queries % keys == (op.k.shape[0] - op.q.shape[0]) % keys == 0

    def launch(self) -> Launch:
        op = self._op
        offsets, sizes = op.block_offsets or (None, None), op.block_size or (0, 0)
        rows, columns = map(self._cuts, offsets, sizes, (op.q, op.k), self._mask.shape[1:])
        params = dict(
            mask=elements_as_rows(self._mask),
            rows=rows,
            columns=columns,
            causal=op.causal,
            table=self._table,
            run_starts=self._run_starts,
            seq_lens=self._seq_lens,
            row_starts=self.row_starts,
        )
        kernel = Kernel("sparse/list_blocks.cu", THREADS=THREADS, HAS_RUNS=self._has_runs)
        return Launch(kernel, grid=(self.rows, self.patterns), params=params)

    @staticmethod
    def _cuts(offsets: Spec | None, size: int, array: Spec, count: int) -> dict[str, object]:
        words = offsets.dtype.itemsize // 4 if offsets else 0
        return dict(
            offsets=offsets and elements_as_rows(with_leading_axes(offsets, 2)),
            words=words,
            size=size,
            count=count,
            length=array.shape[0],
        )

    def keys(self, k: Spec, v: Spec, pattern: int) -> Keys:
        size = self._op.block_size
        page_size = 1 if size is None or self._has_runs else size[1]
        pages = ceil_div(k.shape[0], page_size)

        def as_pages(array: Spec) -> Spec:
            """The last may reach past the array's end, where no request has keys."""
            shape = (pages, page_size, *array.shape[1:])
            return array.view(shape, (page_size * array.strides[0], *array.strides))

        return Keys(
            as_pages(k),
            as_pages(v),
            as_rows=lambda cache: cache_rows(cache, CacheLayout.NHD),
            max_entries=pages,
            used=Spans(0, self._seq_lens.select(pattern)),
            table=self._table.select(pattern),
            run_starts=self._run_starts and self._run_starts.select(pattern),
        )
