"""Codes that come packed in 32-bit words, lowest bits first."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk


def given(tensor: Tensor | None) -> Tensor | None:
    """An empty tensor stands for none."""
    return tensor if tensor is not None and tensor.numel() else None


def group_size(columns: int, groups: int) -> int:
    """Equal groups, or else a power of two: gpt-oss's 2,880 inputs are in 23 groups of 128."""
    return 1 << (columns // groups).bit_length() if columns % groups else columns // groups


def unpacked(words: Tensor, bits: int) -> Tensor:
    """A uint8 for each code along the last axis."""
    if 8 % bits:
        return _joined(unpacked(words, 1), 1, bits)
    data = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    return _split(data, bits, 8)


def packed(codes: Tensor, bits: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """`unpacked` undone."""
    if 8 % bits:
        return packed(_split(codes, 1, bits), 1, dtype)
    return _joined(codes, bits, 8).contiguous().view(dtype)


def _split(x: Tensor, bits: int, whole: int) -> Tensor:
    return (x[..., None] >> _shifts(x, bits, whole)).bitwise_and_(2**bits - 1).flatten(-2)


def _joined(x: Tensor, bits: int, whole: int) -> Tensor:
    fields = x.unflatten(-1, (-1, whole // bits))
    return (fields << _shifts(x, bits, whole)).sum(-1, dtype=torch.uint8)


def _shifts(like: Tensor, bits: int, whole: int) -> Tensor:
    return torch.arange(0, whole, bits, dtype=torch.uint8, device=like.device)


def transposed_runs(x: Tensor, rows: int, columns: int, run: int = 1) -> Tensor:
    """Transposes the small matrices of runs that follow one another along the last axis."""
    return x.unflatten(-1, (-1, rows, columns, run)).transpose(-3, -2).flatten(-4)


def in_columns(codes: Tensor, order: Tensor | None) -> Tensor:
    """Of `[..., features, columns]`, with an `order` for each matrix."""
    return codes if order is None else codes.take_along_dim(order[..., None, :].long(), -1)


def gptq_weight(
    codes: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    source: str = "gptq_v2",
) -> Any:
    """`rk.import_weight` of unpacked `[..., features, columns]`; the rest is as GPTQ stores it."""
    size = group_size(codes.shape[-1], scales.shape[-2]) if groups is None else None
    words = packed(codes, bits).mT.contiguous()
    return rk.import_weight(
        words, scales, source=source, bits=bits, zeros=zeros, g_idx=groups, group_size=size
    )
