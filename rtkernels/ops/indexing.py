"""Gathering and scattering rows, and packing masks."""

import enum
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.row_tiles import TileKernel, check_width, spread_tiles
from rtkernels.ops.rows import ByRow, row_grid
from rtkernels.ops.tiling import ceil_div, vector_size
from rtkernels.runtime import INDICES, Array, Device, DType, Kernel, Launch, Op, Spec

COPY_THREAD_VECTORS = 2
PACK_THREADS = 256


def gather_rows(x: Array, rows: Array, *, out: Array | None = None) -> Array:
    """`x[rows]`: the embeddings of tokens, or the rows of a batch that need logits.

    Args:
        x: `[sources, width]`, in any dtype.
        rows: `[tokens]`, int32 or int64. An entry that is negative, or past the end, gives zeros.
        out: Where to write the result.

    Returns:
        `[tokens, width]`.

    Example:
        >>> rk.gather_rows(xp.asarray([[1, 2], [3, 4]]), xp.asarray([1, -1, 1])).tolist()
        [[3, 4], [0, 0], [3, 4]]
    """
    return GatherRows.call(x, rows, out)


def scatter_rows(x: Array, rows: Array, destination: Array) -> Array:
    """`destination[rows] = x`, in place: an image's embeddings among those of the text.

    Args:
        x: `[tokens, width]`, in any dtype.
        rows: `[tokens]`, int32 or int64. An entry that is negative, or past the end, is skipped.
            A row that is named twice gets any mix of the two.
        destination: `[targets, width]`, in the dtype of `x`.

    Returns:
        `destination`.

    Example:
        >>> x = xp.asarray([[1, 2], [3, 4]])
        >>> rk.scatter_rows(x, xp.asarray([2, -1]), xp.zeros((3, 2), x.dtype)).tolist()
        [[0, 0], [0, 0], [1, 2]]
    """
    return ScatterRows.call(x, rows, destination)


def pack_bits(
    x: Array, *, indptr: Array | None = None, bit_order: str = "little", out: Array | None = None
) -> Any:
    """Pack booleans eight to a byte along the last axis, as attention's `mask` takes them.

    Args:
        x: `[..., width]`; bool, or uint8 where all but 0 is true.
        indptr: `[segments + 1]`, where each segment of a 1-D `x` starts. Each gets a fresh byte.
        bit_order: "little" puts the first of eight in the lowest bit, "big" in the highest.
        out: Where to write the bytes.

    Returns:
        `[..., ceil(width / 8)]`, uint8; unused bits are zero. With `indptr`, the bytes and where
        each segment's start. There are then `width // 8 + segments`, enough for any lengths.

    Example:
        >>> x = xp.asarray([True, False, True])
        >>> rk.pack_bits(x).tolist()
        [5]
        >>> [array.tolist() for array in rk.pack_bits(x, indptr=xp.asarray([0, 1, 3]))]
        [[1, 2], [0, 1, 2]]
    """
    return PackBits.call(x, indptr, bit_order, out)


class GatherRows(Op):
    x: Spec
    rows: Spec
    out: Spec | None

    def check(self) -> Spec:
        _, width = self.x.require(shape=("sources", "width")).shape
        check_width("x", width)
        (tokens,) = self.rows.require(INDICES, ("tokens",)).shape
        return Spec.result((tokens, width), self.x.dtype, self.out)

    def index_ranges(self) -> Iterator[tuple[Spec, None, int]]:
        yield self.rows, None, self.x.shape[0] - 1

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        sources, width = self.x.shape
        tiles = spread_tiles(width, vector_size(width, self.x, y), COPY_THREAD_VECTORS)
        params = dict(x=self.x, rows=self.rows, y=ByRow(y), num_sources=sources)
        yield TileKernel("indexing/gather_rows.cu", tiles, dict(T=y.dtype), params).launch(y.shape)


class ScatterRows(Op):
    x: Spec
    rows: Spec
    destination: Spec

    def check(self) -> Spec:
        tokens, width = self.x.require(shape=("tokens", "width")).shape
        check_width("x", width)
        self.rows.require(INDICES, (tokens,))
        return self.destination.require(self.x.dtype, ("targets", width))

    def index_ranges(self) -> Iterator[tuple[Spec, None, int]]:
        yield self.rows, None, self.destination.shape[0] - 1

    def plan(self, destination: Spec, device: Device) -> Iterator[Launch]:
        x, (targets, width) = self.x, destination.shape
        tiles = spread_tiles(width, vector_size(width, x, destination), COPY_THREAD_VECTORS)
        params = dict(x=ByRow(x), rows=self.rows, destination=destination, num_targets=targets)
        yield TileKernel("indexing/scatter_rows.cu", tiles, dict(T=x.dtype), params).launch(x.shape)


class BitOrder(enum.Enum):
    little = "little"
    big = "big"


class PackBits(Op):
    x: Spec
    indptr: Spec | None
    bit_order: BitOrder
    out: Spec | None

    def check(self) -> Spec | tuple[Spec, Spec]:
        *leading, width = self.x.require((DType.bool, DType.uint8), (..., "width")).shape
        if self.indptr is None:
            return Spec.result((*leading, ceil_div(width, 8)), DType.uint8, self.out)
        self.x.require(shape=("width",))
        (entries,) = self.indptr.require(INDICES, ("segments + 1",)).shape
        if entries == 0:
            raise ValueError("indptr is empty; expected [segments + 1]")
        packed = Spec.result((width // 8 + entries - 1,), DType.uint8, self.out)
        return packed, Spec((entries,), self.indptr.dtype)

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        if self.indptr is not None:
            yield self.indptr, 0, self.x.size

    def plan(self, results: Spec | tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        packed, byte_starts = results if isinstance(results, tuple) else (results, None)
        segments = dict(
            starts=self.indptr,
            byte_starts=byte_starts,
            num_segments=byte_starts.size - 1 if byte_starts else 0,
        )
        width = self.x.shape[-1]
        if byte_starts is not None:
            file, index = "indexing/count_packed_bytes.cu", byte_starts.dtype
            yield Launch(Kernel(file, THREADS=PACK_THREADS, Index=index), grid=1, params=segments)
        kernel = Kernel(
            "indexing/pack_bits.cu",
            THREADS=PACK_THREADS,
            BIT_ORDER=self.bit_order,
            HAS_SEGMENTS=byte_starts is not None,
            VECTOR=1 if byte_starts else min(vector_size(width, self.x), 8),
        )
        rows, (x_rows, packed_rows) = row_grid(self.x, packed)
        params = dict(
            segments,
            x=x_rows,
            packed=packed_rows,
            rows=rows,
            width=width,
            row_bytes=packed.shape[-1],
        )
        yield Launch(kernel, grid=ceil_div(packed.size, PACK_THREADS), params=params)
