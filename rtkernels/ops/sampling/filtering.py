"""Whole rows after temperature and filters: the distributions that `sample` draws from."""

from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2
from rtkernels.ops.sampling.chunks import ChunkedRows, Input, check_rows
from rtkernels.ops.sampling.options import Filters
from rtkernels.runtime import Array, Device, DType, Kernel, Launch, Op, Spec

CUT_WORDS = 4  # as in sampling/row_cut.cuh


def softmax(logits: Array, *, temperature: float | Array = 1.0, out: Array | None = None) -> Array:
    """The probabilities of each row's tokens.

    NaN counts as impossible, and a row with no possible token gives zeros.

    Args:
        logits: `[batch, vocabulary]`; float16, bfloat16 or float32. Up to 2,097,152 tokens.
        temperature: Divides the logits: a number, or float32 `[]` or `[batch]`. 0 gives all the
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
    logits: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    out: Array | None = None,
) -> Array:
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
    probs: Array,
    *,
    input: str = "probs",
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    out: Array | None = None,
) -> Array:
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

    def _unfiltered(self) -> "FilterProbs":
        return FilterProbs(self.temperature, 0, 1, 0, False, self.logits, Input.logits, self.out)

    def check(self) -> Spec:
        return self._unfiltered().check()

    def plan(self, probs: Spec, device: Device) -> Iterator[Launch]:
        chunked = ChunkedRows(self.logits, Input.logits, self.temperature, out=probs)
        tiles = choose_softmax_cluster(chunked.chunks) if device.hopper else None
        if tiles is None:
            yield from self._unfiltered().plan(probs, device)
            return
        yield Launch(
            Kernel("sampling/sm90/softmax_sm90.cu", **tiles, **chunked.constants),
            grid=chunked.results * tiles["CLUSTER"],
            cluster=tiles["CLUSTER"],
            params=dict(distributions=chunked.distributions, out=probs),
        )


class FilterLogits(Op, Filters):
    logits: Spec
    out: Spec | None

    in_place = {"out": "logits"}

    def check(self) -> Spec:
        return _check(self, self.logits)

    def plan(self, logits: Spec, device: Device) -> Iterator[Launch]:
        return _plan(self, self.logits, Input.logits, logits, Input.logits, device)


class FilterProbs(Op, Filters):
    probs: Spec
    input: Input
    out: Spec | None

    in_place = {"out": "probs"}

    def check(self) -> Spec:
        return _check(self, self.probs)

    def plan(self, probs: Spec, device: Device) -> Iterator[Launch]:
        return _plan(self, self.probs, self.input, probs, Input.probs, device)


def _check(op: FilterLogits | FilterProbs, x: Spec) -> Spec:
    batch, _ = check_rows(x, "batch")
    op.check_filters(batch)
    return Spec.result(x.shape, DType.float32, op.out)


def _plan(
    op: Filters, x: Spec, input: Input, out: Spec, output: Input, device: Device
) -> Iterator[Launch]:
    chunked = ChunkedRows(x, input, op.temperature, out=out)
    cuts = Spec((chunked.results, CUT_WORDS), DType.float32)
    yield chunked.summarize()
    cluster = choose_cut_cluster(chunked, device)
    file = "sampling/sm90/find_cut_sm90.cu" if cluster > 1 else "sampling/find_cut.cu"
    yield chunked.per_row(
        file, dict(summaries=chunked.summaries, filters=op.row_filters(), cuts=cuts), cluster
    )
    params = dict(distributions=chunked.distributions, cuts=cuts, out=out)
    yield chunked.spread("sampling/write_filtered.cu", params, WRITES_PROBS=output is Input.probs)


MAX_CLUSTER = 8
MIN_WARP_CHUNKS, MAX_WARP_CHUNKS = 4, 20
MIN_CUT_CLUSTER_CHUNKS = 128


def choose_softmax_cluster(chunks: int) -> dict[str, Any] | None:
    """The tiles with which a cluster holds a row in its registers, if one can.

    Small blocks leave the most registers to the rows: for 64 rows of 128,256 on an H200, 128
    threads took 20.6 µs, 256 took 22.1 and 1024 took 31.8.
    """
    for threads in (128, 256):
        warps = threads // WARP_SIZE
        cluster = min(next_power_of_2(ceil_div(chunks, MIN_WARP_CHUNKS * warps)), MAX_CLUSTER)
        if (warp_chunks := ceil_div(chunks, cluster * warps)) <= MAX_WARP_CHUNKS:
            return dict(THREADS=threads, CLUSTER=cluster, WARP_CHUNKS=warp_chunks)
    return None


def choose_cut_cluster(chunked: ChunkedRows, device: Device) -> int:
    """How many blocks find a row's cut together.

    For top-p on rows of 128,256 on an H100, 1, 2 and 8 blocks took 62, 41 and 24 µs with one row,
    70, 48 and 38 with 16, 76, 55 and 60 with 32, and 177, 159 and 190 with 128.
    """
    if not device.hopper or chunked.chunks < MIN_CUT_CLUSTER_CHUNKS:
        return 1
    if chunked.results * MAX_CLUSTER <= device.multiprocessors:
        return MAX_CLUSTER
    return 2 if chunked.results <= device.multiprocessors else 1
