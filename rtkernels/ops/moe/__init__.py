"""Mixtures of experts, and grouped products."""

from rtkernels.ops.moe.choices import MAX_ROWS, check_choices
from rtkernels.ops.moe.combine import moe_combine
from rtkernels.ops.moe.fused import fused_moe
from rtkernels.ops.moe.grouped import grouped_linear
from rtkernels.ops.moe.logits import router_logits
from rtkernels.ops.moe.route import moe_route
from rtkernels.ops.moe.sort import moe_sort

__all__ = [
    "MAX_ROWS",
    "check_choices",
    "fused_moe",
    "grouped_linear",
    "moe_combine",
    "moe_route",
    "moe_sort",
    "router_logits",
]
