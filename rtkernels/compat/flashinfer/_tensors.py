"""FlashInfer's forms of tensors, as the public ops take them."""

import functools
from typing import Any, TypeAlias

import torch
from torch import Tensor

import rtkernels as rk

PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]

FP8_ELEMENTS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


# Constants are never freed, since a captured graph may point at them.
@functools.cache
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


@functools.cache
def frequencies(rotary_dim: int, theta: float, scale: float, device: torch.device) -> Tensor:
    return torch.tensor(rk.rope_frequencies(rotary_dim, theta=theta) / scale, device=device)


def check_layout(kv_layout: str) -> str:
    if kv_layout not in ("NHD", "HND"):
        raise KeyError(f"kv_layout is {kv_layout!r}; expected NHD or HND")
    return kv_layout


def tokens_first(x: Tensor, kv_layout: str) -> Tensor:
    """Keys or values, or pages of them, in the NHD layout."""
    return x if check_layout(kv_layout) == "NHD" else x.transpose(-3, -2)


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.view(len(x), x.shape[1:].numel() // head_size, head_size)


def split_cache(cache: PagedCache, kv_layout: str) -> list[Tensor]:
    """The K and V caches, each in NHD. Pages of one token may come without that axis."""
    halves = cache.unbind(1) if isinstance(cache, Tensor) else cache
    return [x.unsqueeze(1) if x.ndim == 3 else tokens_first(x, kv_layout) for x in halves]


def with_scales(x: Tensor, scales: Tensor | None = None) -> Any:
    """An FP8 tensor with one scale or one per head, 1 by default; any other as it is."""
    if x.dtype not in FP8_ELEMENTS:
        return x
    if scales is None:
        scales = constant((1.0,), torch.float32, x.device)
    if scales.numel() == 1:
        return rk.Quantized(x, scales.reshape(()), rk.Format(FP8_ELEMENTS[x.dtype], -1))
    block = (*[-1] * (x.ndim - 2), 1, -1)
    return rk.Quantized(x, scales, rk.Format(FP8_ELEMENTS[x.dtype], block))


def multiply(x: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    """In two halves, since a scale of 0 for the second term would make NaN of infinities."""
    return rk.scaled_add(x, x, x_scale=factor / 2, y_scale=factor / 2, out=out)


def as_dtype(dtype: str | torch.dtype) -> torch.dtype:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each length's segment starts along the last axis, and where the last one ends."""
    return torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
