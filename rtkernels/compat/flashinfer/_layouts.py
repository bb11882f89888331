"""The orders in which TensorRT-LLM's kernels want block scales and the rows of weights."""

import torch
from torch import Tensor

import rtkernels as rk

TILED = "swizzled_128x4"
LAYOUT_ROWS = {"plain": 1, TILED: 128, "swizzled_8x4": 8}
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


def shuffle_block(epilogue_tile_m: int) -> int:
    return 32 if epilogue_tile_m % 128 == 0 else 16


def unshuffled(y: Tensor, block: int) -> Tensor:
    """The columns of a product with shuffled weights, in order. It is cheaper than their rows."""
    return y.unflatten(-1, (-1, SHUFFLE_WAYS[block], 8)).transpose(-2, -1).flatten(-3)


def reordered_rows(x: Tensor, order: Tensor) -> Tensor:
    """`x[order]` for a matrix, which may be on the host while a checkpoint loads."""
    rows = rk.gather_rows(on_device(x).contiguous().view(torch.uint8), on_device(order.flatten()))
    return rows.view(x.dtype).to(x.device)


def on_device(x: Tensor) -> Tensor:
    return x if x.is_cuda or rk.device_info().name == "simulator" else x.cuda()


def deinterleaved_scales(scales: Tensor, features: int) -> Tensor:
    """W4A8's `[experts, groups / run, features * run]` as `[experts, features, groups]`."""
    return scales.unflatten(2, (features, -1)).transpose(1, 2).flatten(2)
