"""KV offloading: moving pages between pools, on the GPU or in pinned host memory."""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div
from rtkernels.runtime import INDICES, Array, Device, DType, Kernel, Launch, Op, Spec, Updated
from rtkernels.runtime.spec import HostSpec

THREADS = 512
DEPTH = 8
HOST_LINK_BLOCKS = 8  # 4 fill an H100's PCIe 5 link with 32 KB pages; small pages need more
BLOCKS_PER_MULTIPROCESSOR = 4
MAX_POOLS = 16
MAX_BLOCKS = 2**20
MAX_PAGE_BYTES = 2**36


def transfer_kv(
    src: Array | Sequence[Array],
    dst: Updated,
    src_pages: Array,
    dst_pages: Array,
    *,
    src_layout: str | None = None,
    dst_layout: str | None = None,
    layer: Array | int | None = None,
    max_blocks: int | None = None,
) -> Updated:
    """`dst[dst_pages] = src[src_pages]`, where either pool may be in pinned host memory.

    A pool on the host is from `pinned_empty`, or a pinned tensor if the indices are torch's.

    Args:
        src: A pool in any dtype, such as an MLA cache, or a tuple of up to 16, such as
            `(k_cache, v_cache)`. A page may have any shape, and must be contiguous.
        dst: As many pools, with pages of the same shape and dtype. It may be `src`, if no page is
            both read and written.
        src_pages: `[pages]`, int32 or int64, on the GPU.
        dst_pages: Likewise, without repeats. A pair is skipped if either is negative or too large.
        src_layout: None for `[pages, ...]`, "layer_first" for `[layers, pages, ...]`, or
            "page_first" for `[pages, layers, ...]`.
        dst_layout: Likewise.
        layer: The one layer to copy, of whichever pools have layers: an int or a device scalar.
            None copies all.
        max_blocks: The most thread blocks to take, which leaves the other SMs to the model. The
            default is enough to fill the link to the host, or between GPU pools their memory's.

    Returns:
        `dst`.

    Example:
        >>> host = rk.serving.pinned_empty((3, 2), "float16")
        >>> host[:] = [[1, 2], [3, 4], [5, 6]]
        >>> cache = xp.zeros((2, 2), "float16")
        >>> rk.serving.transfer_kv(host, cache, xp.asarray([2, 0]), xp.asarray([0, 1])).tolist()
        [[5.0, 6.0], [1.0, 2.0]]
    """
    options = src_layout, dst_layout, layer, max_blocks
    return TransferKv.call(src_pages, dst_pages, src, dst, *options)


def transfer_kv_by_address(
    src_addresses: Array,
    dst_addresses: Array,
    src_pages: Array,
    dst_pages: Array,
    *,
    page_bytes: int,
    src_stride: int | None = None,
    dst_stride: int | None = None,
    max_blocks: int | None = None,
) -> None:
    """`transfer_kv` in one launch for layers that are arrays of their own, given by address.

    Nothing can check the addresses, nor that an index lies in its pool. It runs only eagerly or in
    a captured graph, and not on the simulator.

    Args:
        src_addresses: `[layers]`, int64 or uint64, on the GPU. Each is that of a layer's first
            page, on the GPU or in pinned memory, and a multiple of `gcd(page_bytes, 16)`.
        dst_addresses: Likewise.
        src_pages: As for `transfer_kv`. A negative entry is skipped.
        dst_pages: Likewise.
        page_bytes: The size of a page.
        src_stride: Bytes from one page of a layer to the next; by default `page_bytes`.
        dst_stride: Likewise.
        max_blocks: As for `transfer_kv`. The default fills the link to the host.

    Example:
        >>> def addresses(layers):
        ...     return xp.asarray([layer.data.ptr for layer in layers], "uint64")
        >>> def offload(layers, host_addresses, pages, host_pages):
        ...     rk.serving.transfer_kv_by_address(
        ...         addresses(layers), host_addresses, pages, host_pages,
        ...         page_bytes=layers[0][0].nbytes,
        ...     )
    """
    arrays = src_addresses, dst_addresses, src_pages, dst_pages
    strides = [page_bytes if stride is None else stride for stride in (src_stride, dst_stride)]
    TransferKvByAddress.call(*arrays, page_bytes, *strides, max_blocks)


class PoolLayout(enum.Enum):
    layer_first = "layer_first"
    page_first = "page_first"


class TransferKv(Op):
    src_pages: Spec
    dst_pages: Spec
    src: Spec | tuple[Spec, ...]
    dst: Spec | tuple[Spec, ...]
    src_layout: PoolLayout | None
    dst_layout: PoolLayout | None
    layer: Spec | int | None
    max_blocks: int | None

    in_place = {"dst": "src", **{f"dst[{i}]": f"src[{i}]" for i in range(MAX_POOLS)}}
    _host_fields = ("src", "dst")

    def check(self) -> Spec | tuple[Spec, ...]:
        _check_pages(self)
        for src, dst in self._pairs():
            dst.array.require(src.array.dtype)
            if dst.page_shape != src.page_shape:
                raise ValueError(
                    f"{dst.array.name} has pages of shape {list(dst.page_shape)}, but those of"
                    f" {src.array.name} have {list(src.page_shape)}"
                )
            self._check_layer(src, dst)
        return self.dst

    def _pairs(self) -> list[tuple["_Pool", "_Pool"]]:
        src, dst = (p if isinstance(p, tuple) else (p,) for p in (self.src, self.dst))
        check_range("the number of pools in src", len(src), 1, MAX_POOLS)
        if len(dst) != len(src):
            raise ValueError(f"dst has {len(dst)} pools; expected {len(src)}, as in src")
        return [
            (_Pool.of(source, self.src_layout), _Pool.of(destination, self.dst_layout))
            for source, destination in zip(src, dst, strict=True)
        ]

    def _check_layer(self, src: "_Pool", dst: "_Pool") -> None:
        if self.layer is None:
            if src.layers != dst.layers:
                raise ValueError(
                    f"{src.array.name} has {src.layers} layers and {dst.array.name} has"
                    f" {dst.layers}; expected equally many, or a layer to copy"
                )
        elif not (src.layout or dst.layout):
            raise ValueError("layer is given, but src_layout and dst_layout are both None")
        elif isinstance(self.layer, Spec):
            self.layer.require(INDICES, (1,) if self.layer.ndim else ())
        else:
            check_range("layer", self.layer, 0, _common_layers(src, dst) - 1)

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        for src, dst in self._pairs():
            yield self.src_pages, None, src.pages - 1
            yield self.dst_pages, None, dst.pages - 1
            if isinstance(self.layer, Spec):
                yield self.layer, 0, _common_layers(src, dst) - 1

    def plan(self, results: Any, device: Device) -> Iterator[Launch]:
        for src, dst in self._pairs():
            crosses_link = isinstance(src.array, HostSpec) or isinstance(dst.array, HostSpec)
            whole_card = device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
            yield _launch(
                self,
                src.params(),
                dst.params(),
                page_bytes=math.prod(src.page_shape) * src.array.dtype.itemsize,
                alignment=math.gcd(src.alignment, dst.alignment),
                layers=_common_layers(src, dst),
                layer=self.layer,
                blocks=HOST_LINK_BLOCKS if crosses_link else whole_card,
            )


class TransferKvByAddress(Op):
    src_addresses: Spec
    dst_addresses: Spec
    src_pages: Spec
    dst_pages: Spec
    page_bytes: int
    src_stride: int
    dst_stride: int
    max_blocks: int | None

    _runs_when_empty = True

    def check(self) -> tuple[()]:
        _check_pages(self)
        dtypes = DType.int64, DType.uint64
        self.dst_addresses.require(dtypes, self.src_addresses.require(dtypes, ("layers",)).shape)
        check_range("page_bytes", self.page_bytes, 1, MAX_PAGE_BYTES)
        check_range("src_stride", self.src_stride, self.page_bytes, MAX_PAGE_BYTES)
        check_range("dst_stride", self.dst_stride, self.page_bytes, MAX_PAGE_BYTES)
        return ()

    def plan(self, results: Any, device: Device) -> Iterator[Launch]:
        pool = dict(data=None, layer_stride=0, num_pages=2**63 - 1)
        yield _launch(
            self,
            dict(pool, layer_addresses=self.src_addresses, page_stride=self.src_stride),
            dict(pool, layer_addresses=self.dst_addresses, page_stride=self.dst_stride),
            page_bytes=self.page_bytes,
            alignment=math.gcd(VECTOR_BYTES, self.src_stride, self.dst_stride),
            layers=self.src_addresses.size,
            layer=None,
            blocks=HOST_LINK_BLOCKS,
        )


def _check_pages(op: TransferKv | TransferKvByAddress) -> None:
    op.dst_pages.require(INDICES, op.src_pages.require(INDICES, ("pages",)).shape)
    if op.max_blocks is not None:
        check_range("max_blocks", op.max_blocks, 1, MAX_BLOCKS)


class _Pool(NamedTuple):
    array: Spec
    layout: PoolLayout | None
    layers: int
    pages: int
    page_shape: tuple[int, ...]

    @staticmethod
    def of(array: Spec, layout: PoolLayout | None) -> "_Pool":
        if array.ndim < (2 if layout else 1):
            axes = "of layers and of pages" if layout else "of pages"
            raise ValueError(f"{array.name} has shape {list(array.shape)}; it needs an axis {axes}")
        if layout is None:
            return _Pool(array, layout, 1, array.shape[0], array.shape[1:])
        layer_axis = int(layout is PoolLayout.page_first)
        layers, pages = array.shape[layer_axis], array.shape[1 - layer_axis]
        return _Pool(array, layout, layers, pages, array.shape[2:])

    def _byte_strides(self) -> tuple[int, int]:
        """From layer to layer, and from page to page."""
        first, *others = (stride * self.array.dtype.itemsize for stride in self.array.strides)
        if self.layout is None:
            return 0, first
        return (first, others[0]) if self.layout is PoolLayout.layer_first else (others[0], first)

    @property
    def alignment(self) -> int:
        return math.gcd(self.array.alignment, *self._byte_strides())

    def params(self) -> dict[str, Any]:
        array = self.array
        first_page = array.view(self.page_shape, array.strides[array.ndim - len(self.page_shape) :])
        if not first_page.is_dense:
            raise ValueError(
                f"{array.name} has strides {list(array.strides)}; each page must be contiguous"
            )
        layer_stride, page_stride = self._byte_strides()
        return dict(
            data=first_page,
            layer_addresses=None,
            layer_stride=layer_stride,
            page_stride=page_stride,
            num_pages=self.pages,
        )


def _common_layers(*pools: _Pool) -> int:
    return min((pool.layers for pool in pools if pool.layout), default=1)


def _launch(
    op: TransferKv | TransferKvByAddress,
    src: dict[str, Any],
    dst: dict[str, Any],
    *,
    page_bytes: int,
    alignment: int,
    layers: int,
    layer: Spec | int | None,
    blocks: int,
) -> Launch:
    vector = math.gcd(alignment, page_bytes)
    page_chunks = ceil_div(page_bytes, WARP_SIZE * DEPTH * vector)
    copied_layers = layers if layer is None else 1
    num_chunks = op.src_pages.size * copied_layers * page_chunks
    params = dict(
        src=dict(src, pages=op.src_pages),
        dst=dict(dst, pages=op.dst_pages),
        first_layer=layer,
        pool_layers=layers,
        num_chunks=num_chunks,
        page_bytes=page_bytes,
        page_chunks=page_chunks,
        copied_layers=copied_layers,
    )
    kernel = Kernel("serving/transfer_kv.cu", THREADS=THREADS, VECTOR=vector, DEPTH=DEPTH)
    grid = min(ceil_div(num_chunks, THREADS // WARP_SIZE), op.max_blocks or blocks)
    return Launch(kernel, grid=grid, params=params)
