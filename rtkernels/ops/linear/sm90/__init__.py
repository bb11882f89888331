"""The persistent GEMM for Hopper: wgmma, TMA and warp specialization."""

from rtkernels.ops.linear.sm90 import w4a8
from rtkernels.ops.linear.sm90.choice import (
    IMPLEMENTATION,
    configs,
    first_release_configs,
    has_few_4_bit_rows,
    refusal,
)
from rtkernels.ops.linear.sm90.core import Tiles
from rtkernels.ops.linear.sm90.methods import has_nibbles

__all__ = [
    "IMPLEMENTATION",
    "Tiles",
    "configs",
    "first_release_configs",
    "has_few_4_bit_rows",
    "has_nibbles",
    "refusal",
    "w4a8",
]
