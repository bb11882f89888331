"""The GEMM core for Hopper: wgmma, TMA and warp specialization."""

from rtkernels.ops.linear.sm90.choice import configs
from rtkernels.ops.linear.sm90.core import Tiles

__all__ = ["Tiles", "configs"]
