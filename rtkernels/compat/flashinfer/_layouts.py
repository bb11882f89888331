"""The orders in which TensorRT-LLM's kernels want block scales and the rows of weights."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept, kept_if_room

TILED, TILE_ROWS, WORD_SCALES = "swizzled_128x4", 128, 4
LAYOUT_ROWS = {"plain": 1, TILED: TILE_ROWS, "swizzled_8x4": 8}
SHUFFLE_WAYS = {32: 4, 16: 2}  # in a block of so many rows, row r moves to r % ways * 8 + r // ways


def block_format(element: str, size: int, is_e8m0: bool, layout: str = "plain") -> rk.Format:
    return rk.Format(element, (1, size), "e8m0" if is_e8m0 else "e4m3", scale_layout=layout)


def block_scaled(
    codes: Tensor, scales: Tensor, format: rk.Format, global_scale: Tensor | None = None
) -> rk.Quantized:
    """Codes and one-byte scales that come in any dtype, and the scales in any shape."""
    codes = codes.view(torch.uint8)
    *stack, rows, width = codes.shape
    assert isinstance(format.block, tuple)
    columns = -(-width * (2 if format.element == "e2m1" else 1) // format.block[-1])
    if format.scale_layout != "plain":
        rows += -rows % LAYOUT_ROWS[format.scale_layout]
        columns += -columns % 4
    scales = scales.view(torch.uint8).reshape(*stack, rows, columns)
    return rk.Quantized(codes, scales, format, global_scale=global_scale)


def with_plain_scales(
    codes: Tensor, scales: Tensor, format: rk.Format, global_scale: Tensor | None = None
) -> rk.Quantized:
    """`block_scaled` as the products take it, which costs a copy of swizzled scales."""
    q = block_scaled(codes, scales, format, global_scale)
    return q if format.scale_layout == "plain" else rk.swizzle_scales(q, "plain")


def block_scaled_weight(
    codes: Tensor, scales: Tensor, format: rk.Format, global_scale: Tensor | None = None
) -> rk.Quantized:
    """`with_plain_scales`, which copies a weight's scales only once."""
    q = block_scaled(codes, scales, format, global_scale)
    if format.scale_layout == "plain":
        return q
    plain = dataclasses.replace(format, scale_layout="plain")
    scales = _plain_scales(q.scales, tuple(q.values.shape), format)
    return rk.Quantized(q.values, scales, plain, global_scale=global_scale)


@kept
def _plain_scales(scales: Tensor, shape: tuple[int, ...], format: rk.Format) -> Tensor:
    unread_codes = scales.new_empty(shape[-1]).expand(shape)
    return rk.swizzle_scales(rk.Quantized(unread_codes, scales, format), "plain").scales


def fastest(weight: Any) -> Any:
    """A weight of four bits as `rk.prepare_weight` gives it, if there is room for the copy."""
    is_packed = isinstance(weight, rk.Quantized) and weight.format.element in ("int4", "e2m1")
    return (in_order(weight) if is_packed else None) or weight


def in_order(weight: rk.Quantized, block: int = 0, is_interleaved: bool = False) -> Any:
    """`fastest`, with `rows_in_order`; or None if there is no room."""
    copy = _in_order(dataclasses.replace(weight, global_scale=None), block, is_interleaved)
    return copy and dataclasses.replace(copy, global_scale=weight.global_scale)


@kept_if_room
def _in_order(weight: rk.Quantized, block: int, is_interleaved: bool) -> rk.Quantized:
    values, scales = rows_in_order(weight.values, block, is_interleaved), weight.scales
    if scales.shape[:-1] == values.shape[:-1]:
        scales = rows_in_order(scales, block, is_interleaved)
    return rk.prepare_weight(rk.Quantized(values, scales, weight.format))


def rows_in_order(x: Tensor, block: int, is_interleaved: bool) -> Tensor:
    """`[experts, rows, ...]` before it was interleaved, and then shuffled in blocks of so many."""
    if block:
        x = x.unflatten(1, (-1, SHUFFLE_WAYS[block], 8)).transpose(2, 3).flatten(1, 3)
    return x.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if is_interleaved else x


def scale_words(rows: Tensor, row_words: int) -> Tensor:
    """Where the scales of these rows lie among tiles of 128 x 4, in words. Negative stays so."""
    firsts = rows // TILE_ROWS * (row_words * TILE_ROWS) + rows % 32 * 4 + rows % TILE_ROWS // 32
    return (firsts[:, None] + TILE_ROWS * torch.arange(row_words, device=rows.device)).flatten()


def relocated(count: int, starts: Tensor, ends: Tensor, new_starts: Tensor) -> Tensor:
    """Where each of `count` items lands if its segment moves to `new_starts`; -1 if it has none."""
    items = torch.arange(count, dtype=starts.dtype, device=starts.device)
    segments = torch.searchsorted(starts[1:].contiguous(), items, right=True)
    places = items + (new_starts - starts)[segments]
    return places.masked_fill_((items < starts[0]) | (items >= ends[segments]), -1)


def gathered_scales(tiles: Tensor, rows: Tensor, groups: int) -> Tensor:
    """`[rows, groups]`, from tiles of 128 x 4."""
    row_words = -(-groups // WORD_SCALES)
    words = rk.gather_rows(tiles.view(-1).view(torch.int32)[:, None], scale_words(rows, row_words))
    return words.view(rows.shape[0], row_words).view(torch.uint8)[:, :groups]


def shuffle_block(epilogue_tile_m: int) -> int:
    return 32 if epilogue_tile_m % 128 == 0 else 16


def unshuffled(y: Tensor, block: int) -> Tensor:
    """The columns of a product with shuffled weights, in order. It is cheaper than their rows."""
    return rows_in_order(y, block, False)


def reordered_rows(x: Tensor, order: Tensor) -> Tensor:
    """`x[order]` for a matrix, which may be on the host while a checkpoint loads."""
    rows = rk.gather_rows(on_device(x).contiguous().view(torch.uint8), on_device(order.flatten()))
    return rows.view(x.dtype).to(x.device)


def on_device(x: Tensor) -> Tensor:
    return x if x.is_cuda or _is_simulated() else x.cuda()


@torch.compiler.assume_constant_result
def _is_simulated() -> bool:
    return rk.device_info().name == "simulator"


@kept
def deinterleaved_scales(scales: Tensor, features: int) -> Tensor:
    """W4A8's `[experts, groups / run, features * run]` as `[experts, features, groups]`."""
    return scales.unflatten(2, (features, -1)).transpose(1, 2).flatten(2)
