"""FlashInfer's layouts of keys and values, as the public ops take them."""

from typing import Any, TypeAlias

from torch import Tensor

from rtkernels.compat._refusals import refuse

PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]


def check_layout(kv_layout: str) -> str:
    if kv_layout not in ("NHD", "HND"):
        raise KeyError(f"kv_layout is {kv_layout!r}; expected NHD or HND")
    return kv_layout


def tokens_first(x: Tensor, kv_layout: str) -> Tensor:
    """Keys or values, or pages of them, in the NHD layout."""
    return x if check_layout(kv_layout) == "NHD" else x.transpose(-3, -2)


def split_cache(cache: PagedCache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """The K and V caches, each in NHD. One may serve as both, and pages of 1 lack that axis."""
    halves = cache.unbind(1) if isinstance(cache, Tensor) else cache
    k, v = halves[0], halves[-1]
    if k.ndim == 3:
        return k.unsqueeze(1), v.unsqueeze(1)
    return tokens_first(k, kv_layout), tokens_first(v, kv_layout)


def refuse_fp4_cache(kv_cache_sf: Any) -> None:
    if kv_cache_sf is not None:
        refuse("flashinfer.*", "kv_cache_sf, for NVFP4 caches", "keep the cache in FP8")
