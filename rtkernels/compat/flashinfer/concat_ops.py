"""Joining the parts of MLA's keys."""

from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import copyable


def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor) -> None:
    """`rk.concat_heads` into `k`."""
    rk.concat_heads(copyable(k_nope), copyable(k_rope), out=copyable(k))
