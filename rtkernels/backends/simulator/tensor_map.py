"""Tensor maps for the simulated TMA, within the limits of cuTensorMapEncodeTiled."""

import struct
from array import array

from rtkernels.runtime import DType
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.kernel import BoxLayout

MAX_AXES = 5
MAX_BOX_SIZE = 256
CHUNK_BYTES = 16

_FIELDS = struct.Struct(f"<Q{MAX_AXES}q{MAX_AXES}I{MAX_AXES}i2i2?6x")  # TensorLayout in machine.h


def encode(layout: BoxLayout, address: int) -> "array[int]":
    _check(layout, address)
    strides = layout.dtype.itemsize, *layout.stride_bytes
    padding = (0,) * (MAX_AXES - len(layout.shape))
    fields = _FIELDS.pack(
        address,
        *strides + padding,
        *layout.shape + padding,
        *layout.box + padding,
        len(layout.shape),
        layout.swizzle_bytes,
        layout.dtype == DType.float16,
        layout.dtype == DType.bfloat16,
    )
    return array("Q", fields)


def _check(layout: BoxLayout, address: int) -> None:
    row_bytes = layout.box[0] * layout.dtype.itemsize
    rules = {
        "1 to 5 axes, each with a size of box": len(layout.shape) == len(layout.box) <= MAX_AXES,
        "an address that is a multiple of 16": address % CHUNK_BYTES == 0,
        "sizes from 1 to 2^32": all(0 < size < 2**32 for size in layout.shape),
        "strides that are multiples of 16 bytes, below 2^40": all(
            0 <= stride < 2**40 and stride % CHUNK_BYTES == 0 for stride in layout.stride_bytes
        ),
        "a box of 1 to 256 along each axis": all(0 < size <= MAX_BOX_SIZE for size in layout.box),
        "a box whose rows are multiples of 16 bytes": row_bytes % CHUNK_BYTES == 0,
        "a swizzle of 0, 32, 64 or 128 bytes": layout.swizzle_bytes in (0, 32, 64, 128),
        "a box whose rows are as long as its swizzle": layout.swizzle_bytes in (0, row_bytes),
    }
    for rule, holds in rules.items():
        if not holds:
            raise DeviceError(f"a tensor map needs {rule}; got {layout}")
