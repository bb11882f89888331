"""Matrix products."""

from rtkernels.ops.linear.api import batched_linear, linear
from rtkernels.ops.linear.prepare import prepare_weight

__all__ = ["batched_linear", "linear", "prepare_weight"]
