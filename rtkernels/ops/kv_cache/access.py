"""Writing to a paged KV cache, and reading it back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rtkernels.ops.common.cache_argument import Cache, Caches, updated
from rtkernels.ops.common.cache_groups import GROUP_CHANNELS
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.ranges import MAX_INT32
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.runtime import (
    FLOATS,
    INDICES,
    A,
    Array,
    Device,
    DType,
    Kernel,
    Launch,
    Op,
    Spec,
    Updated,
)
from rtkernels.runtime.spec import one_of

THREADS = 128
THREAD_VECTORS = 2  # at least, where a head has as many
MAX_HEADS = MAX_INT32  # of all tokens together


def write_kv_cache(
    k: Array,
    v: Array,
    k_cache: Updated,
    v_cache: Updated,
    slots: Array,
    *,
    layout: str = "NHD",
    layer: int | Array | None = None,
) -> tuple[Updated, Updated]:
    """Copy each token's keys and values to its slot of a paged cache, in place.

    The caches may both be `Quantized`, with e4m3, e5m2, int8 or int4 codes and float32 scales.
    Scales for each token and head, a block of `(1, -1)`, are computed and written with the codes.
    Scales that all pages and tokens share (per tensor, layer, head or channel) are only read, and
    may have zero points, int8 or float32. Caches may also be `rk.NVFP4`, with heads of a multiple
    of 16: their scales are written, and one `global_scale` each, if any, is read. In every case
    the codes are those of `quantize`.

    Args:
        k: `[tokens, kv_heads, head_dim]`; float16, bfloat16 or float32. `head_dim` is at most 4096.
        v: Like `k`; its `head_dim` may differ.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, in the dtype of `k` or quantized. It
            has fewer than 2**31 slots.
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


def gather_kv_cache(
    k_cache: A | Quantized[A],
    v_cache: Array | Quantized,
    slots: Array,
    *,
    layout: str = "NHD",
    layer: int | Array | None = None,
    dtype: Any = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[A, A]:
    """The keys and values in some slots of a paged cache, dequantized: `write_kv_cache` undone.

    For whole requests, packed as `attention` takes them, pass `cu_seqlens_k` to `token_positions`
    and its results to `kv_slots`.

    Args:
        k_cache, v_cache, layout, layer: As for `write_kv_cache`.
        slots: `[tokens]`. A slot that is negative, or past the end, gives zeros.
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
        return _launches("kv_cache/write_kv_cache.cu", self, (self.k, self.v))

    def plan_keys(self) -> Iterator[Launch]:
        """For a cache without values."""
        return _launches("kv_cache/write_kv_cache.cu", self, (self.k,))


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
        return _launches("kv_cache/gather_kv_cache.cu", self, results)


def _launches(
    file: str, op: WriteKvCache | GatherKvCache, tokens: Sequence[Spec]
) -> Iterator[Launch]:
    """Of a kernel on kv_cache/heads.cuh: one for both sides, unless their formats differ."""
    caches, kv_heads = _caches_of(op), tokens[0].shape[1]
    stored = [caches.side(cache) for cache in (op.k_cache, op.v_cache)[: len(tokens)]]
    if op.slots.size * kv_heads > MAX_HEADS:
        raise ValueError(f"slots has {op.slots.size} tokens; the limit is {MAX_HEADS // kv_heads}")
    head_dims = [heads.shape[-1] for heads in tokens]
    vector = vector_size(math.gcd(*head_dims), *tokens, *[side.elements for side in stored])
    row_threads = min(next_power_of_2(ceil_div(max(head_dims), vector * THREAD_VECTORS)), WARP_SIZE)
    if any(side.groups.scales for side in stored):
        row_threads = max(row_threads, GROUP_CHANNELS // vector)  # the lanes that share a scale

    sides_by_kernel: dict[Kernel, list[tuple[object, object]]] = {}
    for cache, heads in zip(stored, tokens, strict=True):
        own_vector = max(vector, 2) if cache.has_nibbles else vector  # a whole byte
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
        sides_by_kernel.setdefault(kernel, []).append((side, cache.groups._asdict()))

    blocks = ceil_div(op.slots.size * kv_heads, THREADS // row_threads)
    for kernel, pairs in sides_by_kernel.items():
        sides, groups = zip(*pairs, strict=True)
        params = dict(
            sides=(sides[0], sides[-1]),
            slots=caches.slot_params(),
            num_tokens=op.slots.size,
            kv_heads=kv_heads,
            groups=(groups[0], groups[-1]),
        )
        yield Launch(kernel, grid=(blocks, len(sides)), params=params)
