"""Repacking codes for `gptq_marlin_gemm` and `fused_marlin_moe`.

The results have the shape of Marlin's tiles, int32 `[size_k / 16, size_n * num_bits / 2]`, and a
layout of their own.
"""

import torch
from torch import Tensor

from rtkernels.compat.sgl_kernel._packed import imported_codes


def gptq_marlin_repack(
    b_q_weight: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    """From `[size_k * num_bits / 32, size_n]`. Unless it is empty, `perm` orders the inputs."""
    _check(b_q_weight, (size_k * num_bits // 32, size_n), num_bits)
    return _as_tiles(imported_codes(b_q_weight, "gptq", num_bits, size_n, perm), size_k)


def awq_marlin_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """From `[size_k, size_n * num_bits / 32]`."""
    _check(b_q_weight, (size_k, size_n * num_bits // 32), num_bits)
    if num_bits == 4:
        return _as_tiles(imported_codes(b_q_weight, "awq", 4, size_n), size_k)
    # A word holds its four features in the order 0, 2, 1, 3.
    by_feature = b_q_weight.view(torch.uint8).unflatten(-1, (-1, 2, 2)).mT.flatten(-3).mT
    words = by_feature.contiguous().view(torch.int32)
    return _as_tiles(imported_codes(words, "compressed-tensors", 8, size_n), size_k)


def awq_marlin_moe_repack(
    b_q_weight: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    """`awq_marlin_repack` for a stack of experts. sgl-kernel does not read `perm` either."""
    return awq_marlin_repack(b_q_weight, size_k, size_n, num_bits)


def _check(words: Tensor, shape: tuple[int, int], bits: int) -> None:
    if bits not in (4, 8):
        raise ValueError(f"num_bits is {bits}; expected 4 or 8")
    if words.shape[-2:] != shape:
        raise ValueError(
            f"b_q_weight has shape {list(words.shape)}; size_k and size_n make it {list(shape)}"
        )


def _as_tiles(codes: Tensor, size_k: int) -> Tensor:
    return codes.view(*codes.shape[:-2], size_k // 16, -1).view(torch.int32)
