"""Marlin's scales and zero points, which the caller has permuted for its tensor cores."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._tensors import multiply
from rtkernels.compat.sgl_kernel._packed import grouped_weight, stored_codes, unpacked_zeros

# Marlin reads a narrow float's bits as those of a 16-bit one, and has the scales make up for it.
EXPONENT_BIASES = {torch.float16: 15, torch.bfloat16: 127, "e4m3": 7, "e2m1": 1}
FP4_SCALE_FACTOR = 2.0**7


def integer_weight(
    words: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, groups: Tensor | None
) -> Any:
    """One matrix or a stack of them; `groups` is as for `grouped_weight`.

    Zero points are packed, or else floats in the order of the scales.
    """
    if zeros is not None and zeros.is_floating_point():
        zeros = _ordered(zeros).float() - 2 ** (bits - 1)
    elif zeros is not None:
        zeros = _transposed(_transposed(unpacked_zeros(zeros, bits), 2, 16 // bits), 8, 8)
    codes = stored_codes(words, scales.shape[-1])
    return grouped_weight(codes, f"int{bits}", _ordered(scales), zeros, groups)


def fp8_weight(words: Tensor, scales: Tensor) -> Any:
    scales = multiply(_ordered(scales), _float_factor("e4m3", scales.dtype))
    return grouped_weight(stored_codes(words, scales.shape[-1]), "e4m3", scales, None)


def fp4_weight(words: Tensor, scales: Tensor, global_scale: Tensor) -> rk.Quantized:
    """A scale is bits 7 to 14 of a float16, and pairs of groups alternate in runs of eight."""
    groups, features = scales.shape
    pairs = _transposed(scales.view(torch.uint8), 2, 2).view(groups // 2, -1, 2, 8)
    bits = _ordered(pairs.transpose(1, 2).reshape(groups, features)).short() << 7
    e4m3 = rk.quantize(bits.view(torch.float16), rk.FP8_TENSOR, scale=FP4_SCALE_FACTOR).values
    factor = _float_factor("e2m1", global_scale.dtype) * FP4_SCALE_FACTOR
    global_scale = multiply(global_scale.float().view(1), factor)
    return rk.Quantized(stored_codes(words, features), e4m3.T, rk.NVFP4, global_scale=global_scale)


def _float_factor(element: str, dtype: torch.dtype) -> float:
    """It is negative: repacking took off the middle code, which flips a float's sign."""
    return -(2.0 ** (EXPONENT_BIASES[element] - EXPONENT_BIASES[dtype]))


def _ordered(scales: Tensor) -> Tensor:
    return _transposed(scales, 8, 8) if scales.shape[-2] > 1 else _transposed(scales, 4, 4, 2)


def _transposed(x: Tensor, rows: int, columns: int, run: int = 1) -> Tensor:
    """Transposes the small matrices of runs that follow one another along the last axis."""
    return x.unflatten(-1, (-1, rows, columns, run)).transpose(-3, -2).flatten(-4)
