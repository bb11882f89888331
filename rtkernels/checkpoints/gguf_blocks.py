"""GGUF's blocks as codes and scales, without rounding.

A block holds a float16 factor `d`, its codes, and in the K-quants a small integer scale for each 16
or 32 of them. Codes of 3, 5 and 6 bits widen to the next size that the kernels read.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import rtkernels as rk


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give all their lowest fields of so many bits, then all the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    fields = (data.unflatten(1, (-1, 1, run)) >> shifts) & (2**bits - 1)
    return fields.flatten(1).to(torch.int8)


def _six_bit_pairs(data: Tensor) -> tuple[Tensor, Tensor]:
    """Q4_K's and Q5_K's eight scales and eight minimums, in twelve bytes."""
    scales, minimums, low = data.split(4, 1)
    return (
        torch.cat([scales & 63, (low & 15) | (scales >> 6 << 4)], 1),
        torch.cat([minimums & 63, (low >> 4) | (minimums >> 6 << 4)], 1),
    )


# Each gives signed codes, scales, and None or what is added to a group's scaled codes.
Parts = tuple[Tensor, Tensor, Tensor | None]


def _q4_0(b: Tensor) -> Parts:
    return _fields(b[:, 2:], 4, 16) - 8, _half(b, 0), None


def _q4_1(b: Tensor) -> Parts:
    d = _half(b, 0).float()
    return _fields(b[:, 4:], 4, 16) - 8, d, _half(b, 2) + 8 * d


def _q5_0(b: Tensor) -> Parts:
    return _fields(b[:, 6:], 4, 16) + 16 * _fields(b[:, 2:6], 1, 1) - 16, _half(b, 0), None


def _q5_1(b: Tensor) -> Parts:
    codes = _fields(b[:, 8:], 4, 16) + 16 * _fields(b[:, 4:8], 1, 1)
    return codes, _half(b, 0).float(), _half(b, 2).float()


def _q8_0(b: Tensor) -> Parts:
    return b[:, 2:].contiguous().view(torch.int8), _half(b, 0), None


def _q2_k(b: Tensor) -> Parts:
    scales = _half(b, 80).float() * (b[:, :16] & 15)
    offsets = 2 * scales - _half(b, 82).float() * (b[:, :16] >> 4)
    return _fields(b[:, 16:80], 2, 32) - 2, scales, offsets


def _q3_k(b: Tensor) -> Parts:
    codes = _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    return codes, _half(b, 108).float() * scales, None


def _q4_k(b: Tensor) -> Parts:
    scales, minimums = _six_bit_pairs(b[:, 4:16])
    scales = _half(b, 0).float() * scales
    return _fields(b[:, 16:], 4, 32) - 8, scales, 8 * scales - _half(b, 2).float() * minimums


def _q5_k(b: Tensor) -> Parts:
    scales, minimums = _six_bit_pairs(b[:, 4:16])
    codes = _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32)
    return codes, _half(b, 0).float() * scales, -_half(b, 2).float() * minimums


def _q6_k(b: Tensor) -> Parts:
    codes = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return codes, _half(b, 208).float() * b[:, 192:208].view(torch.int8), None


# By GGUF's name: the bytes of a block, the bits that a code is kept in, and the reader.
TYPES: dict[str, tuple[int, int, Callable[[Tensor], Parts]]] = {
    "Q4_0": (18, 4, _q4_0),
    "Q4_1": (20, 4, _q4_1),
    "Q5_0": (22, 8, _q5_0),
    "Q5_1": (24, 8, _q5_1),
    "Q8_0": (34, 8, _q8_0),
    "Q2_K": (84, 2, _q2_k),
    "Q3_K": (110, 4, _q3_k),
    "Q4_K": (144, 4, _q4_k),
    "Q5_K": (176, 8, _q5_k),
    "Q6_K": (210, 8, _q6_k),
}


def read_blocks(data: Tensor, type_name: str) -> rk.Quantized:
    """`data` is uint8, `[..., out_features, the bytes of a row]`."""
    block_bytes, bits, read = TYPES[type_name]
    codes, scales, offsets = read(data.reshape(-1, block_bytes))
    group, zeros = codes.shape[1] // scales.shape[1], None
    if offsets is not None:
        is_flat = scales == 0  # then the offset is the whole value, and needs a scale to carry it
        codes = codes.unflatten(1, (-1, group)).masked_fill(is_flat[..., None], 0)
        scales = scales.masked_fill(is_flat, 1)
        zeros = (-offsets / scales).view(*data.shape[:-1], -1)
    codes = codes.reshape(*data.shape[:-1], -1)
    if bits < 8:
        fields = codes.view(torch.uint8).unflatten(-1, (-1, 8 // bits)) & (2**bits - 1)
        codes = sum(field << (bits * i) for i, field in enumerate(fields.unbind(-1)))
    format = rk.Format(f"int{bits}", (1, group), scales.dtype, zero_point=zeros is not None)
    return rk.Quantized(codes, scales.view(*data.shape[:-1], -1), format, zeros=zeros)
