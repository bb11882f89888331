"""FlashInfer's layouts of keys and values, as the public ops take them."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import FP8_FORMATS, with_scales

PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]


def check_layout(kv_layout: str) -> str:
    if kv_layout not in ("NHD", "HND"):
        raise KeyError(f"kv_layout is {kv_layout!r}; expected NHD or HND")
    return kv_layout


def tokens_first(x: Tensor, kv_layout: str) -> Tensor:
    """Keys or values, or pages of them, in the NHD layout."""
    return x if check_layout(kv_layout) == "NHD" else x.transpose(-3, -2)


def _halves(cache: PagedCache) -> tuple[Tensor, ...]:
    return cache.unbind(1) if isinstance(cache, Tensor) else cache


def split_cache(cache: PagedCache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """The K and V caches, each in NHD. One may serve as both, and pages of 1 lack that axis."""
    halves = _halves(cache)
    k, v = halves[0], halves[-1]
    if k.ndim == 3:
        return k.unsqueeze(1), v.unsqueeze(1)
    return tokens_first(k, kv_layout), tokens_first(v, kv_layout)


def scaled_caches(cache: PagedCache, scales: Any, kv_layout: str) -> tuple[Any, ...]:
    """`scales` are NVFP4's, laid out like the cache, or for FP8 a float32 for each head's token."""
    halves = split_cache(cache, kv_layout)
    if scales is None:
        return tuple(map(with_scales, halves))
    if halves[0].dtype in FP8_FORMATS:
        format = rk.Format(FP8_FORMATS[halves[0].dtype].element, (1, -1))
        scales = tuple(half[..., None] for half in scales)
    else:
        format = rk.NVFP4
        scales = tuple(half.view(torch.float8_e4m3fn) for half in _halves(scales))
    return tuple(map(rk.Quantized, halves, split_cache(scales, kv_layout), [format] * 2))


def refuse_swizzled_scales(kv_cache_sf: Any) -> None:
    if kv_cache_sf is not None:
        refuse(
            "flashinfer.*", "kv_cache_sf with TensorRT-LLM's kernels", "use a wrapper's fa2 backend"
        )
