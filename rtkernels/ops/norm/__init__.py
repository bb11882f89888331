"""Norms along the last axis."""

from rtkernels.ops.norm.declaration import check_factors
from rtkernels.ops.norm.functions import (
    AddRmsnorm,
    Rmsnorm,
    add_layernorm,
    add_rmsnorm,
    gated_norm,
    l2_normalize,
    layernorm,
    rmsnorm,
    rmsnorm_kernel,
)

__all__ = [
    "AddRmsnorm",
    "Rmsnorm",
    "add_layernorm",
    "add_rmsnorm",
    "check_factors",
    "gated_norm",
    "l2_normalize",
    "layernorm",
    "rmsnorm",
    "rmsnorm_kernel",
]
