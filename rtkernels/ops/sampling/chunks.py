"""Rows of a vocabulary, cut into chunks.

One kernel reads the rows once, across all SMs, and leaves the largest value and the mass of each
chunk. Others, with a block per row, work from those and read only the chunks that matter.
"""

import enum
from typing import Any, NamedTuple

from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.runtime import FLOATS, DType, Kernel, Launch, Spec

MAX_VOCABULARY = 2**21  # a row's chunk summaries must fit in shared memory
CHUNK = 256
SPREAD_THREADS = 128
SPREAD_WARP_BYTES = 2048
MAX_ROW_THREADS = 512


class Input(enum.Enum):
    logits = "logits"
    probs = "probs"


def check_rows(x: Spec, *leading: int | str) -> tuple[int, ...]:
    """The shape of an array of logits or probabilities that has these leading axes."""
    vocabulary = x.require(FLOATS, (*leading, "vocabulary")).shape[-1]
    if not 0 < vocabulary <= MAX_VOCABULARY:
        raise ValueError(
            f"{x.name} has rows of {vocabulary} tokens; expected 1 to {MAX_VOCABULARY}"
        )
    return x.shape


class Chunking:
    """Plans the kernels that include sampling/distribution.cuh.

    Their tiles depend on the vocabulary alone, and so does the order of every sum. `beside` are the
    arrays that they read or write along with `x`.
    """

    def __init__(self, x: Spec, input: Input, results: int, *beside: Spec | None) -> None:
        self.results = results
        self.chunks = ceil_div(x.shape[-1], CHUNK)
        self.chunk_bytes = CHUNK * x.dtype.itemsize
        self.constants: dict[str, Any] = dict(
            T=x.dtype, INPUT=input, VECTOR=vector_size(x.shape[-1], x, *beside), CHUNK=CHUNK
        )

    def spread(self, file: str, params: dict[str, Any], **constants: Any) -> Launch:
        """A kernel that is built on sampling/share.cuh."""
        warp_chunks = SPREAD_WARP_BYTES // self.chunk_bytes
        kernel = Kernel(
            file, THREADS=SPREAD_THREADS, WARP_CHUNKS=warp_chunks, **self.constants, **constants
        )
        row_blocks = ceil_div(self.chunks, SPREAD_THREADS // WARP_SIZE * warp_chunks)
        return Launch(kernel, grid=self.results * row_blocks, params=params)


class ChunkedRows(Chunking):
    """Plans the kernels that work from chunk summaries."""

    def __init__(
        self,
        x: Spec,
        input: Input,
        temperature: Spec | float,
        rows: Spec | None = None,
        out: Spec | None = None,
    ) -> None:
        batch, vocabulary = x.shape
        super().__init__(x, input, batch if rows is None else rows.size, out)
        self.distributions = dict(
            x=x, rows=rows, temperature=temperature, num_rows=batch, vocabulary=vocabulary
        )
        self.summaries = Spec((self.results, self.chunks, 2), DType.float32)

    def summarize(self) -> Launch:
        params = dict(distributions=self.distributions, summaries=self.summaries)
        return self.spread("sampling/summarize_chunks.cu", params)

    def per_row(
        self, file: str, params: dict[str, Any], cluster: int = 1, **constants: Any
    ) -> Launch:
        """A kernel that is built on sampling/candidates.cuh. A block or a cluster takes a row."""
        threads = min(max(next_power_of_2(4 * self.chunks), WARP_SIZE), MAX_ROW_THREADS)
        constants |= dict(THREADS=threads, THREAD_CHUNKS=ceil_div(self.chunks, threads))
        if cluster > 1:
            constants["CLUSTER"] = cluster
        kernel = Kernel(file, **self.constants, **constants)
        return Launch(
            kernel,
            grid=self.results * cluster,
            cluster=cluster,
            params=dict(params, distributions=self.distributions),
        )


class RowJob(NamedTuple):
    """What a kernel is to do with each row: `params` are its own, beside the distributions."""

    rows: ChunkedRows
    params: dict[str, Any]
