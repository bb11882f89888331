"""NVFP4 keys and values: how they are checked, and their scales as kv_cache/groups.cuh has them."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from rtkernels.ops.common.formats import NVFP4, Element, Quantized
from rtkernels.ops.common.quantized_argument import scale_grid
from rtkernels.runtime import Spec

GROUP_CHANNELS = 16


def has_groups(cache: Spec | Quantized) -> TypeGuard[Quantized]:
    return isinstance(cache, Quantized) and cache.format.element == Element.e2m1


def check_groups(cache: Quantized, name: str) -> None:
    """After `check_quantized`, for e2m1 codes."""
    if cache.format != NVFP4:
        raise ValueError(f"{name} has the format {cache.format}; for e2m1 codes, expected rk.NVFP4")
    if (width := cache.shape[-1]) % GROUP_CHANNELS:
        raise ValueError(f"{name} has heads of {width}; NVFP4 needs a multiple of {GROUP_CHANNELS}")
    if isinstance(scale := cache.global_scale, Spec) and scale.shape not in ((), (1,)):
        raise ValueError(f"{name}.global_scale has shape {list(scale.shape)}; expected one value")


class Groups(NamedTuple):
    """The defaults are for keys or values in any other format."""

    scales: Spec | None = None
    global_scale: Spec | float = 1.0

    @staticmethod
    def of(cache: Spec | Quantized, as_rows: Callable[[Spec], Spec]) -> "Groups":
        if not has_groups(cache):
            return Groups()
        scale = cache.global_scale
        return Groups(as_rows(scale_grid(cache)), 1.0 if scale is None else scale)
