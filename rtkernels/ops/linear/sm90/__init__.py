"""The persistent GEMM for Hopper: wgmma, TMA and warp specialization."""

from rtkernels.ops.linear.sm90 import w4a8
from rtkernels.ops.linear.sm90.choice import IMPLEMENTATION, configs, refusal
from rtkernels.ops.linear.sm90.core import Tiles
from rtkernels.ops.linear.sm90.methods import has_nibbles

__all__ = ["IMPLEMENTATION", "Tiles", "configs", "has_nibbles", "refusal", "w4a8"]
