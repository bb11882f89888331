"""How the ops on the slots of a KV cache check it, and hand it to their kernels."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from rtkernels.ops.common.cache_groups import Groups, check_groups, has_groups
from rtkernels.ops.common.cache_layout import (
    CacheLayout,
    CacheShape,
    cache_rows,
    check_kv_caches,
    layer_range,
    zero_points,
)
from rtkernels.ops.common.formats import WHOLE, Element, Quantized
from rtkernels.ops.common.quantized_argument import (
    ZERO_DTYPES,
    block_of,
    check_quantized,
    scale_grid,
    values_of,
    zero_grid,
)
from rtkernels.ops.common.ranges import MAX_INT32
from rtkernels.ops.common.tiling import divisor
from rtkernels.runtime import FLOATS, INDICES, Array, DType, Spec

MAX_HEAD_DIM = 4096
MAX_SLOTS = MAX_INT32
ELEMENTS = (Element.e4m3, Element.e5m2, Element.int8, Element.int4, Element.e2m1)

Cache: TypeAlias = Spec | Quantized


class Scaling(enum.Enum):
    """Which elements of a cache share a scale."""

    none = enum.auto()
    fixed = enum.auto()  # at least a head's channels, in all pages and tokens
    per_channel = enum.auto()  # all pages and tokens
    per_token = enum.auto()  # the channels of one head of one token
    per_group = enum.auto()  # 16 of those channels: NVFP4


def _scaling(cache: Cache, layout: CacheLayout, name: str = "the cache") -> Scaling:
    if isinstance(cache, Spec):
        return Scaling.none
    if has_groups(cache):
        return Scaling.per_group
    *leading, channels = block = block_of(cache.format, len(cache.shape))
    pages, tokens = block[-4], block[-3 if layout is CacheLayout.NHD else -2]
    spans_head = channels == WHOLE or channels >= cache.shape[-1]
    if all(size == 1 for size in leading) and spans_head:
        if cache.zeros is not None:
            raise ValueError(f"{name} has zeros for each token; only fixed scales may have zeros")
        return Scaling.per_token
    is_fixed = pages == tokens == WHOLE and all(size in (1, WHOLE) for size in leading)
    if is_fixed and (spans_head or channels == 1):
        return Scaling.fixed if spans_head else Scaling.per_channel
    raise ValueError(
        f"{name} has blocks of {block}; expected a scale for each token and head, (1, -1), or -1"
        " along pages and tokens and 1 or -1 along the other axes"
    )


def _check_codes(cache: Cache, name: str) -> Spec:
    """Gives a stand-in for the cache, to check its shape and dtype on."""
    if isinstance(cache, Spec):
        return cache.require(FLOATS)
    shape = check_quantized(
        cache, name, elements=ELEMENTS, layouts=("plain",), zero_dtypes=ZERO_DTYPES
    )
    if has_groups(cache):
        check_groups(cache, name)
    elif cache.global_scale is not None:
        raise ValueError(f"{name} has a global_scale; a cache takes none, unless it is NVFP4")
    else:
        cache.scales.require(DType.float32)
    return Spec(shape, DType.uint8, name=name)


class CacheSide(NamedTuple):
    """Keys or values as kv_cache/slots.cuh takes them."""

    elements: Spec | None
    scales: Spec | None
    code: DType | Element
    scaling: Scaling
    zeros: Spec | None = None
    groups: Groups = Groups()

    @property
    def has_nibbles(self) -> bool:
        return self.code in (Element.int4, Element.e2m1)

    def params(self) -> dict[str, object]:
        return dict(elements=self.elements, scales=self.scales, zeros=zero_points(self.zeros))


NO_SLOTS = dict(of_token=None, layer=None, count=0, num_layers=0, page_size=divisor(1))


class Caches(NamedTuple):
    """The arguments that every op on the slots of both caches has."""

    k_cache: Cache
    v_cache: Cache
    slots: Spec
    layout: CacheLayout
    layer: Spec | int | None

    def check(self, **sizes: int) -> tuple[CacheShape, CacheShape]:
        if isinstance(self.k_cache, Spec) != isinstance(self.v_cache, Spec):
            raise TypeError(
                "only one of k_cache and v_cache is Quantized; expected both or neither"
            )
        caches = {"k_cache": self.k_cache, "v_cache": self.v_cache}
        keys, values = (_check_codes(cache, name) for name, cache in caches.items())
        shapes = check_kv_caches(keys, values, self.layout, self.layer, dtype=None, **sizes)
        for (name, cache), shape in zip(caches.items(), shapes, strict=True):
            _scaling(cache, self.layout, name)
            if shape.head_dim > MAX_HEAD_DIM:
                raise ValueError(
                    f"{name} has heads of {shape.head_dim}; the limit is {MAX_HEAD_DIM}"
                )
        return shapes

    def check_write(self, k: Spec, v: Spec) -> tuple[Spec, Spec, Spec | None, Spec | None]:
        """Gives the arrays that are written: both caches' elements, then their scales."""
        tokens, kv_heads, head_dim = k.require(FLOATS, ("tokens", "kv_heads", "head_dim")).shape
        if isinstance(self.k_cache, Spec):
            self.k_cache.require(k.dtype)
        _, values = self.check(kv_heads=kv_heads, head_dim=head_dim)
        v.require(k.dtype, (tokens, kv_heads, values.head_dim))
        self.slots.require(INDICES, (tokens,))
        k_scales, v_scales = map(self._written_scales, (self.k_cache, self.v_cache))
        return values_of(self.k_cache), values_of(self.v_cache), k_scales, v_scales

    def _written_scales(self, cache: Cache) -> Spec | None:
        is_written = _scaling(cache, self.layout) in (Scaling.per_token, Scaling.per_group)
        if isinstance(cache, Quantized) and is_written:
            return cache.scales
        return None

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        yield self.slots, None, self.slot_params()["count"] - 1
        yield from layer_range(values_of(self.k_cache), self.layer)

    def side(self, cache: Cache) -> CacheSide:
        elements, scaling = cache_rows(values_of(cache), self.layout), _scaling(cache, self.layout)
        if isinstance(cache, Spec):
            return CacheSide(elements, None, cache.dtype, scaling)
        if has_groups(cache):
            groups = Groups.of(cache, lambda scales: cache_rows(scales, self.layout))
            return CacheSide(elements, None, Element.e2m1, scaling, groups=groups)
        scales = cache_rows(scale_grid(cache), self.layout)
        zeros = zero_grid(cache)
        zeros = zeros and cache_rows(zeros, self.layout)
        return CacheSide(elements, scales, Element(cache.format.element), scaling, zeros)

    def slot_params(self) -> dict[str, Any]:
        layers, pages, page_size, _, _ = cache_rows(values_of(self.k_cache), self.layout).shape
        if pages * page_size > MAX_SLOTS:
            raise ValueError(f"k_cache has {pages * page_size} slots; the limit is {MAX_SLOTS}")
        sizes = dict(
            count=pages * page_size, num_layers=layers, page_size=divisor(max(page_size, 1))
        )
        return dict(sizes, of_token=self.slots, layer=self.layer)


def updated(cache: Array | Quantized, values: Array, scales: Array | None) -> Array:
    if not isinstance(cache, Quantized):
        return values
    scales = cache.scales if scales is None else scales
    if values is cache.values and scales is cache.scales:
        return cache
    return Quantized(
        values, scales, cache.format, zeros=cache.zeros, global_scale=cache.global_scale
    )
