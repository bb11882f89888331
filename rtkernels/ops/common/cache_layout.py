"""How every op on a paged cache reads its `layout=` and `layer=`, and checks its shape."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from rtkernels.ops.common.views import with_leading_axes
from rtkernels.runtime import INDICES, DType, Spec


class CacheLayout(enum.StrEnum):
    """The axes of one page: tokens (N), heads (H) and channels (D)."""

    NHD = "NHD"
    HND = "HND"


class CacheShape(NamedTuple):
    """A cache's sizes, whatever its layout."""

    layers: int
    pages: int
    page_size: int
    kv_heads: int
    head_dim: int


def check_cache(
    cache: Spec,
    layout: CacheLayout,
    layer: Spec | int | None,
    *,
    dtype: str | Sequence[str] | None = None,
    **sizes: int,
) -> CacheShape:
    """Raise unless a cache has this dtype and these `sizes`, named as in `CacheShape`."""
    page = ("page_size", "kv_heads") if layout is CacheLayout.NHD else ("kv_heads", "page_size")
    axes = (*(() if layer is None else ("layers",)), "pages", *page, "head_dim")
    cache.require(dtype, [sizes.get(axis, axis) for axis in axes])
    shape = CacheShape(**{"layers": 1, **dict(zip(axes, cache.shape, strict=True))})
    check_layer(cache, layer)
    return shape


def check_layer(cache: Spec, layer: Spec | int | None) -> None:
    """Raise unless `layer` is None or can index the first axis of `cache`."""
    if isinstance(layer, Spec):
        layer.require(INDICES, (1,) if layer.ndim else ())
    elif layer is not None and not 0 <= layer < cache.shape[0]:
        raise ValueError(f"layer is {layer}; {cache.name} has the layers 0 to {cache.shape[0] - 1}")


def check_kv_caches(
    k_cache: Spec,
    v_cache: Spec,
    layout: CacheLayout,
    layer: Spec | int | None,
    *,
    dtype: str | Sequence[str] | None = None,
    **sizes: int,
) -> tuple[CacheShape, CacheShape]:
    """`check_cache` for keys, and for values that differ from them in `head_dim` at most."""
    keys = check_cache(k_cache, layout, layer, dtype=dtype, **sizes)
    shared = {axis: size for axis, size in keys._asdict().items() if axis != "head_dim"}
    return keys, check_cache(v_cache, layout, layer, dtype=k_cache.dtype, **shared)


def cache_rows(cache: Spec, layout: CacheLayout) -> Spec:
    """A checked cache as `[layers, pages, page_size, kv_heads, head_dim]`, for a `Rows` field."""
    cache = with_leading_axes(cache, 5)
    return cache if layout is CacheLayout.NHD else cache.permute(0, 1, 3, 2, 4)


def layer_range(cache: Spec, layer: Spec | int | None) -> list[tuple[Spec, int, int]]:
    """The entry of `Op.index_ranges` for a layer that lives on the device."""
    return [(layer, 0, cache.shape[0] - 1)] if isinstance(layer, Spec) else []


def zero_points(zeros: Spec | None) -> dict[str, Spec | None]:
    """The fields of kv_cache/zero_points.cuh's `ZeroPoints`, from a view with a cache's axes."""
    are_floats = zeros is not None and zeros.dtype == DType.float32
    return dict(integers=None if are_floats else zeros, floats=zeros if are_floats else None)
