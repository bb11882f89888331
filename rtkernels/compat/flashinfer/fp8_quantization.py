"""MXFP8: e4m3 codes, and a flat uint8 array with a power of two for every 32."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._layouts import TILED, block_format, block_scaled, on_device
from rtkernels.compat.flashinfer.fp4_quantization import SfLayout

LAYOUTS = TILED, "swizzled_8x4", "plain"  # by the values of `SfLayout`


def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
    batch_invariant: bool = False,
    sf_swizzle_layout: SfLayout | None = None,
) -> tuple[Tensor, Tensor]:
    """`rk.quantize` of rows that zeros pad to a multiple of `alignment`."""
    x = on_device(input)
    if padding := -x.shape[-1] % alignment:
        x = torch.nn.functional.pad(x, (0, padding))
    format = _format(is_sf_swizzled_layout)
    if sf_swizzle_layout is not None:
        format = block_format("e4m3", 32, True, LAYOUTS[sf_swizzle_layout.value])
    q = rk.quantize(x.flatten(0, -2), format)
    scales = q.scales.view(torch.uint8).flatten()
    return q.values.view(x.shape).to(input.device), scales.to(input.device)


def mxfp8_dequantize_host(
    input: Tensor, scale_tensor: Tensor, is_sf_swizzled_layout: bool = True
) -> Tensor:
    """`rk.dequantize` of a matrix, to float32 on the host."""
    q = block_scaled(on_device(input), on_device(scale_tensor), _format(is_sf_swizzled_layout))
    return rk.dequantize(q, dtype=torch.float32).cpu()


def _format(is_swizzled: bool) -> rk.Format:
    return block_format("e4m3", 32, True, TILED if is_swizzled else "plain")
