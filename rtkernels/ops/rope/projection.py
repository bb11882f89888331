"""From a layer's input to its queries and its cache, in one kernel where there are few tokens."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from rtkernels.ops.common.cache_argument import Cache, Caches, Scaling, updated
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.linear import Config, Linear, Problem, gemv, portable
from rtkernels.ops.rope.angles import Angles
from rtkernels.ops.rope.fused import QkNormRope
from rtkernels.runtime import A, Array, CacheOrA, Device, DType, Kernel, Launch, Op, Spec

MAX_FUSED_TOKENS = 32  # one tile holds them all
GEMV_VECTOR = 2  # the least, so that the blocks' shares are about equal
# The scales of any other cache depend on channels that other blocks compute.
FUSED_SCALINGS = (Scaling.none, Scaling.fixed, Scaling.per_channel)


def project_qkv(
    x: A | Quantized[A],
    weight: Array | Quantized,
    positions: Array,
    k_cache: CacheOrA,
    v_cache: CacheOrA,
    slots: Array,
    *,
    bias: Array | None = None,
    norm_weight: Array | None = None,
    norm_eps: float = 1e-6,
    out_dtype: object = None,
    batch_invariant: bool = False,
    constant_weight: bool = False,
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
    out: Array | None = None,
) -> tuple[A, CacheOrA, CacheOrA]:
    """`linear`, then `qk_norm_rope` of its result, with the same bits.

    A decode step's rope and cache write are the product's epilogue, and take no kernel of their
    own. docs/rope.md says when.

    Args:
        x: `[tokens, in_features]`, as for `linear`.
        weight: `[(heads + 2 * kv_heads) * head_dim, in_features]`: the rows of q, of k and of v.
        positions, k_cache, v_cache, slots: As for `qk_norm_rope`. The caches give `kv_heads` and
            `head_dim`.
        bias, norm_weight, norm_eps, out_dtype, batch_invariant, constant_weight: As for `linear`.
        q_weight, k_weight, eps, weight_offset: As for `qk_norm_rope`, like the angles' options.
        layout, layer: Of the caches, as for `write_kv_cache`. If `weight` has a leading axis of
            layers too, `layer` indexes it and `bias`, as for `linear`.
        out: Where to write q.

    Returns:
        q, `[tokens, heads, head_dim]`, and the two updated caches.

    Example:
        >>> x, weight = xp.ones((1, 3), "float16"), xp.ones((6, 3), "float16")
        >>> caches, ones = xp.zeros((2, 1, 2, 1, 2), "float16"), xp.asarray([1])
        >>> q, k_cache, v_cache = rk.project_qkv(
        ...     x, weight, ones, *caches, ones, inv_freq=xp.asarray([xp.pi])
        ... )
        >>> q.tolist(), v_cache.ravel().tolist()
        ([[[-3.0, -3.0]]], [0.0, 0.0, 3.0, 3.0])
    """
    q, keys, values, k_scales, v_scales = ProjectQkv.call(
        *(x, weight, positions, k_cache, v_cache, slots, bias, norm_weight, norm_eps, out_dtype),
        *(batch_invariant, constant_weight, q_weight, k_weight, eps, weight_offset, cos_sin),
        *(inv_freq, magnitude, interleaved, table_offsets, sections, interleaved_sections),
        *(layout, layer, out),
    )
    return q, updated(k_cache, keys, k_scales), updated(v_cache, values, v_scales)


class ProjectQkv(Op):
    x: Spec | Quantized
    weight: Spec | Quantized
    positions: Spec
    k_cache: Cache
    v_cache: Cache
    slots: Spec
    bias: Spec | None
    norm_weight: Spec | None
    norm_eps: float
    out_dtype: DType | None
    batch_invariant: bool
    constant_weight: bool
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
    out: Spec | None

    def check(self) -> tuple[Spec | None, ...]:
        q, _, _, *caches = self._rope(self._linear().check()).check()
        return q, *caches

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        yield from Angles.of(self).index_ranges()
        yield from self._caches().index_ranges()
        yield from self._linear().index_ranges()

    def _caches(self) -> Caches:
        return Caches(self.k_cache, self.v_cache, self.slots, self.layout, self.layer)

    def _linear(self) -> Linear:
        dtype = self.out_dtype or (self.out and self.out.dtype)
        layer = self.layer if len(self.weight.shape) == 3 else None
        own = dict(activation=None, gated=False, out_dtype=dtype, out=None, layer=layer)
        return self._part(Linear, **own)

    def _rope(self, product: Spec) -> QkNormRope:
        if len(product.shape) != 2:
            raise ValueError(f"x has shape {list(self.x.shape)}; expected [tokens, in_features]")
        (tokens, features), (cache, _) = product.shape, self._caches().check()
        heads = cache.head_dim and features // cache.head_dim
        if heads * cache.head_dim != features or heads < 2 * cache.kv_heads:
            raise ValueError(
                f"weight has {features} rows; expected (heads + 2 x {cache.kv_heads}) x"
                f" {cache.head_dim}, by the shape of k_cache"
            )
        qkv = product.view((tokens, heads, cache.head_dim), (features, cache.head_dim, 1))
        return self._part(QkNormRope, qkv=qkv, kv_heads=None, out=(self.out, None))

    def _part(self, op: type[Any], **own: object) -> Any:
        """One of the two ops, with this one's fields of the same names."""
        names = [field.name for field in dataclasses.fields(op) if hasattr(self, field.name)]
        return op(**{name: getattr(self, name) for name in names} | own)

    def plan(self, results: tuple[Any, ...], device: Device) -> Iterator[Launch]:
        linear, q = self._linear(), results[0]
        product = linear.check()
        if 0 in product.shape:
            return
        earlier, problem, config = linear.product(product, device)
        yield from earlier
        if launch := self._fused(problem, config, q, device):
            yield launch
        else:
            yield from config.launches(problem, device)
            yield from self._rope(product).plan((q, None, None), device)

    def _fused(self, problem: Problem, tiles: Config, q: Spec, device: Device) -> Launch | None:
        tokens, heads, head_dim = q.shape
        if tokens > MAX_FUSED_TOKENS or self.q_weight or self.k_weight:
            return None
        if not isinstance(tiles, gemv.Strips | portable.Tiles):
            return None
        if isinstance(tiles, portable.Tiles) and tiles.splits > 1:
            return None
        caches, angles = self._caches(), Angles.of(self)
        keys, values = caches.side(self.k_cache), caches.side(self.v_cache)
        vector = angles.vector_size(q, keys.elements, values.elements)
        if vector == 1 or head_dim % (2 * vector):  # a thread stores whole bytes, of whole pairs
            return None
        if keys.scaling not in FUSED_SCALINGS or values.scaling not in FUSED_SCALINGS:
            return None
        if isinstance(tiles, gemv.Strips):
            file, vector = "rope/sm90/gemv_qkv.cu", GEMV_VECTOR
            constants, grid, params = tiles.launch_parts(problem, device, 2 * vector)
        else:
            file = "rope/project_qkv.cu"
            constants, grid, params = tiles.launch_parts(problem, device)
        constants.update(
            angles.constants(),
            KCode=keys.code,
            VCode=values.code,
            K_SCALING=keys.scaling,
            V_SCALING=values.scaling,
            HEAD_DIM=head_dim,
            Q_HEADS=heads,
            KV_HEADS=(problem.features // head_dim - heads) // 2,
            VECTOR=vector,
            OUT_VECTOR=2 * vector,
        )
        params["problem"].update(out=None)
        places = dict(q=q, keys=keys.params(), values=values.params(), slots=caches.slot_params())
        params.update(heads=dict(places, angles=angles.params()))
        return Launch(Kernel(file, **constants), grid=grid, params=params)
