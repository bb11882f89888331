"""The lightning indexer of DeepSeek's and Qwen4's sparse attention: score keys, keep the best."""

from collections.abc import Iterable, Iterator

from rtkernels.ops.attention import MAX_COMPRESS_RATIO, Operand
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.quantized_argument import values_of
from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.tiling import ceil_div, round_up
from rtkernels.ops.common.views import elements_as_rows
from rtkernels.ops.sampling import RUN
from rtkernels.ops.sparse import scores
from rtkernels.ops.sparse.sm90 import scores as scores_sm90
from rtkernels.ops.sparse.turns import IndexCall, capacity_of, count_sharers, turns
from rtkernels.runtime import FLOATS, A, Array, Device, Feature, Kernel, Launch, Op, Ranking, Spec
from rtkernels.runtime.index_check import IndexRange

MAX_HEADS, MAX_HEAD_DIM = 128, 128
MAX_WIDE_HEADS, MAX_WIDE_HEAD_DIM = 32, 256  # beside such keys, no more fit in shared memory
SELECT_THREADS = 1024

RANKING = Ranking("indexer", scores_sm90.IMPLEMENTATION, scores.IMPLEMENTATION)


def indexer_select(
    q: A | Quantized[A],
    weights: Array | None,
    cache: Array | Quantized,
    block_table: Array,
    seq_lens: Array,
    *,
    top_k: int,
    compress_ratio: int = 1,
    with_tail: bool = False,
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
            or bfloat16. At most 128 heads of at most 128, or 32 of 256. With a `Quantized` cache
            it may be `Quantized` too, per tensor, head or token. If both are e4m3, they are
            multiplied in FP8 on a GPU that can.
        weights: `[tokens, heads]`; float16, bfloat16 or float32. None weighs all heads by 1.
        cache: `[pages, page_size, head_dim]`, with under 2**31 slots. It may be `Quantized` to
            e4m3, e5m2 or int8, with positive float32 scales per tensor, layer or token.
        block_table: As for `paged_attention`, and so are `seq_lens` and the other options. A row
            of it, or all of a flat one, has room for at most 2**24 keys.
        top_k: Positive.
        compress_ratio: How many tokens each key stands for, up to 1024. `seq_lens` counts tokens,
            and a query chooses among the keys whose last token it has reached.
        with_tail: For attention over the tokens of the kept keys, and over those after the last
            whole key. The slots get one more column, for that unfinished key after the kept ones,
            and the counts are of tokens. They then suit pages of `compress_ratio` tokens.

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
        *(q, weights, cache, block_table, seq_lens, top_k, cu_seqlens_q, page_indptr, layer),
        *(compress_ratio, with_tail),
    )


class IndexerSelect(Op):
    q: Operand
    weights: Spec | None
    cache: Operand
    block_table: Spec
    seq_lens: Spec
    top_k: int
    cu_seqlens_q: Spec | None
    page_indptr: Spec | None
    layer: Spec | int | None
    compress_ratio: int = 1
    with_tail: bool = False

    def check(self) -> tuple[Spec, Spec]:
        is_wide = values_of(self.q).ndim == 3 and self.q.shape[1] <= MAX_WIDE_HEADS
        IndexCall.of(self).check(MAX_HEADS, MAX_WIDE_HEAD_DIM if is_wide else MAX_HEAD_DIM)
        tokens, heads, _ = self.q.shape
        if self.weights is not None:
            self.weights.require(FLOATS, (tokens, heads))
        check_range("compress_ratio", self.compress_ratio, 1, MAX_COMPRESS_RATIO)
        return Spec((tokens, self.top_k + int(self.with_tail)), "int32"), Spec((tokens,), "int32")

    def index_ranges(self) -> Iterable[IndexRange]:
        return IndexCall.of(self).as_paged().index_ranges(self.compress_ratio)

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        paged = IndexCall.of(self).as_paged()
        unwritten = Spec(self.q.shape, paged.result_dtype)
        problem = paged.problem(unwritten, key_tokens=self.compress_ratio)
        score, block_tokens = RANKING.plan(scores.Scoring(problem, self.weights), device)
        is_crowded = problem.total_tokens > device.multiprocessors
        select = Kernel(
            "sparse/index_select.cu",
            THREADS=SELECT_THREADS,
            headers=problem.headers,
            MIN_BLOCKS=2 if is_crowded and Feature.wgmma in device.features else 1,
            WITH_TAIL=self.with_tail,
            **problem.constants(),
        )
        weights = self.weights and elements_as_rows(self.weights)
        for count, turn in turns(problem, self.top_k, round_up(capacity_of(problem), RUN)):
            sharers = count_sharers(problem, ceil_div(count, block_tokens), device)
            yield Launch(score, grid=(count, sharers), params=dict(turn=turn, weights=weights))
            yield Launch(
                select, grid=count, params=dict(turn=turn, slots=results[0], counts=results[1])
            )
