"""MiniMax M3's indexer: each head keeps the blocks of keys that hold its best products."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from rtkernels.ops.attention import (
    Operand,
    Problem,
    cache_as_one_head,
    portable,
    tiles_for,
    without_channels,
)
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.quantized_argument import values_of
from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.sparse.turns import IndexCall, capacity_of, count_sharers, turns
from rtkernels.runtime import A, Array, Device, Kernel, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange

MAX_HEADS, MAX_HEAD_DIM = 16, 128
MAX_TOP_K, MAX_BLOCK_SIZE = 1024, 1024
SELECT_THREADS = 128


def indexer_select_blocks(
    q: A | Quantized[A],
    cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    block_size: int,
    top_k: int,
    local_blocks: int = 1,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    layer: Array | int | None = None,
) -> tuple[A, A]:
    """For each query and head, the `top_k` blocks of keys with the greatest `max(q @ key)`.

    The results are a `block_table` and `seq_lens` for `paged_attention`, in which each token is a
    request and each of these heads a KV head. If its caches' pages are larger than a block,
    reshape them to that size. Ties, NaN, padding and the arguments that are not listed here are as
    for `indexer_select`.

    Args:
        q: At most 16 heads of at most 128.
        cache: Its page size divides `block_size`, or is a multiple of it.
        block_size: The keys of a block, up to 1024. Blocks start at the request's first key.
        top_k: Up to 1024.
        local_blocks: So many of the `top_k` are the query's own block and those just before it,
            whatever their scores. At least 1.

    Returns:
        int32 `[tokens, heads, top_k * pages of a block]`: the kept blocks' pages, in the order of
        their positions and padded with -1; and int32 `[tokens]`: how many of their keys the query
        sees.

    Example:
        >>> cache = xp.zeros((4, 2, 8), "float16")
        >>> cache[:, :, 0] = xp.asarray([[1.0, 2.0], [0.0, 9.0], [3.0, 3.0], [0.0, 0.0]])
        >>> q, table = xp.ones((1, 1, 8), "float16"), xp.asarray([[0, 1, 2, 3]])
        >>> rk.indexer_select_blocks(q, cache, table, xp.asarray([7]), block_size=2, top_k=2)
        (array([[[1, 3]]], dtype=int32), array([3], dtype=int32))
    """
    return IndexerSelectBlocks.call(
        *(q, cache, block_table, seq_lens, block_size, top_k, local_blocks),
        *(cu_seqlens_q, page_indptr, layer),
    )


class IndexerSelectBlocks(Op):
    q: Operand
    cache: Operand
    block_table: Spec
    seq_lens: Spec
    block_size: int
    top_k: int
    local_blocks: int
    cu_seqlens_q: Spec | None
    page_indptr: Spec | None
    layer: Spec | int | None

    def check(self) -> tuple[Spec, Spec]:
        IndexCall.of(self).check(MAX_HEADS, MAX_HEAD_DIM, MAX_TOP_K)
        check_range("block_size", self.block_size, 1, MAX_BLOCK_SIZE)
        check_range("local_blocks", self.local_blocks, 1, self.top_k)
        page_size = self.cache.shape[-2]
        if not page_size or (page_size % self.block_size and self.block_size % page_size):
            raise ValueError(
                f"cache has pages of {page_size}; expected a divisor or a multiple of the"
                f" block_size, {self.block_size}"
            )
        tokens, heads, _ = self.q.shape
        return Spec((tokens, heads, self.top_k * self._block_pages), "int32"), Spec(
            (tokens,), "int32"
        )

    @property
    def _block_pages(self) -> int:
        return ceil_div(self.block_size, self.cache.shape[-2])

    def index_ranges(self) -> Iterable[IndexRange]:
        return IndexCall.of(self).as_paged().index_ranges()

    def _problem(self) -> Problem:
        """The keys as latents, so that no tile holds them twice."""
        no_keys = cache_as_one_head(self.cache, 0, 0)
        paged = IndexCall.of(self).as_paged()
        paged = dataclasses.replace(paged, q=without_channels(self.q), k_cache=no_keys, scale=1.0)
        unwritten = Spec(self.q.shape, paged.result_dtype)
        return paged.problem(unwritten, latent_q=values_of(self.q))

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        problem, (table, counts) = self._problem(), results
        heads = problem.heads
        tiles = tiles_for(problem, problem.likely_max_queries * heads)
        run_keys = math.gcd(self.block_size, tiles.warp_keys)
        sizes = dict(BLOCK_KEYS=self.block_size, RUN_KEYS=run_keys)
        score = portable.kernel("sparse/block_scores.cu", problem, tiles, HEADS=heads, **sizes)
        select = Kernel(
            "sparse/block_select.cu",
            THREADS=SELECT_THREADS,
            headers=problem.headers,
            MAX_TOP_K=MAX_TOP_K,
            **sizes,
            **problem.constants(),
        )
        lists = dict(
            table=table,
            counts=counts,
            local_blocks=self.local_blocks,
            block_pages=self._block_pages,
        )
        for count, turn in turns(
            problem, self.top_k, heads, ceil_div(capacity_of(problem), run_keys)
        ):
            leaders = ceil_div(count, tiles.rows // heads) if problem.is_packed else count
            sharers = count_sharers(problem, leaders, device)
            yield Launch(score, grid=(count, sharers), params=dict(turn=turn))
            yield Launch(select, grid=(count, heads), params=dict(lists, turn=turn))
