"""Marlin's codes, scales and zero points, which are permuted for its tensor cores."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat._tensors import multiply
from rtkernels.compat.sgl_kernel._packed import (
    given,
    gptq_weight,
    group_size,
    in_columns,
    packed,
    transposed_runs,
    unpacked,
)

TILE_FEATURES, TILE_COLUMNS = 64, 16

# A tile is a fragment of mma's B for each lane. From the outermost, a matrix's features are N (the
# tile), j (of 4), b (of 2) and g (the lane's group, of 8); its columns are K (the tile), h (of 2),
# t (the lane in its group, of 4) and l (of 2). These are the orders of the axes in memory.
MATRIX_AXES = "NjbgKhtl"
STORED_AXES = {4: "KNgtjlbh", 8: "KNgtjblh"}
AXIS_SIZES = dict(j=4, b=2, g=8, h=2, t=4, l=2)

# Marlin reads a narrow float's bits as those of a 16-bit one, and has the scales make up for it.
EXPONENT_BIASES = {torch.float16: 15, torch.bfloat16: 127, "e4m3": 7, "e2m1": 1}
FP4_SCALE_FACTOR = 2.0**7


def as_tiles(codes: Tensor, bits: int) -> Tensor:
    """`[..., columns / 16, features * bits / 2]` words, from `[..., features, columns]` codes."""
    *stack, features, columns = codes.shape
    stored = _rearranged(codes, features, columns, MATRIX_AXES, STORED_AXES[bits])
    return packed(stored.reshape(*stack, columns // TILE_COLUMNS, -1), bits)


def from_tiles(words: Tensor, bits: int) -> Tensor:
    """`as_tiles` undone."""
    features, columns = words.shape[-1] * 2 // bits, words.shape[-2] * TILE_COLUMNS
    codes = _rearranged(unpacked(words, bits), features, columns, STORED_AXES[bits], MATRIX_AXES)
    return codes.reshape(*words.shape[:-2], features, columns)


def _rearranged(codes: Tensor, features: int, columns: int, old: str, new: str) -> Tensor:
    if features % TILE_FEATURES or columns % TILE_COLUMNS:
        raise ValueError(
            f"size_n and size_k are {features} and {columns}; Marlin's tiles need multiples of"
            f" {TILE_FEATURES} and {TILE_COLUMNS}"
        )
    sizes = dict(AXIS_SIZES, N=features // TILE_FEATURES, K=columns // TILE_COLUMNS)
    axes = codes.reshape(-1, *[sizes[axis] for axis in old])
    return axes.permute(0, *[1 + old.index(axis) for axis in new])


def integer_weight(words: Tensor, bits: int, scales: Tensor, *more: Tensor | None) -> Any:
    """One matrix or a stack. After the scales come zero points, and act-order's groups and order.

    Zero points are packed, or else floats in the order of the scales.
    """
    return _integer_weight(words, bits, scales, *map(given, more))


@kept
def _integer_weight(
    words: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    order: Tensor | None,
) -> Any:
    codes, float_zeros = from_tiles(words, bits), None
    if scales.shape[-2] == 1 and order is None:
        groups = None
    if order is not None:
        places = order.argsort()
        codes = in_columns(codes, places)
        if groups is None:
            groups = places // group_size(codes.shape[-1], scales.shape[-2])
        else:
            groups = groups.take_along_dim(places, -1)
    if zeros is not None and zeros.is_floating_point():
        zeros, float_zeros = None, _ordered(zeros).mT.float().contiguous() - 2 ** (bits - 1)
    elif zeros is not None:
        zeros = packed(
            transposed_runs(transposed_runs(unpacked(zeros, bits), 2, 16 // bits), 8, 8), bits
        )
    weight = gptq_weight(codes, bits, _ordered(scales), zeros, groups)
    if float_zeros is not None:
        format = dataclasses.replace(weight.format, zero_point=True)
        weight = dataclasses.replace(weight, format=format, zeros=float_zeros)
    return rk.prepare_weight(weight)


@kept
def fp8_weight(words: Tensor, scales: Tensor) -> rk.Quantized:
    codes, groups = from_tiles(words, 8), scales.shape[-2]
    scales = multiply(_ordered(scales), _float_factor("e4m3", scales.dtype)).mT.contiguous()
    size = -1 if groups == 1 else group_size(codes.shape[-1], groups)
    return rk.Quantized(codes, scales, rk.Format("e4m3", (1, size), scales.dtype))


@kept
def fp4_weight(words: Tensor, scales: Tensor, global_scale: Tensor) -> rk.Quantized:
    """A scale is bits 7 to 14 of a float16, and pairs of groups alternate in runs of eight."""
    groups, features = scales.shape
    pairs = transposed_runs(scales.view(torch.uint8), 2, 2).view(groups // 2, -1, 2, 8)
    bits = _ordered(pairs.transpose(1, 2).reshape(groups, features)).short() << 7
    e4m3 = rk.quantize(bits.view(torch.float16), rk.FP8_TENSOR, scale=FP4_SCALE_FACTOR).values
    factor = _float_factor("e2m1", global_scale.dtype) * FP4_SCALE_FACTOR
    global_scale = multiply(global_scale.float().view(1), factor)
    codes = packed(from_tiles(words, 4), 4, torch.uint8)
    return rk.prepare_weight(
        rk.Quantized(codes, e4m3.T.contiguous(), rk.NVFP4, global_scale=global_scale)
    )


def _float_factor(element: str, dtype: torch.dtype) -> float:
    return 2.0 ** (EXPONENT_BIASES[element] - EXPONENT_BIASES[dtype])


def _ordered(scales: Tensor) -> Tensor:
    return (
        transposed_runs(scales, 8, 8) if scales.shape[-2] > 1 else transposed_runs(scales, 4, 4, 2)
    )
