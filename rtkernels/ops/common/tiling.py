"""Arithmetic that every op's choice of tiles needs."""

import math

from rtkernels.runtime import Spec

WARP_SIZE = 32
VECTOR_BYTES = 16


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_2(value: int) -> int:
    """The smallest power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def vector_size(
    width: int, first: Spec, *others: Spec | None, max_bytes: int = VECTOR_BYTES
) -> int:
    """The most elements that `load` and `store` can move at once along `width` columns.

    At most `max_bytes` of the first array, and no more than the rows of any array are aligned for.
    """
    size = math.gcd(width, max_bytes // first.dtype.itemsize)
    for array in filter(None, (first, *others)):
        if (alignment := array.row_alignment) < VECTOR_BYTES:
            size = min(size, alignment // array.dtype.itemsize)
    return size


def divisor(value: int) -> dict[str, int]:
    """The fields of an `IndexDivisor` (common/divisor.cuh), exact for dividends below 2**31."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": (2**shift - value) * 2**32 // value + 1, "shift": shift}


def count_clusters(size: int, multiprocessors: int) -> int:
    """How many clusters with a block on each SM run at once.

    A cluster lies within one of eight groups of SMs. Of an H100's 132, clusters of three fill 117,
    of four 120, and of eight at least 112.
    """
    share = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.85}[size]
    return max(int(share * multiprocessors) // size, 1)
