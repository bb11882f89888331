"""Which arrays Hopper's TMA can move, as a `TensorMap`."""

import math

from rtkernels.ops.common.tiling import VECTOR_BYTES
from rtkernels.runtime import Spec

MAX_STRIDE_BYTES = 2**40


def has_whole_vectors(array: Spec) -> bool:
    """Whether every row starts and ends on a multiple of 16 bytes."""
    return math.gcd(array.row_alignment, array.shape[-1] * array.dtype.itemsize) == VECTOR_BYTES


def has_map(array: Spec) -> bool:
    """TMA knows no empty, reversed or broadcast axes."""
    strides = (stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1)
    limit = MAX_STRIDE_BYTES // array.dtype.itemsize
    is_plain = array.size > 0 and all(0 < stride < limit for stride in strides)
    return is_plain and has_whole_vectors(array)
