"""Constrained decoding."""

import torch
from torch import Tensor

import rtkernels as rk


def apply_token_bitmask_inplace_cuda(
    logits: Tensor, bitmask: Tensor, indices: list[int] | Tensor | None = None
) -> None:
    """`rk.apply_token_bitmask`. A single row may come without its batch axis."""
    if indices is not None:
        indices = torch.as_tensor(indices, dtype=torch.int32, device=logits.device)
    rk.apply_token_bitmask(torch.atleast_2d(logits), torch.atleast_2d(bitmask), rows=indices)
