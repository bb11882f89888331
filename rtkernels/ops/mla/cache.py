"""What comes before latent attention: writing its cache, and joining the two parts of a head."""

from collections.abc import Iterable, Iterator
from typing import Any, overload

from rtkernels.ops.attention import Operand, as_one_head, cache_as_one_head
from rtkernels.ops.common.cache_argument import updated
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.quantized_argument import values_of
from rtkernels.ops.common.tiling import ceil_div, vector_size
from rtkernels.ops.common.views import broadcast_to
from rtkernels.ops.kv_cache import WriteKvCache
from rtkernels.ops.mla.latent import PACKED_AND_SPLIT, check_latents, split_cache
from rtkernels.ops.mla.packed_rows import GROUP, GROUPS, PackedRows
from rtkernels.runtime import FLOATS, A, Array, Device, Kernel, Launch, Op, Spec, Updated

THREADS = 256
MAX_TOKEN_ELEMENTS = 2**23


# fmt: off
@overload
def write_mla_cache(latent: Array, pe: Array, cache: Updated, slots: Array, *,
    pe_cache: None = None, layer: int | Array = None) -> Updated: ...
@overload
def write_mla_cache(latent: Array, pe: Array, cache: Updated, slots: Array, *, pe_cache: A,
    layer: int | Array = None) -> tuple[Updated, A]: ...
# fmt: on
def write_mla_cache(
    latent: Array,
    pe: Array | None,
    cache: Array | Quantized,
    slots: Array,
    *,
    pe_cache: Array | None = None,
    layer: int | Array | None = None,
) -> Any:
    """`write_kv_cache` for the caches of `mla_attention` and `indexer_select`, which have no heads.

    Args:
        latent: `[tokens, latent_dim]`; float16, bfloat16 or float32.
        pe: `[tokens, pe_dim]`; None if `latent` is the whole row, as an indexer's keys are.
        cache: `[pages, page_size, latent_dim + pe_dim]`, or with `pe_cache` only the latents. The
            joined form may be `Quantized`: scales per token are computed and written, and scales
            per tensor, layer or channel are read. A row has at most 4096 elements. A uint8
            array gets the packed rows that `mla_attention` describes.
        slots: `[tokens]`. A token whose slot is negative, or past the end, is skipped.
        pe_cache: `[pages, page_size, pe_dim]`, if the rotary parts are kept apart.
        layer: An int or a device scalar. The caches then have a leading axis that it indexes.

    Returns:
        The updated cache, or with `pe_cache` both.

    Example:
        >>> latent, pe = xp.ones((1, 2), "float32"), xp.full((1, 1), 2, "float32")
        >>> rk.write_mla_cache(latent, pe, xp.zeros((1, 2, 3), "float32"), xp.asarray([1])).tolist()
        [[[0.0, 0.0, 0.0], [1.0, 1.0, 2.0]]]
    """
    values, scales, pe_values = WriteMlaCache.call(latent, pe, cache, slots, pe_cache, layer)
    return updated(cache, values, scales) if pe_cache is None else (values, pe_values)


def concat_heads(x: A, y: Array, *, out: Array | None = None) -> A:
    """Each head of `x` followed by that of `y`, or by the one that `y` has for all of them.

    Args:
        x: `[tokens, heads, x_dim]`; float16, bfloat16 or float32.
        y: `[tokens, heads or 1, y_dim]`, in the same dtype.
        out: Where to write the result, which has at most 2**23 elements for each token.

    Returns:
        `[tokens, heads, x_dim + y_dim]`.

    Example:
        >>> rk.concat_heads(xp.zeros((1, 2, 2), "float32"), xp.ones((1, 1, 1), "float32")).tolist()
        [[[0.0, 0.0, 1.0], [0.0, 0.0, 1.0]]]
    """
    return ConcatHeads.call(x, y, out)


class WriteMlaCache(Op):
    latent: Spec
    pe: Spec | None
    cache: Operand
    slots: Spec
    pe_cache: Spec | None
    layer: Spec | int | None

    def check(self) -> tuple[Spec, Spec | None, Spec | None]:
        tokens, _ = self.latent.require(FLOATS, ("tokens", "latent_dim")).shape
        if self.pe is not None:
            self.pe.require(self.latent.dtype, (tokens, "pe_dim"))
        elif self.pe_cache is not None:
            raise ValueError("pe is None, but there is a pe_cache to write it to")
        check_latents(self.cache)
        if self._packed() and self.pe_cache is not None:
            raise TypeError(PACKED_AND_SPLIT)
        *_, written_scales, _ = self._as_keys_and_values().check()
        scales = self.cache.scales if isinstance(self.cache, Quantized) and written_scales else None
        return values_of(self.cache), scales, self.pe_cache

    def _packed(self) -> PackedRows | None:
        pe_dim = self.pe.shape[1] if self.pe else 0
        return PackedRows.of(self.cache, self.latent.dtype, self.latent.shape[1], pe_dim)

    def _as_keys_and_values(self) -> WriteKvCache:
        """Where one scale covers both parts, both sides are the joined rows."""
        tokens, latent_dim = self.latent.shape
        pe_dim = self.pe.shape[1] if self.pe else 0
        packed = self._packed()
        cache = packed.stand_in() if packed else self.cache
        caches = split_cache(cache, self.pe_cache, self.layer, latent_dim, pe_dim)
        if self.pe is None:
            sides = (as_one_head(self.latent),) * 2
        elif self._writes_one_side():
            sides = (Spec((tokens, 1, latent_dim + pe_dim), self.latent.dtype),) * 2
        else:
            sides = as_one_head(self.pe), as_one_head(self.latent)
        if self._writes_one_side():
            caches = (cache_as_one_head(cache),) * 2
        return WriteKvCache(*sides, *caches, self.slots, CacheLayout.NHD, self.layer)

    def _writes_one_side(self) -> bool:
        return self.pe is None or isinstance(self.cache, Quantized)

    def index_ranges(self) -> Iterable[tuple[Spec, int | None, int]]:
        return self._as_keys_and_values().index_ranges()

    def plan(self, results: object, device: Device) -> Iterator[Launch]:
        if packed := self._packed():
            yield from self._plan_packed(packed)
            return
        write = self._as_keys_and_values()
        if not self._writes_one_side():
            yield from write.plan(results, device)
            return
        if self.pe is not None:
            parts = as_one_head(self.latent), as_one_head(self.pe)
            yield from ConcatHeads(*parts, None).plan(write.k, device)
        yield from write.plan_keys()

    def _plan_packed(self, packed: PackedRows) -> Iterator[Launch]:
        (tokens, _), (stride, step) = self.latent.shape, self.latent.strides
        groups = self.latent.view((tokens, GROUPS, GROUP), (stride, GROUP * step, step))
        parts: list[tuple[Spec, Operand]] = [(groups, packed.groups())]
        if self.pe is not None:
            parts.append((as_one_head(self.pe), packed.rotary()))
        for heads, cache in parts:
            where = self.slots, CacheLayout.NHD, self.layer
            yield from WriteKvCache(heads, heads, cache, cache, *where).plan_keys()


class ConcatHeads(Op):
    x: Spec
    y: Spec
    out: Spec | None

    def check(self) -> Spec:
        tokens, heads, x_dim = self.x.require(FLOATS, ("tokens", "heads", "x_dim")).shape
        _, y_heads, y_dim = self.y.require(self.x.dtype, (tokens, "heads", "y_dim")).shape
        if y_heads != heads and y_heads != 1:
            raise ValueError(f"y has {y_heads} heads; expected x's {heads}, or 1")
        if (size := heads * (x_dim + y_dim)) > MAX_TOKEN_ELEMENTS:
            raise ValueError(
                f"x and y have {size} elements a token; the limit is {MAX_TOKEN_ELEMENTS}"
            )
        return Spec.result((tokens, heads, x_dim + y_dim), self.x.dtype, self.out)

    def plan(self, out: Spec, device: Device) -> Iterator[Launch]:
        tokens, heads, width = out.shape
        x_dim, y_dim = self.x.shape[-1], self.y.shape[-1]
        vector = min(vector_size(dim, self.x, self.y, out) for dim in (x_dim, y_dim))
        kernel = Kernel(
            "mla/concat_heads.cu",
            THREADS=THREADS,
            T=out.dtype,
            X_DIM=x_dim,
            Y_DIM=y_dim,
            VECTOR=vector,
        )
        params = dict(
            x=self.x, y=broadcast_to(self.y, (tokens, heads, y_dim)), out=out, num_heads=heads
        )
        yield Launch(
            kernel, grid=(tokens, ceil_div(heads * width // vector, THREADS)), params=params
        )
