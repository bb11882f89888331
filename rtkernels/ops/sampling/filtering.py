"""Whole rows after temperature and filters: the distributions that `sample` draws from."""

from collections.abc import Iterator
from typing import Any

from rtkernels.ops.sampling.chunks import ChunkedRows, Input, RowJob, check_rows
from rtkernels.ops.sampling.options import Filters
from rtkernels.ops.sampling.sm90 import cut
from rtkernels.ops.sampling.sm90 import softmax as cluster_softmax
from rtkernels.runtime import A, Array, Device, DType, Implementation, Launch, Op, Ranking, Spec

CUT_WORDS = 4  # as in sampling/row_cut.cuh


def softmax(logits: A, *, temperature: float | Array = 1.0, out: Array | None = None) -> A:
    """The probabilities of each row's tokens.

    NaN counts as impossible, and a row with no possible token gives zeros.

    Args:
        logits: `[batch, vocabulary]`; float16, bfloat16 or float32. Up to 2,097,152 tokens.
        temperature: Divides the logits: a number, or floats of `[]` or `[batch]`. 0 gives all the
            probability to the first of the most likely tokens.
        out: Where to write the result. It may be `logits`, if those are float32.

    Returns:
        float32 `[batch, vocabulary]`.

    Example:
        >>> rk.softmax(xp.asarray([[1.0, 1.0], [0.0, -xp.inf]], "float16"))
        array([[0.5, 0.5],
               [1. , 0. ]], dtype=float32)
    """
    return Softmax.call(logits, temperature, out)


def filter_logits(
    logits: A,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    out: Array | None = None,
) -> A:
    """The logits over the temperature, with -inf for the tokens that `sample` would never draw.

    The options are those of `sample`, so ties at a cut all stay. Temperature 0 leaves only the
    first of the largest logits, undivided. NaN becomes -inf, and +inf the largest float.

    Args:
        logits: `[batch, vocabulary]`; float16, bfloat16 or float32. Up to 2,097,152 tokens.
        out: Where to write the result. It may be `logits`, if those are float32.

    Returns:
        float32 `[batch, vocabulary]`.

    Example:
        >>> rk.filter_logits(xp.asarray([[1.0, 3.0, 2.0]], "float32"), temperature=0.5, top_k=2)
        array([[-inf,   6.,   4.]], dtype=float32)
    """
    return FilterLogits.call(temperature, top_k, top_p, min_p, joint, logits, out)


def filter_probs(
    probs: A,
    *,
    input: str = "probs",
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    out: Array | None = None,
) -> A:
    """The probability with which `sample` gives each token: zero if cut, and a sum of 1.

    The options are those of `sample`, so ties at a cut all stay. A row with no possible token
    gives zeros.

    Args:
        probs: `[batch, vocabulary]`; float16, bfloat16 or float32. Up to 2,097,152 tokens. They
            need not sum to 1.
        input: "logits" takes logits instead, which saves a `softmax`.
        out: Where to write the result. It may be `probs`, if those are float32.

    Returns:
        float32 `[batch, vocabulary]`.

    Example:
        >>> rk.filter_probs(xp.asarray([[0.25, 0.125, 0.5, 0.25]], "float32"), top_k=2)
        array([[0.25, 0.  , 0.5 , 0.25]], dtype=float32)
    """
    return FilterProbs.call(temperature, top_k, top_p, min_p, joint, probs, input, out)


class Softmax(Op):
    logits: Spec
    temperature: Spec | float
    out: Spec | None

    in_place = {"out": "logits"}

    def check(self) -> Spec:
        return _check(_no_filters(self.temperature), self.logits, self.out)

    def plan(self, probs: Spec, device: Device) -> Iterator[Launch]:
        chunked = ChunkedRows(self.logits, Input.logits, self.temperature, out=probs)
        return SOFTMAX.plan(RowJob(chunked, dict(out=probs)), device)


class FilterLogits(Op, Filters):
    logits: Spec
    out: Spec | None

    in_place = {"out": "logits"}

    def check(self) -> Spec:
        return _check(self, self.logits, self.out)

    def plan(self, logits: Spec, device: Device) -> Iterator[Launch]:
        chunked = ChunkedRows(self.logits, Input.logits, self.temperature, out=logits)
        return _plan(self, chunked, logits, Input.logits, device)


class FilterProbs(Op, Filters):
    probs: Spec
    input: Input
    out: Spec | None

    in_place = {"out": "probs"}

    def check(self) -> Spec:
        return _check(self, self.probs, self.out)

    def plan(self, probs: Spec, device: Device) -> Iterator[Launch]:
        chunked = ChunkedRows(self.probs, self.input, self.temperature, out=probs)
        return _plan(self, chunked, probs, Input.probs, device)


def _check(filters: Filters, x: Spec, out: Spec | None) -> Spec:
    batch, _ = check_rows(x, "batch")
    filters.check_filters(batch)
    return Spec.result(x.shape, DType.float32, out)


def _plan(
    filters: Filters, chunked: ChunkedRows, out: Spec, output: Input, device: Device
) -> Iterator[Launch]:
    cuts = Spec((chunked.results, CUT_WORDS), DType.float32)
    yield chunked.summarize()
    params = dict(summaries=chunked.summaries, filters=filters.row_filters(), cuts=cuts)
    yield CUT.plan(RowJob(chunked, params), device)
    params = dict(distributions=chunked.distributions, cuts=cuts, out=out)
    yield chunked.spread("sampling/write_filtered.cu", params, WRITES_PROBS=output is Input.probs)


def _cut_by_one_block(job: RowJob, device: Device) -> Launch:
    return job.rows.per_row("sampling/find_cut.cu", job.params)


def _softmax_by_chunks(job: RowJob, device: Device) -> Iterator[Launch]:
    filters = _no_filters(job.rows.distributions["temperature"])
    return _plan(filters, job.rows, job.params["out"], Input.probs, device)


def _no_filters(temperature: Any) -> Filters:
    return Filters(temperature, top_k=0, top_p=1, min_p=0, joint=False)


CUT = Ranking(
    "cut of the filters",
    cut.IMPLEMENTATION,
    Implementation("a block for each row", _cut_by_one_block),
)
SOFTMAX = Ranking(
    "softmax", cluster_softmax.IMPLEMENTATION, Implementation("three kernels", _softmax_by_chunks)
)
