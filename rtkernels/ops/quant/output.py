"""The outputs that measure and quantize a row kernel's tiles, and the passes that use them."""

import enum
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from rtkernels.ops.common.formats import WHOLE, Element, Format, ScaleLayout
from rtkernels.ops.common.quantized_argument import block_grid, grid_shape, zero_dtype
from rtkernels.ops.common.row_output import RowOutput
from rtkernels.ops.common.row_tiles import RowTiles, TileKernel
from rtkernels.ops.common.rows import ByRow, row_counter
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div
from rtkernels.ops.common.views import by_first_axes
from rtkernels.ops.quant.blocks import Blocks
from rtkernels.ops.quant.request import Request, Results, has_global_scale, with_plain_scales
from rtkernels.runtime import FLOATS, DType, Kernel, Launch, Spec

CLEAR_THREADS = 256

Producer = Callable[[RowOutput], TileKernel]
"""Gives an op's kernel, with tiles that suit an output."""


class ScaleSource(enum.Enum):
    """As quant/quantizing_output.cuh explains."""

    tile = enum.auto()
    measured = enum.auto()
    given = enum.auto()


def _range_constants(blocks: Blocks, format: Format, tiles: RowTiles) -> dict[str, Any]:
    block_vectors = blocks.width // tiles.vector if blocks.width % tiles.vector == 0 else 1
    return dict(
        blocks.constants(),
        LAYOUT=ScaleLayout(format.scale_layout),
        HAS_ZEROS=format.zero_point,
        BLOCK_LANES=math.gcd(block_vectors, tiles.row_threads, WARP_SIZE),
    )


class MeasuringOutput(RowOutput):
    """Finds the range of each block of a format. `array` must be cleared first."""

    header = "quant/measuring_output.cuh"

    def __init__(self, shape: tuple[int, ...], format: Format) -> None:
        grid = grid_shape(format, shape)
        super().__init__(Spec((*grid, 2), DType.float32))
        self.shape = shape
        self.ranges = self.array.view(grid, self.array.strides[:-1])
        self._format = with_plain_scales(format)
        self._blocks = Blocks.of(self._format, shape)

    def longest_vector(self) -> int:
        return 0

    def constants(self, tiles: RowTiles) -> Mapping[str, Any]:
        return _range_constants(self._blocks, self._format, tiles)

    def params(self) -> Mapping[str, Any]:
        return dict(blocks=self._blocks.params(), ranges=self._blocks.per_block(self.ranges))


class QuantizingOutput(RowOutput):
    """Writes the `results` of a request. A vector must fill a byte: see `least_vector`."""

    header = "quant/quantizing_output.cuh"

    def __init__(self, request: Request, results: Results) -> None:
        super().__init__(results[0])
        self.shape = request.shape
        self._request, self._results = request, results
        self._element = Element(request.format.element)
        self.blocks = Blocks.of(request.format, request.shape)
        self._source = ScaleSource.given if request.gives_block_scales else ScaleSource.tile
        self._ranges: Spec | None = None
        self._whole_range: Spec | None = None
        self.least_vector = 8 // self._element.bits
        self.needs_whole_rows = (
            self._source is ScaleSource.tile
            and self.blocks.is_row_local
            and self.blocks.width == WHOLE
        )

    def longest_vector(self) -> int:
        return self.array.row_alignment * self.least_vector

    def is_one_pass(self, tiles: RowTiles) -> bool:
        """Whether a kernel with these tiles sees all that its scales depend on."""
        fills_bytes = tiles.vector >= self.least_vector
        return fills_bytes and not self._measures_whole() and not self._measures_blocks(tiles)

    def _measures_whole(self) -> bool:
        return has_global_scale(self._request.format) and self._request.scale is None

    def _measures_blocks(self, tiles: RowTiles) -> bool:
        if self._source is ScaleSource.given:
            return False
        if self.blocks.width == WHOLE:
            return not self.blocks.is_row_local or tiles.width < self.shape[-1]
        warp_width = tiles.vector * min(tiles.row_threads, WARP_SIZE)
        return not self.blocks.is_row_local or warp_width % self.blocks.width != 0

    def launches(self, producer: Producer) -> Iterator[Launch]:
        """Unless `is_one_pass`, the producer runs several times."""
        format = self._request.format
        if self._measures_whole():
            whole = Format(format.element, WHOLE, zero_point=format.zero_point)
            self._whole_range = yield from self._measure(whole, producer)
        if self._measures_blocks(producer(self).tiles):
            self._source, self.needs_whole_rows = ScaleSource.measured, False
            self._ranges = yield from self._measure(format, producer)
        yield from clear_padding(self._results[1], format, self.shape)
        yield self.launch(producer(self))

    def _measure(self, format: Format, producer: Producer) -> Generator[Launch, None, Spec]:
        output = MeasuringOutput(self.shape, format)
        yield clear(output.array)
        yield output.launch(producer(output))
        return output.ranges

    def constants(self, tiles: RowTiles) -> Mapping[str, Any]:
        format, scale = self._request.format, self._request.scale
        given = scale.dtype if isinstance(scale, Spec) else DType.float32
        return dict(
            _range_constants(self.blocks, format, tiles),
            Code=self._element,
            Scale=DType(format.scale_dtype),
            Given=given if given in FLOATS else DType(format.scale_dtype),
            Zero=zero_dtype(self._request.zeros),
            SOURCE=self._source,
            HAS_GLOBAL_SCALE=has_global_scale(format),
            IS_ROW_LOCAL=self.blocks.is_row_local,
        )

    def params(self) -> Mapping[str, Any]:
        request, blocks, shape = self._request, self.blocks, self.shape
        values, scales, zeros, global_scale = self._results
        global_axes = global_scale.ndim if global_scale and global_scale.size > 1 else 0
        return dict(
            values=ByRow(values),
            scales=blocks.stored(scales, request.format, shape),
            zeros=blocks.stored(zeros, request.format, shape),
            global_scales=global_scale and ByRow(by_first_axes(global_scale, shape)),
            blocks=blocks.params(),
            global_spanned=row_counter(shape, range(global_axes, len(shape) - 1)),
            **self._given_params(),
            given_zeros=blocks.stored(request.zeros, request.format, shape),
            ranges=blocks.per_block(self._ranges),
            whole_range=self._whole_range,
            min_abs=request.min_abs or 0.0,
            max_abs=math.inf if request.max_abs is None else request.max_abs,
        )

    def _given_params(self) -> dict[str, Any]:
        scale, blocks, expert_stride = self._request.scale, self.blocks, 0
        if isinstance(scale, Spec) and self._request.is_scale_per_expert:
            given, expert_stride = blocks.per_leading_index(scale.view((), ())), scale.strides[0]
        elif isinstance(scale, Spec) and scale.size > 1 and self._source is ScaleSource.given:
            plain = with_plain_scales(self._request.format)
            given = blocks.per_block(block_grid(scale, plain, self.shape))
        else:
            given = blocks.per_leading_index(scale)
        return dict(given=given, given_expert_stride=expert_stride)


def clear(array: Spec) -> Launch:
    size_bytes = array.size * array.dtype.itemsize
    word = DType(f"uint{8 * math.gcd(size_bytes, array.alignment, 8)}")
    count = size_bytes // word.itemsize
    kernel = Kernel("quant/clear.cu", THREADS=CLEAR_THREADS, Word=word)
    return Launch(
        kernel, grid=ceil_div(count, CLEAR_THREADS), params=dict(words=array, count=count)
    )


def clear_padding(scales: Spec, format: Format, shape: tuple[int, ...]) -> Iterator[Launch]:
    if scales.size > math.prod(grid_shape(format, shape)):
        yield clear(scales)


def clear_empty(results: Results) -> Iterator[Launch]:
    """An array without elements may still have a scale."""
    return (clear(array) for array in results if array is not None)
