"""The order in which FlashInfer's kernels for Hopper want MXFP4 experts, and the way back."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat._refusals import refuse

# Where each bit of a word's four low codes goes. Those of its high codes go 16 further.
LOW_BITS = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)
MOVES = [
    (8 * byte + 4 * is_high + bit, place + 16 * is_high)
    for byte, places in enumerate(LOW_BITS)
    for bit, place in enumerate(places)
    for is_high in (0, 1)
]
# A tile of 16 rows and 32 bytes has the axes (half, row) and (pair, odd, side, lane). They become
# (odd, row) and (pair, lane, side, half).
TILE_ORDER = 0, 5, 2, 3, 4, 7, 6, 1
SCALE_ORDER = 0, 1, 4, 3, 2, 5  # is its own inverse
SCALE_ROWS, SCALE_COLUMNS, FOLD_BYTES = 64, 128, 16


def interleave_moe_weights_for_sm90_mixed_gemm(weight: Tensor, quant_type: str = "fp4") -> Tensor:
    """`[experts, rows, columns / 2]` bytes of e2m1 codes, in a new order."""
    if quant_type != "fp4":
        refuse(
            "flashinfer.fused_moe.interleave_moe_weights_*",
            'a quant_type other than "fp4"',
            "give rk.fused_moe a Quantized of the checkpoint's codes",
        )
    if (
        weight.dtype != torch.uint8
        or weight.ndim != 3
        or weight.shape[1] % 16
        or weight.shape[2] % 32
    ):
        raise ValueError(
            f"weight is {weight.dtype} {list(weight.shape)}; expected uint8 [experts, 16 m, 32 n]"
        )
    tiles = weight.reshape(-1, 2, 8, weight.shape[2] // 32, 2, 2, 2, 4).permute(TILE_ORDER)
    return _moved_bits(tiles.reshape(weight.shape), MOVES)


def interleave_moe_scales_for_sm90_mixed_gemm(scales: Tensor, group_size: int = 32) -> Tensor:
    """`[experts, rows, groups]`, with those of each 64 x 128 weights folded into 16-byte rows."""
    groups = SCALE_COLUMNS // group_size
    folds = FOLD_BYTES // (groups * scales.element_size())
    if scales.ndim != 3 or not folds or scales.shape[1] % SCALE_ROWS or scales.shape[2] % groups:
        raise ValueError(
            f"scales has shape {list(scales.shape)}; expected [experts, 64 m, {groups} n]"
        )
    experts, rows, _ = scales.shape
    blocks = scales.reshape(experts, rows // SCALE_ROWS, folds, SCALE_ROWS // folds, -1, groups)
    return blocks.permute(SCALE_ORDER).flatten(4).contiguous()


@kept
def plain_mxfp4(codes: Tensor, scales: Tensor) -> rk.Quantized:
    """Undoes both functions. The scales may come in any dtype."""
    codes = _moved_bits(codes.view(torch.uint8), [(new, old) for old, new in MOVES])
    tiles = codes.view(-1, 2, 8, codes.shape[2] // 32, 2, 4, 2, 2)
    codes = tiles.permute([TILE_ORDER.index(axis) for axis in range(8)]).reshape(codes.shape)
    blocks = scales.view(torch.uint8).unflatten(4, (4, 4)).permute(SCALE_ORDER)
    return rk.Quantized(codes, blocks.reshape(*codes.shape[:2], -1), rk.MXFP4)


def _moved_bits(codes: Tensor, moves: list[tuple[int, int]]) -> Tensor:
    words = codes.contiguous().view(torch.int32)
    moved = torch.zeros_like(words)
    for old, new in moves:
        moved |= (words >> old & 1) << new
    return moved.view(torch.uint8)
