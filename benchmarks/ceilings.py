"""What this card can do at best, measured in the same run as the rows."""

import dataclasses
import functools

import torch

from benchmarks.timing import Stream, random_bytes, time_us

STREAM_BYTES = 2**30
MATRIX_SIZE = 8192


@dataclasses.dataclass(frozen=True)
class Ceilings:
    read_bytes_per_us: float
    copy_bytes_per_us: float  # read plus written
    flops_per_us: float  # cuBLAS in bfloat16

    def __str__(self) -> str:
        return (
            f"ceilings: read {self.read_bytes_per_us / 1e3:.0f} GB/s,"
            f" copy {self.copy_bytes_per_us / 1e3:.0f} GB/s,"
            f" cuBLAS bfloat16 {self.flops_per_us / 1e6:.0f} TFLOP/s"
        )


@functools.cache
def measured() -> Ceilings:
    buffers = random_bytes(STREAM_BYTES), random_bytes(STREAM_BYTES)
    read_us, copy_us = time_us([lambda source, _: Stream.call(source), Stream.call], [buffers])
    a, b = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device="cuda")
    (product_us,) = time_us([torch.nn.functional.linear], [(a, b)])
    return Ceilings(
        STREAM_BYTES / read_us, 2 * STREAM_BYTES / copy_us, 2 * MATRIX_SIZE**3 / product_us
    )
