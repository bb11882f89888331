"""Matrix products."""

from rtkernels.ops.linear.api import linear

__all__ = ["linear"]
