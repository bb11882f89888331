"""The order in which `gptq_shuffle` leaves the codes of a word: the even ones, then the odd."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat.sgl_kernel._packed import (
    gptq_weight,
    group_size,
    in_columns,
    packed,
    transposed_runs,
    unpacked,
)

# Each of three words has ten 3-bit codes so, and atop its halves a bit of the last two codes.
THREE_BIT_ORDER = [
    bit
    for word in range(3)
    for half in range(2)
    for bit in [30 * word + 3 * half + 6 * code + i for code in range(5) for i in range(3)]
    + [90 + 3 * half + word]
]


def shuffled(words: Tensor, bits: int, order: Tensor | None) -> Tensor:
    """GPTQ's `[columns * bits / 32, features]`, with the columns put in `order` first."""
    codes = in_columns(unpacked(words.T, bits), order)
    if bits == 3:
        runs = unpacked(packed(codes, bits), 1).unflatten(1, (-1, len(THREE_BIT_ORDER)))
        return packed(runs[..., THREE_BIT_ORDER].flatten(1), 1).T
    return packed(codes if bits == 8 else transposed_runs(codes, 16 // bits, 2), bits).T


def _unshuffled_codes(words: Tensor, bits: int) -> Tensor:
    if bits == 3:
        runs = unpacked(words.T, 1).unflatten(1, (-1, len(THREE_BIT_ORDER)))
        places = [THREE_BIT_ORDER.index(bit) for bit in range(len(THREE_BIT_ORDER))]
        return unpacked(packed(torch.stack([runs[..., i] for i in places], -1).flatten(1), 1), bits)
    codes = unpacked(words.T, bits)
    return codes if bits == 8 else transposed_runs(codes, 2, 16 // bits)


@kept
def weight(
    words: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor | None, is_shuffled: bool, bits: int
) -> Any:
    """`g_idx` has each input's group, or for shuffled codes their order."""
    codes = _unshuffled_codes(words, bits) if is_shuffled else unpacked(words.T, bits)
    if is_shuffled and g_idx is not None:
        places = g_idx.argsort()
        codes, g_idx = (
            in_columns(codes, places),
            places // group_size(codes.shape[1], scales.shape[0]),
        )
    return rk.prepare_weight(gptq_weight(codes, bits, scales, zeros, g_idx, source="gptq"))
