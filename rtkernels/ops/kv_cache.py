"""Writing to a paged KV cache, and reading it back."""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from rtkernels.ops.cache_layout import (
    CacheLayout,
    CacheShape,
    cache_rows,
    check_kv_caches,
    layer_range,
    zero_points,
)
from rtkernels.ops.formats import WHOLE, Element, Quantized
from rtkernels.ops.quantized_argument import (
    ZERO_DTYPES,
    block_of,
    check_quantized,
    scale_grid,
    zero_grid,
)
from rtkernels.ops.ranges import MAX_INT32
from rtkernels.ops.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.runtime import FLOATS, INDICES, Array, Device, DType, Kernel, Launch, Op, Spec
from rtkernels.runtime.spec import one_of

THREADS = 128
THREAD_VECTORS = 2  # at least, where a head has as many
MAX_HEAD_DIM = 4096
MAX_HEADS = MAX_INT32  # of all tokens together
ELEMENTS = (Element.e4m3, Element.e5m2, Element.int8, Element.int4)

Cache: TypeAlias = Spec | Quantized


def write_kv_cache(
    k: Array,
    v: Array,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    slots: Array,
    *,
    layout: str = "NHD",
    layer: int | Array | None = None,
) -> tuple[Any, Any]:
    """Copy each token's keys and values to its slot of a paged cache, in place.

    The caches may both be `Quantized`, with e4m3, e5m2, int8 or int4 codes and float32 scales.
    Scales for each token and head, a block of `(1, -1)`, are computed and written with the codes.
    Scales that all pages and tokens share (per tensor, layer, head or channel) are only read, and
    may have zero points, int8 or float32. Either way the codes are those of `quantize`.

    Args:
        k: `[tokens, kv_heads, head_dim]`; float16, bfloat16 or float32. `head_dim` is at most 4096.
        v: Like `k`; its `head_dim` may differ.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, in the dtype of `k` or quantized.
        v_cache: The same for `v`.
        slots: `[tokens]`, int32 or int64: `page * page_size + position in the page`, as from
            `kv_slots`. A token whose slot is negative, or past the end, is skipped. No two tokens
            may share a slot.
        layout: "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.
        layer: An int or a device scalar. The caches then have a leading axis that it indexes.

    Returns:
        The updated caches.

    Example:
        >>> k, slots = xp.ones((2, 1, 4), "float32"), xp.asarray([2, -1])
        >>> k_cache, v_cache = xp.zeros((2, 2, 2, 1, 4), "float32")
        >>> k_cache, v_cache = rk.write_kv_cache(k, k, k_cache, v_cache, slots)
        >>> k_cache[:, :, 0, 0].tolist()
        [[0.0, 0.0], [1.0, 0.0]]
    """
    keys, values, k_scales, v_scales = WriteKvCache.call(
        k, v, k_cache, v_cache, slots, layout, layer
    )
    return updated(k_cache, keys, k_scales), updated(v_cache, values, v_scales)


def updated(cache: Array | Quantized, values: Array, scales: Array | None) -> Array | Quantized:
    if not isinstance(cache, Quantized):
        return values
    scales = cache.scales if scales is None else scales
    if values is cache.values and scales is cache.scales:
        return cache
    return Quantized(values, scales, cache.format, zeros=cache.zeros)


def gather_kv_cache(
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    slots: Array,
    *,
    layout: str = "NHD",
    layer: int | Array | None = None,
    dtype: Any = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """The keys and values in some slots of a paged cache, dequantized: `write_kv_cache` undone.

    For whole requests, packed as `attention` takes them, pass `cu_seqlens_k` to `token_positions`
    and its results to `kv_slots`.

    Args:
        k_cache: As for `write_kv_cache`.
        v_cache: Likewise.
        slots: `[tokens]`. A slot that is negative, or past the end, gives zeros.
        layout: As for `write_kv_cache`.
        layer: Likewise.
        dtype: Of the results, which quantized caches need unless there is `out`.
        out: Where to write the two results.

    Returns:
        The keys and the values, each `[tokens, kv_heads, head_dim]`.

    Example:
        >>> cache = xp.arange(4, dtype="float32").reshape(2, 2, 1, 1)
        >>> k, v = rk.gather_kv_cache(cache, cache, xp.asarray([3, -1, 1]))
        >>> k.ravel().tolist()
        [3.0, 0.0, 1.0]
    """
    return GatherKvCache.call(k_cache, v_cache, slots, layout, layer, dtype, out)


class Scaling(enum.Enum):
    """Which elements of a cache share a scale."""

    none = enum.auto()
    fixed = enum.auto()  # at least a head's channels, in all pages and tokens
    per_channel = enum.auto()  # all pages and tokens
    per_token = enum.auto()  # the channels of one head of one token


def _stored(cache: Cache) -> Spec:
    return cache if isinstance(cache, Spec) else cache.values


def _scaling(cache: Cache, layout: CacheLayout, name: str = "the cache") -> Scaling:
    if isinstance(cache, Spec):
        return Scaling.none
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
    if cache.global_scale is not None:
        raise ValueError(f"{name} has a global_scale; a cache takes none")
    cache.scales.require(DType.float32)
    return Spec(shape, DType.uint8, name=name)


class CacheSide(NamedTuple):
    """Keys or values as kvcache/cache_head.cuh takes them."""

    elements: Spec | None
    scales: Spec | None
    code: DType | Element
    scaling: Scaling
    zeros: Spec | None = None

    def params(self) -> dict[str, object]:
        return dict(elements=self.elements, scales=self.scales, zeros=zero_points(self.zeros))


NO_SLOTS = dict(of_token=None, layer=None, count=0, num_layers=0, page_size=1)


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
        return _stored(self.k_cache), _stored(self.v_cache), k_scales, v_scales

    def _written_scales(self, cache: Cache) -> Spec | None:
        if isinstance(cache, Quantized) and _scaling(cache, self.layout) is Scaling.per_token:
            return cache.scales
        return None

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        yield self.slots, None, self.slot_params()["count"] - 1
        yield from layer_range(_stored(self.k_cache), self.layer)

    def side(self, cache: Cache) -> CacheSide:
        elements, scaling = cache_rows(_stored(cache), self.layout), _scaling(cache, self.layout)
        if isinstance(cache, Spec):
            return CacheSide(elements, None, cache.dtype, scaling)
        scales = cache_rows(scale_grid(cache), self.layout)
        zeros = zero_grid(cache)
        zeros = zeros and cache_rows(zeros, self.layout)
        return CacheSide(elements, scales, Element(cache.format.element), scaling, zeros)

    def slot_params(self) -> dict[str, Any]:
        layers, pages, page_size, _, _ = cache_rows(_stored(self.k_cache), self.layout).shape
        sizes = dict(count=pages * page_size, num_layers=layers, page_size=page_size)
        return dict(sizes, of_token=self.slots, layer=self.layer)


def _caches_of(op: "WriteKvCache | GatherKvCache") -> Caches:
    return Caches(op.k_cache, op.v_cache, op.slots, op.layout, op.layer)


class WriteKvCache(Op):
    k: Spec
    v: Spec
    k_cache: Cache
    v_cache: Cache
    slots: Spec
    layout: CacheLayout
    layer: Spec | int | None

    def check(self) -> tuple[Spec, Spec, Spec | None, Spec | None]:
        return _caches_of(self).check_write(self.k, self.v)

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        return _caches_of(self).index_ranges()

    def plan(self, results: object, device: Device) -> Iterator[Launch]:
        return _launches("kvcache/write_kv_cache.cu", self, (self.k, self.v))

    def plan_keys(self) -> Iterator[Launch]:
        """For a cache without values."""
        return _launches("kvcache/write_kv_cache.cu", self, (self.k,))


class GatherKvCache(Op):
    k_cache: Cache
    v_cache: Cache
    slots: Spec
    layout: CacheLayout
    layer: Spec | int | None
    dtype: DType | None
    out: tuple[Spec, Spec] | None

    def check(self) -> tuple[Spec, ...]:
        shapes = _caches_of(self).check()
        (tokens,) = self.slots.require(INDICES, ("tokens",)).shape
        dtypes = (self.k_cache.dtype,) if isinstance(self.k_cache, Spec) else FLOATS
        if self.out is not None:
            dtypes = (self.out[0].require(dtypes).dtype,)
        if self.dtype not in dtypes and (self.dtype is not None or len(dtypes) > 1):
            raise TypeError(f"dtype is {self.dtype}; expected {one_of(dtypes)}")
        return tuple(
            Spec.result((tokens, shape.kv_heads, shape.head_dim), self.dtype or dtypes[0], out)
            for shape, out in zip(shapes, self.out or (None, None), strict=True)
        )

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        return _caches_of(self).index_ranges()

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        return _launches("kvcache/gather_kv_cache.cu", self, results)


def _launches(
    file: str, op: WriteKvCache | GatherKvCache, tokens: Sequence[Spec]
) -> Iterator[Launch]:
    """Of a kernel on kvcache/heads.cuh: one for both sides, unless their formats differ."""
    caches, kv_heads = _caches_of(op), tokens[0].shape[1]
    stored = [caches.side(cache) for cache in (op.k_cache, op.v_cache)[: len(tokens)]]
    if op.slots.size * kv_heads > MAX_HEADS:
        raise ValueError(f"slots has {op.slots.size} tokens; the limit is {MAX_HEADS // kv_heads}")
    head_dims = [heads.shape[-1] for heads in tokens]
    vector = vector_size(math.gcd(*head_dims), *tokens, *[side.elements for side in stored])
    row_threads = min(next_power_of_2(ceil_div(max(head_dims), vector * THREAD_VECTORS)), WARP_SIZE)

    sides_by_kernel: dict[Kernel, list[object]] = {}
    for cache, heads in zip(stored, tokens, strict=True):
        own_vector = max(vector, 2) if cache.code is Element.int4 else vector  # a whole byte
        kernel = Kernel(
            file,
            THREADS=THREADS,
            T=heads.dtype,
            Code=cache.code,
            SCALING=cache.scaling,
            IS_MATRIX=True,
            ROW_THREADS=row_threads,
            VECTOR=own_vector,
            IS_ALIGNED=own_vector == vector,
            THREAD_VECTORS=ceil_div(max(head_dims), own_vector * row_threads),
        )
        side = dict(tokens=heads, cache=cache.params(), head_dim=heads.shape[-1])
        sides_by_kernel.setdefault(kernel, []).append(side)

    blocks = ceil_div(op.slots.size * kv_heads, THREADS // row_threads)
    for kernel, sides in sides_by_kernel.items():
        params = dict(
            sides=(sides[0], sides[-1]),
            slots=caches.slot_params(),
            num_tokens=op.slots.size,
            kv_heads=kv_heads,
        )
        yield Launch(kernel, grid=(blocks, len(sides)), params=params)
