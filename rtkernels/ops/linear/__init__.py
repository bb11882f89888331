"""Matrix products (GEMM), and their weights."""

from rtkernels.ops.linear import code_mma, occupancy, operands, portable, portable_choice, sm90
from rtkernels.ops.linear.api import Linear, batched_linear, check_product, linear
from rtkernels.ops.linear.checkpoints import import_weight
from rtkernels.ops.linear.groups import Groups, groups_params, tile_list_params
from rtkernels.ops.linear.indexing import gather_rows, scatter_rows
from rtkernels.ops.linear.prepare import prepare_weight
from rtkernels.ops.linear.problem import Config, Operand, Problem
from rtkernels.ops.linear.sm90 import gemv

__all__ = [
    "Config",
    "Groups",
    "Linear",
    "Operand",
    "Problem",
    "batched_linear",
    "check_product",
    "code_mma",
    "gather_rows",
    "gemv",
    "groups_params",
    "import_weight",
    "linear",
    "occupancy",
    "operands",
    "portable",
    "portable_choice",
    "prepare_weight",
    "scatter_rows",
    "sm90",
    "tile_list_params",
]
