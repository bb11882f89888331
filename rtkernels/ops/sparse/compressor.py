"""The KV compressor of DeepSeek V4 and Qwen4: one entry for each group of tokens."""

from collections.abc import Iterator
from typing import Any

from rtkernels.ops.attention import MAX_COMPRESS_RATIO
from rtkernels.ops.common.cache_layout import check_layer, layer_range
from rtkernels.ops.common.offsets import offsets
from rtkernels.ops.common.ranges import MAX_INT32, check_range
from rtkernels.ops.common.tiling import ceil_div, divisor, next_power_of_2, vector_size
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.runtime import FLOATS, INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange, Read, offsets_range
from rtkernels.runtime.spec import one_of

THREADS = 128
MAX_WIDTH = 8192
BATCH = 4  # as in compress_kv.cu
MAX_SHARERS = 16  # which leaves a warp 32 adjacent bytes of each row


def compress_kv(
    kv_cache: A,
    gate_cache: Array | None,
    block_table: Array,
    requests: Array,
    positions: Array,
    *,
    compress_ratio: int,
    bias: Array | None = None,
    overlap: bool = False,
    page_indptr: Array | None = None,
    layer: Array | int | None = None,
    out_dtype: Any = None,
) -> tuple[A, A]:
    """Pool each group of `compress_ratio` tokens, by `softmax(gate + bias)` in each channel.

    The token that completes a group gets its entry. The group's rows come from paged caches, which
    `write_mla_cache` fills, so no other state is kept and draft tokens need no roll-back. Pages
    before the group (with `overlap`, before the previous one) are not read, and may be freed.

    Args:
        kv_cache: `[pages, page_size, width]`, already holding this step's tokens; float16,
            bfloat16 or float32. `width` is at most 8192.
        gate_cache: Likewise. With None, and no `bias`, an entry is its group's mean.
        block_table: `[batch, width]`, or flat with `page_indptr`. The tokens of a page number that
            lies outside the cache have no weight.
        requests: `[tokens]`, as from `token_positions`. A negative one marks padding.
        positions: `[tokens]`, likewise.
        compress_ratio: 1 to 1024.
        bias: `[compress_ratio, width]`, in any of those dtypes: a row for each place in a group.
        overlap: An entry is half as wide. It pools the first halves of the previous group's rows
            together with the second halves of its own.
        page_indptr, layer: As for `paged_attention`.
        out_dtype: Of the entries; by default the caches'.

    Returns:
        `[tokens, width]`, or half that wide; and int32 `[tokens]`: each entry's number in its
        request, `position // compress_ratio`. A token that completes no group gets zeros and -1.

    Example:
        >>> kv = xp.arange(4, dtype="float32").reshape(1, 4, 1)
        >>> tokens = xp.asarray([0, 0, 0, 0]), xp.asarray([0, 1, 2, 3])
        >>> entries, groups = rk.compress_kv(kv, None, xp.asarray([[0]]), *tokens, compress_ratio=2)
        >>> entries.ravel().tolist(), groups.tolist()
        ([0.0, 0.5, 0.0, 2.5], [-1, 0, -1, 1])
    """
    return CompressKv.call(
        *(kv_cache, gate_cache, block_table, requests, positions, compress_ratio, bias, overlap),
        *(page_indptr, layer, out_dtype),
    )


class CompressKv(Op):
    kv_cache: Spec
    gate_cache: Spec | None
    block_table: Spec
    requests: Spec
    positions: Spec
    compress_ratio: int
    bias: Spec | None
    overlap: bool
    page_indptr: Spec | None
    layer: Spec | int | None
    out_dtype: DType | None

    def check(self) -> tuple[Spec, Spec]:
        layers = () if self.layer is None else ("layers",)
        kv = self.kv_cache.require(FLOATS, (*layers, "pages", "page_size", "width"))
        check_layer(kv, self.layer)
        check_range("compress_ratio", self.compress_ratio, 1, MAX_COMPRESS_RATIO)
        width, halves = kv.shape[-1], 1 + self.overlap
        if not 0 < width <= MAX_WIDTH or width % halves:
            even = "an even number from " if self.overlap else ""
            raise ValueError(f"kv_cache has rows of {width}; expected {even}1 to {MAX_WIDTH}")
        if self.gate_cache is not None:
            self.gate_cache.require(kv.dtype, kv.shape)
        if self.bias is not None:
            self.bias.require(FLOATS, (self.compress_ratio, width))
        if self.page_indptr is None:
            self.block_table.require(INDICES, ("batch", "width"))
        else:
            self.block_table.require(INDICES, ("entries",))
            self.page_indptr.require(INDICES, ("batch + 1",))
        (tokens,) = self.requests.require(INDICES, ("tokens",)).shape
        self.positions.require(INDICES, (tokens,))
        if self.out_dtype not in (None, *FLOATS):
            raise TypeError(f"out_dtype is {self.out_dtype}; expected {one_of(FLOATS)}")
        return Spec((tokens, width // halves), self.out_dtype or kv.dtype), Spec((tokens,), "int32")

    @property
    def _batch(self) -> int:
        return max(self.page_indptr.size - 1, 0) if self.page_indptr else self.block_table.shape[0]

    def index_ranges(self) -> Iterator[IndexRange]:
        entries = self.block_table.shape[-1]
        yield self.requests, None, self._batch - 1
        yield self.positions, None, min(entries * self.kv_cache.shape[-2], MAX_INT32) - 1
        yield from offsets_range(self.page_indptr, entries)
        yield from layer_range(self.kv_cache, self.layer)
        yield self.block_table, 0, self.kv_cache.shape[-3] - 1, self._entries_in_use

    def _entries_in_use(self, read: Read) -> Array:
        """True where a page has a row of some completed group's pool."""
        import numpy as np  # here, to keep the package quick to import

        ratio, page_size = self.compress_ratio, max(self.kv_cache.shape[-2], 1)
        is_used = np.zeros(self.block_table.shape, bool)
        rows = np.split(is_used, read(self.page_indptr))[1:] if self.page_indptr else is_used
        for request, end in zip(read(self.requests), read(self.positions) + 1, strict=True):
            if request >= 0 and end > 0 and end % ratio == 0:
                begin = max(end - (1 + self.overlap) * ratio, 0)
                rows[request][begin // page_size : ceil_div(end, page_size)] = True
        return is_used

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        entries, groups = results
        tokens, dim = entries.shape
        kv, gate = with_leading_axes(self.kv_cache, 4), self.gate_cache
        layers, pages, page_size, _ = kv.shape
        rows = (1 + self.overlap) * self.compress_ratio
        sharers = min(next_power_of_2(ceil_div(rows, BATCH)), MAX_SHARERS)
        vector = vector_size(dim, kv, gate, self.bias, entries)
        kernel = Kernel(
            "sparse/compress_kv.cu",
            THREADS=THREADS,
            T=kv.dtype,
            Out=entries.dtype,
            Bias=(self.bias or kv).dtype,
            Index=self.block_table.dtype,
            HAS_GATE=gate is not None,
            HAS_BIAS=self.bias is not None,
            RATIO=self.compress_ratio,
            OVERLAPS=self.overlap,
            DIM=dim,
            VECTOR=vector,
            SHARERS=sharers,
        )
        params = dict(
            kv=kv,
            gate=gate and with_leading_axes(gate, 4),
            bias=self.bias,
            table=self.block_table,
            storage=offsets(self.page_indptr, self.block_table.shape[-1]),
            requests=self.requests,
            positions=self.positions,
            layer=self.layer,
            entries=entries,
            groups=groups,
            page_size=divisor(max(page_size, 1)),
            num_requests=self._batch,
            num_pages=pages if page_size else 0,
            num_layers=layers,
        )
        yield Launch(
            kernel, grid=(tokens, ceil_div(dim // vector * sharers, THREADS)), params=params
        )
