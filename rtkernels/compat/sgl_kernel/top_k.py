"""The largest values along an axis."""

import torch
from torch import Tensor

import rtkernels as rk


def fast_topk(values: Tensor, topk: int, dim: int) -> tuple[Tensor, Tensor]:
    """`rk.top_k` along any axis: `values` and int64 `indices`, as `torch.topk` gives them."""
    x = values.movedim(dim, -1).contiguous()
    largest, columns = rk.top_k(x.view(x.shape[:-1].numel(), x.shape[-1]), topk)
    results = [y.view(*x.shape[:-1], topk).movedim(-1, dim) for y in (largest, columns.long())]
    return torch.return_types.topk(results)
