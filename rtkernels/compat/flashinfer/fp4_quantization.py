"""NVFP4 and MXFP4: codes two to a byte, and uint8 block scales.

A `global_scale` here multiplies before quantizing, so it is the reciprocal of `rk.Quantized`'s.
"""

import enum

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._layouts import (
    TILED,
    block_format,
    block_scaled,
    on_device,
    reordered_rows,
)
from rtkernels.compat.flashinfer.utils import get_shuffle_matrix_a_row_indices


class SfLayout(enum.Enum):
    """How block scales are stored."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rk.quantize` along the last axis, or for a column-major `input` along the one before."""
    is_column_major = input.stride(-2) == 1 and input.stride(-1) != 1
    x = input.mT if is_column_major else input
    layout = ("swizzled_8x4" if is_sf_8x4_layout else TILED) if is_sf_swizzled_layout else "plain"
    scale = None
    if not sf_use_ue8m0:
        if global_scale is None:
            raise ValueError("global_scale is None; e4m3 scales need one")
        scale = global_scale.reshape(()).float().reciprocal()
    format = block_format("e2m1", sf_vec_size, sf_use_ue8m0, layout)
    q = rk.quantize(x.flatten(0, -2), format, scale=scale)
    codes, scales = q.values.unflatten(0, x.shape[:-1]), q.scales.view(torch.uint8)
    return (codes.mT, scales.mT) if is_column_major else (codes, scales)


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` with swizzled scales; as in FlashInfer, `layout_linear` gives 128 x 4."""
    if do_shuffle and sfLayout != SfLayout.layout_128x4:
        raise ValueError(f"sfLayout is {sfLayout}; with do_shuffle, expected layout_128x4")
    a = shuffle_matrix_a(on_device(a), 128) if do_shuffle else on_device(a)
    is_8x4 = sfLayout == SfLayout.layout_8x4
    return fp4_quantize(a, a_global_sf.to(a.device), sf_vec_size, is_sf_8x4_layout=is_8x4)


def mxfp4_quantize(
    a: Tensor, *, backend: str = "auto", batch_invariant: bool = False
) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` to MXFP4, with swizzled scales."""
    return fp4_quantize(on_device(a), sf_vec_size=32, sf_use_ue8m0=True)


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor,
    ufp8_scale_tensor: Tensor,
    global_scale_tensor: Tensor | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
) -> Tensor:
    """`rk.dequantize` to float32 on the host. Only e4m3 scales, type 1, have the global factor."""
    codes, is_e8m0 = on_device(e2m1_tensor), ufp8_type == 0
    format = block_format("e2m1", sf_vec_size, is_e8m0, TILED if is_sf_swizzled_layout else "plain")
    factor = None
    if global_scale_tensor is not None and not is_e8m0:
        factor = global_scale_tensor.reshape(()).to(codes.device, torch.float32)
    q = block_scaled(codes, ufp8_scale_tensor.to(codes.device), format, factor)
    return rk.dequantize(q, dtype=torch.float32).cpu()


def mxfp4_dequantize(a_fp4: Tensor, a_sf: Tensor) -> Tensor:
    """`mxfp4_quantize` undone, to float32 on the host."""
    return e2m1_and_ufp8sf_scale_to_float(a_fp4, a_sf, None, 32, 0, True)


def mxfp4_dequantize_host(weight: Tensor, scale: Tensor, group_size: int = 32) -> Tensor:
    """`mxfp4_dequantize` for scales that are not swizzled."""
    return e2m1_and_ufp8sf_scale_to_float(weight, scale, None, group_size, 0, False)


def block_scale_interleave(unswizzled_sf: Tensor) -> Tensor:
    """`rk.swizzle_scales` of `[..., rows, columns]` to tiles of 128 x 4, flat."""
    if unswizzled_sf.dtype != torch.uint8:
        raise TypeError(f"unswizzled_sf has dtype {unswizzled_sf.dtype}; expected uint8")
    scales = on_device(unswizzled_sf).contiguous()
    q = rk.Quantized(scales, scales, block_format("e4m3", 1, True))  # the codes are not read
    return rk.swizzle_scales(q, TILED).scales.view(torch.uint8).flatten().to(unswizzled_sf.device)


nvfp4_block_scale_interleave = block_scale_interleave


def shuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """A matrix with its rows permuted within blocks of 32, or of 16 unless 128 divides the tile."""
    order = get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)
    return reordered_rows(input_tensor, order)


def shuffle_matrix_sf_a(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    """`shuffle_matrix_a` and then `block_scale_interleave`."""
    return block_scale_interleave(shuffle_matrix_a(input_tensor, epilogue_tile_m))
