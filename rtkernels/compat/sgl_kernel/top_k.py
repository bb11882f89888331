"""The largest values along an axis."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import counting
from rtkernels.compat._top_k import after_offsets, best_in_windows, through_table


def fast_topk(values: Tensor, topk: int, dim: int) -> tuple[Tensor, Tensor]:
    """`rk.top_k` along any axis: `values` and int64 `indices`, as `torch.topk` gives them."""
    x = values.movedim(dim, -1).contiguous()
    largest, columns = rk.top_k(x.view(x.shape[:-1].numel(), x.shape[-1]), topk)
    results = [y.view(*x.shape[:-1], topk).movedim(-1, dim) for y in (largest, columns.long())]
    return torch.return_types.topk(results)


def fast_topk_v2(
    score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    """The places of the best of `lengths` scores from `row_starts` on, and then -1."""
    return best_in_windows(score, lengths, topk, row_starts)


def fast_topk_transform_ragged_fused(
    score: Tensor,
    lengths: Tensor,
    topk_indices_offset: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """Those places, each after its row's offset."""
    return after_offsets(best_in_windows(score, lengths, topk, row_starts), topk_indices_offset)


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """The slots of those places. `cu_seqlens_q` says which rows are whose."""
    requests = torch.bucketize(counting(score.shape[0], score.device), cu_seqlens_q[1:], right=True)
    places = best_in_windows(score, lengths, topk, row_starts)
    return through_table(places, page_table_size_1, requests)
