"""Drawing tokens from logits or probabilities.

One kernel reads the rows once, across all SMs, and leaves the largest value and the mass of each
chunk. A second, with a block per row, works from those and reads only the chunks that matter.
"""

import enum
import math
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.runtime import FLOATS, INDICES, Array, Device, DType, Kernel, Launch, Op, Spec

MAX_VOCABULARY = 2**21  # a row's chunk summaries must fit in shared memory


def sample(
    x: Array,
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
) -> Array:
    """Draw one token from each row, after temperature, top-k, top-p and min-p in that order.

    The seed, offset, temperature and filters are each a number, a 0-d array or an array with one
    value per result (int32 or int64; float32). In arrays, a temperature below 0 counts as 0, and
    a filter past its range as the nearest end of it.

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
        top_k: Keep the tokens that fewer than `top_k` are more likely than. 0 keeps all.
        top_p: Keep the most likely tokens, up to the one with which they reach this probability.
        min_p: Keep the tokens that are at least `min_p` times as likely as the most likely.
        joint: Measure `top_p` on the whole distribution, not on what `top_k` left.
        rows: `[results]`, the row of `x` to draw each result from; by default one from each.
            A negative entry gives -1.
        out: Where to write the result.

    Returns:
        `[results]` token ids, int32.

    Example:
        >>> logits = xp.asarray([[0.0, 9.0, 1.0], [5.0, 0.0, 4.0]], "float32")
        >>> rk.sample(logits, seed=7, offset=0, top_k=2, top_p=0.5)
        array([1, 0], dtype=int32)
    """
    return Sample.call(x, seed, offset, input, temperature, top_k, top_p, min_p, joint, rows, out)


class Input(enum.Enum):
    logits = "logits"
    probs = "probs"


class Sample(Op):
    x: Spec
    seed: Spec | int
    offset: Spec | int
    input: Input
    temperature: Spec | float
    top_k: Spec | int
    top_p: Spec | float
    min_p: Spec | float
    joint: bool
    rows: Spec | None
    out: Spec | None

    def check(self) -> Spec:
        results, vocabulary = self.x.require(FLOATS, ("batch", "vocabulary")).shape
        if not 0 < vocabulary <= MAX_VOCABULARY:
            raise ValueError(f"x has rows of {vocabulary} tokens; expected 1 to {MAX_VOCABULARY}")
        if self.rows is not None:
            (results,) = self.rows.require(INDICES, ("results",)).shape
        _check_option("seed", self.seed, results, INDICES, -(2**63), 2**64 - 1)
        _check_option("offset", self.offset, results, INDICES, -(2**63), 2**64 - 1)
        _check_option("temperature", self.temperature, results, DType.float32, 0, math.inf)
        _check_option("top_k", self.top_k, results, INDICES, 0, 2**63 - 1)
        _check_option("top_p", self.top_p, results, DType.float32, 0, 1)
        _check_option("min_p", self.min_p, results, DType.float32, 0, 1)
        return Spec.result((results,), DType.int32, self.out)

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int | None]]:
        if self.rows is not None:
            yield self.rows, None, self.x.shape[0] - 1

    def plan(self, tokens: Spec, device: Device) -> Iterator[Launch]:
        chunked = ChunkedRows(self.x, self.input, self.temperature, self.rows)
        yield chunked.summarize()
        yield chunked.block_per_row(
            "sampling/sample.cu",
            tokens=tokens.view((tokens.size, 1), (tokens.strides[0], 1)),
            seeds=_seeds(self.seed, self.offset),
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            joint=self.joint,
        )


def _check_option(
    name: str, value: Spec | float, results: int, dtypes: Any, least: float, greatest: float
) -> None:
    """A number within its range, or an array with one value for all results or one for each."""
    if isinstance(value, Spec):
        value.require(dtypes, (results,) if value.ndim else ())
    elif not least <= value <= greatest:
        raise ValueError(f"{name} is {value}; expected {least} to {greatest}")


def _seeds(seed: Spec | int, offset: Spec | int) -> dict[str, object]:
    """The `Seeds` of common/random.cuh."""

    def signed(value: Spec | int) -> Spec | int:
        return value if isinstance(value, Spec) or value < 2**63 else value - 2**64

    is_per_row = isinstance(seed, Spec) and seed.ndim == 1
    return dict(seed=signed(seed), offset=signed(offset), is_per_row=is_per_row)


CHUNK = 256
SUMMARY_THREADS = 128
SUMMARY_WARP_BYTES = 2048
MAX_ROW_THREADS = 512


class ChunkedRows:
    """Plans the kernels that work from chunk summaries.

    Their tiles depend on the vocabulary alone, and so does the order of every sum.
    """

    def __init__(self, x: Spec, input: Input, temperature: Spec | float, rows: Spec | None) -> None:
        batch, vocabulary = x.shape
        self._results = batch if rows is None else rows.size
        self._chunks = ceil_div(vocabulary, CHUNK)
        self._warp_chunks = SUMMARY_WARP_BYTES // (CHUNK * x.dtype.itemsize)
        self._constants: dict[str, Any] = dict(
            T=x.dtype, INPUT=input, VECTOR=vector_size(vocabulary, x), CHUNK=CHUNK
        )
        self._params = dict(
            distributions=dict(
                x=x, rows=rows, temperature=temperature, num_rows=batch, vocabulary=vocabulary
            ),
            summaries=Spec((self._results, self._chunks, 2), DType.float32),
        )

    def summarize(self) -> Launch:
        kernel = Kernel(
            "sampling/summarize_chunks.cu",
            THREADS=SUMMARY_THREADS,
            WARP_CHUNKS=self._warp_chunks,
            **self._constants,
        )
        row_blocks = ceil_div(self._chunks, SUMMARY_THREADS // WARP_SIZE * self._warp_chunks)
        return Launch(kernel, grid=self._results * row_blocks, params=self._params)

    def block_per_row(self, file: str, **params: object) -> Launch:
        """A kernel that is built on sampling/candidates.cuh."""
        threads = min(max(next_power_of_2(4 * self._chunks), WARP_SIZE), MAX_ROW_THREADS)
        thread_chunks = ceil_div(self._chunks, threads)
        kernel = Kernel(file, THREADS=threads, THREAD_CHUNKS=thread_chunks, **self._constants)
        return Launch(kernel, grid=self._results, params={**self._params, **params})
