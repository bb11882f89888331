"""Bookkeeping for segments of rows, without a word to the host."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._tensors import constant

TILE_ROWS = 128
WORD_SCALES = 4


def relocated(count: int, starts: Tensor, ends: Tensor, new_starts: Tensor) -> Tensor:
    """Where each of `count` items lands if its segment moves to `new_starts`; -1 if it has none."""
    items = torch.arange(count, dtype=starts.dtype, device=starts.device)
    segments = torch.searchsorted(starts[1:].contiguous(), items, right=True)
    places = items + (new_starts - starts)[segments]
    return places.masked_fill_((items < starts[0]) | (items >= ends[segments]), -1)


def scale_words(rows: Tensor, row_words: int) -> Tensor:
    """Where the scales of these rows lie among tiles of 128 x 4, in words. Negative stays so."""
    firsts = rows // TILE_ROWS * (row_words * TILE_ROWS) + rows % 32 * 4 + rows % TILE_ROWS // 32
    return (firsts[:, None] + TILE_ROWS * torch.arange(row_words, device=rows.device)).flatten()


def expert_product(x: Any, weights: Any, starts: Tensor, counts: Tensor, out: Tensor) -> Tensor:
    """`rk.grouped_linear` for experts whose rows may have gaps between them, which are skipped."""
    offsets = torch.stack([starts, starts + counts], 1).flatten()
    matrices = tuple(-1 if group % 2 else group // 2 for group in range(len(offsets) - 1))
    indices = constant(matrices, offsets.dtype, offsets.device)
    return rk.grouped_linear(x, weights, offsets, weight_indices=indices, out=out)


def write_problem_sizes(sizes: Tensor, *columns: Tensor | int) -> None:
    for column, size in zip(sizes.unbind(1), columns, strict=True):
        column[:] = size
