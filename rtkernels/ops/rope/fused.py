"""QK-norm, RoPE and the cache write, between a QKV projection and attention, in one kernel."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rtkernels.ops.common.cache_argument import NO_SLOTS, Cache, Caches, CacheSide, Scaling, updated
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.ranges import MAX_INT32
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2
from rtkernels.ops.kv_cache import WriteKvCache
from rtkernels.ops.norm import check_factors
from rtkernels.ops.rope.angles import Angles
from rtkernels.runtime import FLOATS, A, Array, CacheOrA, Device, Kernel, Launch, Op, Spec

THREADS = 128
MAX_HEAD_DIM = 1024
MAX_HEADS = MAX_INT32  # of all tokens together

Parts: TypeAlias = tuple[Spec, Spec, Spec | None]


def qk_norm_rope(
    qkv: A | tuple[A, A, A | None],
    positions: Array,
    k_cache: CacheOrA | None = None,
    v_cache: CacheOrA | None = None,
    slots: Array | None = None,
    *,
    kv_heads: int | None = None,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    cos_sin: Array | None = None,
    inv_freq: Array | None = None,
    magnitude: float = 1.0,
    interleaved: bool = False,
    table_offsets: Array | None = None,
    sections: Sequence[int] | None = None,
    interleaved_sections: bool = False,
    layout: str = "NHD",
    layer: int | Array | None = None,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[A, CacheOrA, CacheOrA]:
    """Split a projection into q, k and v, then `rmsnorm` of each head, `rope` and `write_kv_cache`.

    It takes one kernel, and rounds q and k once, after the rotation.

    Args:
        qkv: `[tokens, heads + 2 * kv_heads, head_dim]`; float16, bfloat16 or float32. Or the three
            parts, each `[tokens, its heads, head_dim]` with any strides; without caches, v may be
            None. `head_dim` is at most 1024.
        positions: As for `rope`, and so are `cos_sin`, `inv_freq` and its other options.
        k_cache: As for `write_kv_cache`, so it may be `Quantized`. Give both caches and `slots`,
            or none of them.
        v_cache: Likewise.
        slots: Likewise.
        kv_heads: Needed only to split `qkv` where there are no caches.
        q_weight: `[head_dim]`, in any of those dtypes. None leaves q's norm out.
        k_weight: The same for k, in the same dtype.
        eps, weight_offset: As for `rmsnorm`.
        layout, layer: As for `write_kv_cache`.
        out: Where to write q and k; either may be None. An array for k gets the keys beside the
            cache. If `qkv` is `(q, k, v)`, then `(q, k)` works in place.

    Returns:
        q, and the two updated caches. Without caches: q, k and a dense copy of v.

    Example:
        >>> qkv, caches = xp.ones((1, 4, 2), "float32"), xp.zeros((2, 1, 2, 1, 2), "float32")
        >>> positions, slots, half_turn = xp.asarray([1]), xp.asarray([1]), xp.asarray([xp.pi])
        >>> q, k_cache, v_cache = rk.qk_norm_rope(
        ...     qkv, positions, *caches, slots, k_weight=3 * qkv[0, 0], inv_freq=half_turn
        ... )
        >>> q.shape, k_cache.ravel().round(3).tolist()
        ((1, 2, 2), [0.0, 0.0, -3.0, -3.0])
    """
    q, k, v, keys, values, k_scales, v_scales = QkNormRope.call(
        *(qkv, positions, k_cache, v_cache, slots, kv_heads, q_weight, k_weight, eps),
        *(weight_offset, cos_sin, inv_freq, magnitude, interleaved, table_offsets, sections),
        *(interleaved_sections, layout, layer, out),
    )
    if k_cache is None:
        return q, k, v
    return q, updated(k_cache, keys, k_scales), updated(v_cache, values, v_scales)


class QkNormRope(Op):
    qkv: Spec | tuple[Spec, Spec, Spec | None]
    positions: Spec
    k_cache: Cache | None
    v_cache: Cache | None
    slots: Spec | None
    kv_heads: int | None
    q_weight: Spec | None
    k_weight: Spec | None
    eps: float
    weight_offset: float
    cos_sin: Spec | None
    inv_freq: Spec | None
    magnitude: float
    interleaved: bool
    table_offsets: Spec | None
    sections: tuple[int, ...] | None
    interleaved_sections: bool
    layout: CacheLayout
    layer: Spec | int | None
    out: tuple[Spec | None, Spec | None] | None

    in_place = {"out[0]": "qkv[0]", "out[1]": "qkv[1]"}

    def check(self) -> tuple[Spec | None, ...]:
        caches = self._caches()
        q, k, v = self._check_parts(caches)
        tokens, _, head_dim = q.shape
        Angles.of(self).check(tokens, head_dim)
        check_factors(head_dim, self.eps, self.weight_offset, self.q_weight, self.k_weight)
        q_out, k_out = self.out or (None, None)
        q_out = Spec.result(q.shape, q.dtype, q_out)
        if caches is None:
            return q_out, Spec.result(k.shape, k.dtype, k_out), v, None, None, None, None
        if v is None:
            raise TypeError("qkv[2] is None; with caches, expected an array")
        return q_out, k_out and k_out.require(k.dtype, k.shape), None, *caches.check_write(k, v)

    def _caches(self) -> Caches | None:
        if self.k_cache is not None and self.v_cache is not None and self.slots is not None:
            return Caches(self.k_cache, self.v_cache, self.slots, self.layout, self.layer)
        for name in ("k_cache", "v_cache", "slots", "layer"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} is given, which needs all of k_cache, v_cache and slots")
        return None

    def _check_parts(self, caches: Caches | None) -> Parts:
        """Gives new arrays like q, k and v."""
        first = self.qkv if isinstance(self.qkv, Spec) else self.qkv[0]
        tokens, heads, head_dim = first.require(FLOATS, ("tokens", "heads", "head_dim")).shape
        if head_dim > MAX_HEAD_DIM:
            raise ValueError(f"{first.name} has heads of {head_dim}; the limit is {MAX_HEAD_DIM}")
        if isinstance(self.qkv, Spec):
            kv_heads, has_v = self._kv_heads_within(heads, caches), True
            heads = heads - 2 * kv_heads
        else:
            _, k, v = self.qkv
            wanted = "kv_heads" if self.kv_heads is None else self.kv_heads
            kv_heads = k.require(first.dtype, (tokens, wanted, head_dim)).shape[1]
            has_v = bool(v and v.require(k.dtype, k.shape))
        q, k, v = (
            Spec((tokens, count, head_dim), first.dtype, name=name)
            for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        return q, k, v if has_v else None

    def _kv_heads_within(self, all_heads: int, caches: Caches | None) -> int:
        kv_heads = self.kv_heads
        if kv_heads is None:
            if caches is None:
                raise ValueError("kv_heads is None; without caches, it is needed to split qkv")
            kv_heads = caches.check()[0].kv_heads
        if not 0 <= 2 * kv_heads <= all_heads:
            raise ValueError(
                f"qkv has {all_heads} heads, which cannot hold 2 x {kv_heads} kv_heads"
            )
        return kv_heads

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        yield from Angles.of(self).index_ranges()
        if caches := self._caches():
            yield from caches.index_ranges()

    def _parts(self, heads: int) -> Parts:
        if not isinstance(self.qkv, Spec):
            return self.qkv
        tokens, all_heads, head_dim = self.qkv.shape
        kv_heads, strides = (all_heads - heads) // 2, self.qkv.strides
        q, k, v = (
            self.qkv.view((tokens, count, head_dim), strides, start * strides[1])
            for start, count in [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
        )
        return q, k, v

    def plan(self, results: tuple[Any, ...], device: Device) -> Iterator[Launch]:
        return self._launches(self._parts(results[0].shape[1]), results[:3], self._caches(), device)

    def _launches(
        self, inputs: Parts, outputs: Sequence[Spec | None], caches: Caches | None, device: Device
    ) -> Iterator[Launch]:
        angles = Angles.of(self)
        weights = (self.q_weight, self.k_weight, None)
        q, counts = inputs[0], [part.shape[1] if part else 0 for part in inputs]
        tokens, _, head_dim = q.shape
        if tokens * sum(counts) > MAX_HEADS:
            raise ValueError(f"qkv has {tokens} tokens; the limit is {MAX_HEADS // sum(counts)}")
        stored = [CacheSide(None, None, q.dtype, Scaling.none)] * 3
        if caches is not None:
            stored[1:] = caches.side(caches.k_cache), caches.side(caches.v_cache)
        pools = [side.elements for side in stored]
        vector = angles.vector_size(*inputs, *outputs, *weights, *pools)
        _, k, v = inputs
        splits_bytes = vector == 1 and any(side.has_nibbles for side in stored)
        if caches and v and (splits_bytes or any(side.groups.scales for side in stored)):
            # No lane would hold both codes of a byte, or no run of lanes a group, so the keys go
            # through memory.
            keys = outputs[1] or Spec(k.shape, k.dtype)
            yield from self._launches((q, k, None), (outputs[0], keys, None), None, device)
            yield from WriteKvCache(keys, v, *caches).plan(None, device)
            return
        lanes = ceil_div(head_dim, 2 * vector)
        row_threads = min(next_power_of_2(lanes), WARP_SIZE)
        thread_heads = choose_thread_heads(tokens, counts)
        kernel = Kernel(
            "rope/qk_norm_rope.cu",
            THREADS=THREADS,
            T=q.dtype,
            Weight=(self.q_weight or self.k_weight or q).dtype,
            KCode=stored[1].code,
            VCode=stored[2].code,
            K_SCALING=stored[1].scaling,
            V_SCALING=stored[2].scaling,
            HAS_NORM=any(weights),
            HAS_CACHE=caches is not None,
            HEAD_DIM=head_dim,
            Q_HEADS=counts[0],
            K_HEADS=counts[1],
            V_HEADS=counts[2],
            THREAD_HEADS=thread_heads,
            IS_MATRIX=True,
            ROW_THREADS=row_threads,
            VECTOR=vector,
            THREAD_VECTORS=2 * ceil_div(lanes, row_threads),
            **angles.constants(),
        )
        sides = zip(inputs, outputs, weights, stored, strict=True)
        params = dict(
            sides=[dict(input=x, output=y, weight=w, cache=c.params()) for x, y, w, c in sides],
            angles=angles.params(),
            slots=caches.slot_params() if caches else NO_SLOTS,
            num_tokens=tokens,
            eps=self.eps,
            weight_offset=self.weight_offset,
        )
        warps = ceil_div(tokens, WARP_SIZE // row_threads) * (sum(counts) // thread_heads)
        yield Launch(kernel, grid=ceil_div(warps, THREADS // WARP_SIZE), params=params)


def choose_thread_heads(tokens: int, counts: Sequence[int]) -> int:
    """Few tokens want many threads, and many want few reads of the table.

    With 48 heads on an H100, one a thread was quickest at 64 tokens, two at 256 and four at 1,024.
    """
    all_heads = tokens * sum(counts)
    most = 1 if all_heads <= 128 * 48 else 2 if all_heads <= 512 * 48 else 4
    return max(n for n in range(1, most + 1) if math.gcd(*counts) % n == 0)
