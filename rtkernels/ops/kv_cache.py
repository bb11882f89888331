"""Writing to a paged KV cache."""

import math
from collections.abc import Iterator

from rtkernels.ops.cache_layout import CacheLayout, cache_rows, check_kv_caches, layer_range
from rtkernels.ops.tiling import ceil_div, vector_size
from rtkernels.runtime import FLOATS, INDICES, Array, Device, Kernel, Launch, Op, Spec

THREADS = 128


def write_kv_cache(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    layout: str = "NHD",
    layer: int | Array | None = None,
) -> tuple[Array, Array]:
    """Copy each token's keys and values to its slot of a paged cache, in place.

    Args:
        k: `[tokens, kv_heads, head_dim]`; float16, bfloat16 or float32.
        v: Like `k`; its `head_dim` may differ.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, in the dtype of `k`.
        v_cache: The same for `v`.
        slots: `[tokens]`, int32 or int64: `page * page_size + position in the page`. A token whose
            slot is negative, or past the end, is skipped. No two tokens may share a slot.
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
    return WriteKvCache.call(k, v, k_cache, v_cache, slots, layout, layer)


class WriteKvCache(Op):
    k: Spec
    v: Spec
    k_cache: Spec
    v_cache: Spec
    slots: Spec
    layout: CacheLayout
    layer: Spec | int | None

    def check(self) -> tuple[Spec, Spec]:
        tokens, kv_heads, head_dim = self.k.require(
            FLOATS, ("tokens", "kv_heads", "head_dim")
        ).shape
        _, values = check_kv_caches(
            self.k_cache,
            self.v_cache,
            self.layout,
            self.layer,
            dtype=self.k.dtype,
            kv_heads=kv_heads,
            head_dim=head_dim,
        )
        self.v.require(self.k.dtype, (tokens, kv_heads, values.head_dim))
        self.slots.require(INDICES, (tokens,))
        return self.k_cache, self.v_cache

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        _, pages, page_size, _, _ = cache_rows(self.k_cache, self.layout).shape
        yield self.slots, None, pages * page_size - 1
        yield from layer_range(self.k_cache, self.layer)

    def plan(self, caches: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        k_cache, v_cache = (cache_rows(cache, self.layout) for cache in caches)
        layers, pages, page_size, kv_heads, k_dim = k_cache.shape
        tokens, _, v_dim = self.v.shape
        vector = vector_size(math.gcd(k_dim, v_dim), self.k, self.v, k_cache, v_cache)
        kernel = Kernel(
            "kvcache/write_kv_cache.cu",
            THREADS=THREADS,
            T=self.k.dtype,
            K_DIM=k_dim,
            V_DIM=v_dim,
            VECTOR=vector,
        )
        params = dict(
            k=self.k,
            v=self.v,
            k_cache=k_cache,
            v_cache=v_cache,
            slots=self.slots,
            layer=self.layer,
            num_slots=pages * page_size,
            num_layers=layers,
            page_size=page_size,
            kv_heads=kv_heads,
        )
        token_blocks = ceil_div(kv_heads * max(k_dim, v_dim) // vector, THREADS)
        yield Launch(kernel, grid=(tokens, token_blocks), params=params)
