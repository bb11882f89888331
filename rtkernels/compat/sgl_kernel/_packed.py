"""Weights that come packed in 32-bit words, with `[groups, out_features]` scales and zero points.

What a repacking call leaves in those words is the `values` of `rk.import_weight`: a row for each
output feature, each code less the middle one. Only the products here read that.
"""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._tensors import constant


def given(tensor: Tensor | None) -> Tensor | None:
    """An empty tensor stands for none."""
    return tensor if tensor is not None and tensor.numel() else None


def group_size(columns: int, groups: int) -> int:
    """Equal groups, or else a power of two: gpt-oss's 2,880 inputs are in 23 groups of 128."""
    return 1 << (columns // groups).bit_length() if columns % groups else columns // groups


def imported_codes(
    words: Tensor, source: str, bits: int, features: int, order: Tensor | None = None
) -> Tensor:
    """`[..., features, bytes]`, with the columns in `order` if there is one."""
    stack = words.shape[:-2]
    shape = (features, 1) if source == "compressed-tensors" else (1, features)
    ones = words.new_ones((*stack, *shape), dtype=torch.float16)
    zeros = words.new_zeros((*stack, 1, words.shape[-1])) if source == "awq" else None
    weight = rk.import_weight(words, ones, source=source, bits=bits, zeros=zeros)
    if given(order) is None:
        return weight.values
    columns = rk.dequantize(weight, dtype=torch.float16).index_select(-1, order)
    return rk.quantize(columns, rk.Format(weight.format.element, -1), scale=1.0).values


def stored_codes(words: Tensor, features: int) -> Tensor:
    """The `imported_codes` that a repacking call has left in `words`."""
    return words.view(torch.uint8).view(*words.shape[:-2], features, -1)


def unpacked_zeros(words: Tensor, bits: int) -> Tensor:
    """Each field along the last axis as an int8, less the middle code."""
    shifts = constant(tuple(range(0, 8, bits)), torch.uint8, words.device)
    fields = words.view(torch.uint8)[..., None] >> shifts & 2**bits - 1
    return (fields.flatten(-2) - 2 ** (bits - 1)).view(torch.int8)


def grouped_weight(
    codes: Tensor, element: str, scales: Tensor, zeros: Tensor | None, groups: Tensor | None = None
) -> Any:
    """A weight for the products.

    `groups` gives each column's group, where they are not equal runs. No product takes that, so
    the weight is then expanded to 16 bits.
    """
    codes = codes.view(torch.int8 if element == "int8" else torch.uint8)
    if groups is not None:
        groups = groups[..., None].long()
        scales = scales.take_along_dim(groups, -2)
        zeros = None if zeros is None else zeros.take_along_dim(groups, -2)
    columns = rk.Quantized(codes, scales, rk.Format(element)).shape[-1]
    size = -1 if scales.shape[-2] == 1 else group_size(columns, scales.shape[-2])
    format = rk.Format(element, (1, size), scales.dtype, zero_point=zeros is not None)
    weight = rk.Quantized(codes, scales.mT, format, zeros=None if zeros is None else zeros.mT)
    return weight if groups is None else rk.dequantize(weight, dtype=scales.dtype)
