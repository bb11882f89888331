"""Packing masks into bits."""

import enum
from collections.abc import Iterator
from typing import Any, overload

from rtkernels.ops.common.rows import row_grid
from rtkernels.ops.common.tiling import ceil_div, vector_size
from rtkernels.runtime import INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange, offsets_range

PACK_THREADS = 256


# fmt: off
@overload
def pack_bits(x: A, *, indptr: None = None, bit_order: str = ..., out: Array = None) -> A: ...
@overload
def pack_bits(x: A, *, indptr: A, bit_order: str = ..., out: Array = None) -> tuple[A, A]: ...
# fmt: on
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


class BitOrder(enum.Enum):
    little = "little"
    big = "big"


class PackBits(Op):
    x: Spec
    indptr: Spec | None
    bit_order: BitOrder
    out: Spec | None

    _makes_constants = True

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

    def index_ranges(self) -> list[IndexRange]:
        return offsets_range(self.indptr, self.x.size)

    def plan(self, results: Spec | tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        packed, byte_starts = results if isinstance(results, tuple) else (results, None)
        width = self.x.shape[-1]
        segments = dict(
            width=width,
            starts=self.indptr,
            byte_starts=byte_starts,
            num_segments=byte_starts.size - 1 if byte_starts else 0,
        )
        if byte_starts is not None:
            file, index = "attention/count_packed_bytes.cu", byte_starts.dtype
            yield Launch(Kernel(file, THREADS=PACK_THREADS, Index=index), grid=1, params=segments)
        kernel = Kernel(
            "attention/pack_bits.cu",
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
            row_bytes=packed.shape[-1],
        )
        yield Launch(kernel, grid=ceil_div(packed.size, PACK_THREADS), params=params)
