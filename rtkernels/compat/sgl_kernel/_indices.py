"""Bookkeeping for segments of rows, without a word to the host."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept


def expert_product(x: Any, weights: Any, starts: Tensor, counts: Tensor, out: Tensor) -> Tensor:
    """`rk.grouped_linear` for experts whose rows may have gaps between them, which are skipped."""
    offsets = torch.stack([starts, starts + counts], 1).flatten()
    indices = _every_other(offsets.shape[0] - 1, offsets.device)
    return rk.grouped_linear(x, weights, offsets, weight_indices=indices, out=out)


@kept
def _every_other(count: int, device: torch.device) -> Tensor:
    groups = torch.arange(count, dtype=torch.int32, device=device)
    return (groups // 2).where(groups % 2 == 0, -1)


def write_problem_sizes(sizes: Tensor, *columns: Tensor | int) -> None:
    for column, size in zip(sizes.unbind(1), columns, strict=True):
        column[:] = size
