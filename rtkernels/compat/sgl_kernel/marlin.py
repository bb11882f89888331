"""Repacking codes into Marlin's tiles: int32 `[size_k / 16, size_n * num_bits / 2]`."""

from torch import Tensor

from rtkernels.compat.sgl_kernel._marlin_layout import as_tiles
from rtkernels.compat.sgl_kernel._packed import given, in_columns, transposed_runs, unpacked


def gptq_marlin_repack(
    b_q_weight: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    """From `[size_k * num_bits / 32, size_n]`. Unless it is empty, `perm` orders the inputs."""
    _check(b_q_weight, (size_k * num_bits // 32, size_n), num_bits)
    return as_tiles(in_columns(unpacked(b_q_weight.mT, num_bits), given(perm)), num_bits)


def awq_marlin_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """From `[size_k, size_n * num_bits / 32]`, whose words have their even features first."""
    _check(b_q_weight, (size_k, size_n * num_bits // 32), num_bits)
    return as_tiles(transposed_runs(unpacked(b_q_weight, num_bits), 2, 16 // num_bits).mT, num_bits)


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
