"""Small forms of tensors that all the libraries need."""

import math
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import is_tracing, kept

FP8_FORMATS = {torch.float8_e4m3fn: rk.Format("e4m3", -1), torch.float8_e5m2: rk.Format("e5m2", -1)}


@kept
def filled(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One element, to read."""
    return torch.full((1,), value, dtype=dtype, device=device)


def counting(count: int, device: torch.device) -> Tensor:
    """`arange(count)` in int32, to read."""
    return _counting(count if is_tracing() else 1 << count.bit_length(), device)[:count]


@kept
def _counting(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each length's segment starts along the last axis, and where the last one ends."""
    return torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.view(x.shape[0], math.prod(x.shape[1:]) // head_size, head_size)


def with_scales(x: Tensor, scales: Tensor | None = None) -> Any:
    """An FP8 tensor with one scale or one per head, 1 by default; any other as it is."""
    format = FP8_FORMATS.get(x.dtype)
    if format is None:
        return x
    if scales is None:
        scales = filled(1.0, torch.float32, x.device)
    if scales.numel() == 1:
        return rk.Quantized(x, scales.reshape(()), format)
    return rk.Quantized(x, scales, rk.Format(format.element, (*[-1] * (x.ndim - 2), 1, -1)))


def into_fp8(out: Tensor, scale: Tensor | float) -> dict[str, Any]:
    """The options with which a norm writes its result, over `scale`, to `out`."""
    format = FP8_FORMATS[out.dtype]
    codes = rk.Quantized(out, out.new_empty((), dtype=torch.float32), format)
    scale = scale.reshape(()) if isinstance(scale, Tensor) else scale
    return dict(quant=format, quant_scale=scale, out=codes)


def to_fp8(x: Tensor, scale: Tensor | float, out: Tensor) -> Tensor:
    """`out = x / scale`, saturated."""
    options = into_fp8(out, scale)
    rk.quantize(x, options["quant"], scale=options["quant_scale"], out=options["out"])
    return out


def multiply(x: Tensor, factor: Tensor | float, out: Tensor | None = None) -> Tensor:
    """In two halves, since a scale of 0 for the second term would make NaN of infinities."""
    half = factor.reshape(()) / 2 if isinstance(factor, Tensor) else factor / 2
    return rk.scaled_add(x, x, x_scale=half, y_scale=half, out=out)


def copyable(x: Tensor) -> Tensor:
    """FP8 codes, two to an element. A write to a cache of the same dtype only copies bits."""
    return x.view(torch.float16) if x.dtype in FP8_FORMATS else x


def as_dtype(dtype: Any) -> Any:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype
