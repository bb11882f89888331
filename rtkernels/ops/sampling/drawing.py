"""Drawing tokens from logits or probabilities."""

from collections.abc import Iterator

from rtkernels.ops.common.views import elements_as_rows
from rtkernels.ops.sampling.chunks import ChunkedRows, Input, RowJob, check_rows
from rtkernels.ops.sampling.options import Filters, check_seeds, seeds
from rtkernels.ops.sampling.sm90 import drawing as sm90
from rtkernels.runtime import (
    INDICES,
    A,
    Array,
    Device,
    DType,
    Implementation,
    Launch,
    Op,
    Ranking,
    Spec,
)


def sample(
    x: A,
    *,
    seed: int | Array,
    offset: int | Array,
    input: str = "logits",
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    rows: Array | None = None,
    out: Array | None = None,
) -> A:
    """Draw one token from each row, after temperature, top-k, top-p and min-p in that order.

    The seed, offset, temperature and filters are each a number, a 0-d array or an array with one
    value per result (int32 or int64; any float dtype). In arrays, a temperature below 0 counts as
    0, and a filter past its range as the nearest end of it.

    Tokens that tie at a filter's cut all stay, and so does the most likely one. NaN counts as
    impossible, and a row with no possible token gives token 0. A result never depends on the
    other rows.

    Args:
        x: `[batch, vocabulary]`; float16, bfloat16 or float32. Up to 2,097,152 tokens.
        seed: Any 64 bits. One seed for all gives each result its own random numbers. With a seed
            per result, a result's numbers do not depend on its place in the batch.
        offset: Which of the seed's draws this is; add 1 for each step. Under graph capture, and
            for the quickest calls, keep it in an array.
        input: "logits", or "probs" for probabilities, which need not sum to 1.
        temperature: Divides the logits. 0 gives the first of the most likely tokens.
        top_k: Keep the tokens that fewer than `top_k` are more likely than. 0 or -1 keeps all.
        top_p: Keep the most likely tokens, up to the one with which they reach this probability.
        min_p: Keep the tokens that are at least `min_p` times as likely as the most likely.
        joint: Measure `top_p` on the whole distribution, not on what `top_k` left.
        rows: `[results]`, the row of `x` to draw each result from; by default one from each.
            A negative entry gives -1.

    Returns:
        `[results]` token ids, int32.

    Example:
        >>> logits = xp.asarray([[0.0, 9.0, 1.0], [5.0, 0.0, 4.0]], "float32")
        >>> rk.sample(logits, seed=7, offset=0, top_k=2, top_p=0.5)
        array([1, 0], dtype=int32)
    """
    return Sample.call(temperature, top_k, top_p, min_p, joint, x, seed, offset, input, rows, out)


class Sample(Op, Filters):
    x: Spec
    seed: Spec | int
    offset: Spec | int
    input: Input
    rows: Spec | None
    out: Spec | None

    def check(self) -> Spec:
        results, _ = check_rows(self.x, "batch")
        if self.rows is not None:
            (results,) = self.rows.require(INDICES, ("results",)).shape
        check_seeds(self.seed, self.offset, results)
        self.check_filters(results)
        return Spec.result((results,), DType.int32, self.out)

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int | None]]:
        if self.rows is not None:
            yield self.rows, None, self.x.shape[0] - 1

    def plan(self, tokens: Spec, device: Device) -> Iterator[Launch]:
        chunked = ChunkedRows(self.x, self.input, self.temperature, self.rows)
        params = dict(
            tokens=elements_as_rows(tokens),
            seeds=seeds(self.seed, self.offset),
            filters=self.row_filters(),
        )
        return RANKING.plan(RowJob(chunked, params), device)


def _two_kernels(job: RowJob, device: Device) -> Iterator[Launch]:
    yield job.rows.summarize()
    yield job.rows.per_row("sampling/sample.cu", dict(job.params, summaries=job.rows.summaries))


RANKING = Ranking("sampling", sm90.IMPLEMENTATION, Implementation("two kernels", _two_kernels))
