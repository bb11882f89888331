"""The largest values of each row."""

import enum

from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import counting
from rtkernels.compat._top_k import after_offsets, best_in_windows, through_table

TopKTieBreak = enum.IntEnum("TopKTieBreak", "NONE SMALL LARGE", start=0)


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rk.top_k`, with int64 columns. Of ties the earlier are kept, or for `LARGE` the later."""
    keeps_later = tie_break == TopKTieBreak.LARGE
    values, columns = rk.top_k(input.flip(-1) if keeps_later else input, k, sorted=sorted)
    return values, (input.shape[-1] - 1 - columns if keeps_later else columns).long()


def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:
    """`offsets` plus the places of the best of `lengths` scores from `row_starts` on, then -1."""
    places = best_in_windows(input, lengths, k, row_starts, tie_break == TopKTieBreak.LARGE)
    return after_offsets(places, offsets)


def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """The slots of those places, in a table that by default starts where the scores do."""
    if page_size > 1 and row_starts is not None and page_table_row_starts is None:
        raise ValueError("row_starts is given for pages of several; expected page_table_row_starts")
    places = best_in_windows(input, lengths, k, row_starts, tie_break == TopKTieBreak.LARGE)
    requests = counting(input.shape[0], input.device) if row_to_batch is None else row_to_batch
    starts = row_starts if page_table_row_starts is None else page_table_row_starts
    first_pages = 0 if starts is None else starts[:, None]
    slots = through_table(places, src_page_table, requests, first_pages, page_size)
    if out_raw_indices is not None:
        out_raw_indices.copy_(places)
    return slots if out is None else out.copy_(slots)
