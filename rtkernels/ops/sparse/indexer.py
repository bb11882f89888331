"""The lightning indexer of DeepSeek's sparse attention (DSA): score the keys, keep the best."""

from collections.abc import Iterable, Iterator
from typing import Any

from rtkernels.ops.attention import (
    MAX_LENGTH,
    Operand,
    PagedAttention,
    cache_as_one_head,
    check_operand,
    declare,
)
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.quantized_argument import values_of
from rtkernels.ops.common.ranges import MAX_INT32, check_range
from rtkernels.ops.common.tiling import ceil_div, round_up, vector_size
from rtkernels.ops.common.views import elements_as_rows
from rtkernels.ops.sampling import RUN
from rtkernels.runtime import FLOATS, HALVES, A, Array, Device, Kernel, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange

MAX_HEADS = 128
MAX_HEAD_DIM = 128
MAX_KEYS = 2**24
MAX_SCRATCH_SCORES = 2**26  # 256 MB; more tokens than fit take turns
SCORE_THREADS, SELECT_THREADS = 128, 1024
BLOCK_KEYS = 256  # at least, so that copying the query pays
BLOCKS_PER_SM = 8
FRAGMENT = 16  # as in common/accumulator.cuh


def indexer_select(
    q: A,
    weights: Array,
    cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    top_k: int,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    layer: Array | int | None = None,
) -> tuple[A, A]:
    """For each query, the `top_k` keys with the greatest `sum(weights * relu(q @ key))` over heads.

    A query chooses among its request's keys up to its own position. Of keys that tie at the cut,
    the earliest are kept, and a score that is NaN counts as -inf.

    The results are a `block_table` and `seq_lens` for pages of one token, so
    `mla_attention(q_nope, q_pe, cache.reshape(-1, 1, 576), *results, scale=scale)` attends to them.

    Args:
        q: `[batch, heads, head_dim]`, or `[tokens, heads, head_dim]` with `cu_seqlens_q`; float16
            or bfloat16. At most 128 heads of at most 128.
        weights: `[tokens, heads]`; float16, bfloat16 or float32.
        cache: `[pages, page_size, head_dim]`, with under 2**31 slots. It may be `Quantized` to
            e4m3, e5m2 or int8, with positive float32 scales per tensor, layer or token.
        block_table: As for `paged_attention`, and so are `seq_lens` and the other options. A row
            of it, or all of a flat one, has room for at most 2**24 keys.
        top_k: Positive.

    Returns:
        int32 `[tokens, top_k]`: the kept keys' slots, `page * page_size + position in the page`, in
        the order of their positions and padded with -1; and int32 `[tokens]`: how many there are.
        Rows at or past `cu_seqlens_q[-1]` have none. A key whose page is not in the cache scores
        -inf, and its slot is -1.

    Example:
        >>> cache = xp.zeros((2, 4, 8), "float16")
        >>> cache[1, :, 0] = xp.asarray([3.0, 1.0, 2.0, 9.0])
        >>> q, weights = xp.ones((1, 1, 8), "float16"), xp.ones((1, 1), "float32")
        >>> rk.indexer_select(q, weights, cache, xp.asarray([[1]]), xp.asarray([3]), top_k=2)
        (array([[4, 6]], dtype=int32), array([2], dtype=int32))
    """
    return IndexerSelect.call(
        q, weights, cache, block_table, seq_lens, top_k, cu_seqlens_q, page_indptr, layer
    )


class IndexerSelect(Op):
    q: Spec
    weights: Spec
    cache: Operand
    block_table: Spec
    seq_lens: Spec
    top_k: int
    cu_seqlens_q: Spec | None
    page_indptr: Spec | None
    layer: Spec | int | None

    def check(self) -> tuple[Spec, Spec]:
        tokens, heads, head_dim = self.q.require(HALVES, ("tokens", "heads", "head_dim")).shape
        if not 0 < heads <= MAX_HEADS or not 0 < head_dim <= MAX_HEAD_DIM:
            raise ValueError(
                f"q has {heads} heads of {head_dim}; expected 1 to {MAX_HEADS} heads of 1 to"
                f" {MAX_HEAD_DIM}"
            )
        self.weights.require(FLOATS, (tokens, heads))
        layers = () if self.layer is None else ("layers",)
        cache = check_operand(self.cache, "cache")
        cache.require(shape=(*layers, "pages", "page_size", head_dim))
        pages, page_size = cache.shape[-3:-1]
        if pages * page_size > MAX_INT32:
            raise ValueError(f"cache has {pages * page_size} slots; the limit is {MAX_INT32}")
        check_range("top_k", self.top_k, 1, MAX_LENGTH)
        self._as_paged().check()
        if (keys := self.block_table.shape[-1] * page_size) > MAX_KEYS:
            raise ValueError(f"block_table has room for {keys} keys; the limit is {MAX_KEYS}")
        return Spec((tokens, self.top_k), "int32"), Spec((tokens,), "int32")

    def _as_paged(self) -> PagedAttention:
        keys = cache_as_one_head(self.cache)
        own = "weights", "cache", "top_k"
        fields = {name: value for name, value in vars(self).items() if name not in own}
        return declare(
            PagedAttention,
            k_cache=keys,
            v_cache=keys,
            causal=True,
            layout=CacheLayout.NHD,
            **fields,
        )

    def index_ranges(self) -> Iterable[IndexRange]:
        return self._as_paged().index_ranges()

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        problem = self._as_paged().problem(self.q)  # in place of the result, which is not written
        tokens, heads, head_dim = self.q.shape
        capacity = max(problem.keys.max_entries * problem.page_size, 1)
        turn_tokens = min(MAX_SCRATCH_SCORES // capacity, tokens)
        scores = Spec((turn_tokens, round_up(capacity, RUN)), "float32")
        constants: dict[str, Any] = dict(problem.constants(), headers=problem.headers)
        score = Kernel(
            "sparse/index_scores.cu",
            THREADS=SCORE_THREADS,
            Weight=self.weights.dtype,
            HEAD_ROWS=round_up(heads, FRAGMENT),
            Q_VECTOR=vector_size(head_dim, self.q),
            KV_VECTOR=vector_size(head_dim, values_of(self.cache)),
            **constants,
        )
        select = Kernel("sparse/index_select.cu", THREADS=SELECT_THREADS, **constants)
        for index in range(ceil_div(tokens, turn_tokens)):
            first = index * turn_tokens
            count = min(turn_tokens, tokens - first)
            filling = ceil_div(BLOCKS_PER_SM * device.multiprocessors, count)
            turn = dict(
                problem=problem.params(), scores=scores, first_token=first, top_k=self.top_k
            )
            yield Launch(
                score,
                grid=(count, min(filling, ceil_div(capacity, BLOCK_KEYS))),
                params=dict(turn=turn, weights=elements_as_rows(self.weights)),
            )
            yield Launch(
                select, grid=count, params=dict(turn=turn, slots=results[0], counts=results[1])
            )
