"""Quantizing."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from rtkernels.ops.common.formats import LOSSLESS, Format, Quantized
from rtkernels.ops.common.row_output import RowOutput, check_valid_tokens, valid_tokens_params
from rtkernels.ops.common.row_tiles import (
    MAX_THREAD_VECTORS,
    RowTiles,
    TileKernel,
    check_width,
    spread_tiles,
    whole_row_tiles,
)
from rtkernels.ops.common.rows import ByRow
from rtkernels.ops.common.tiling import VECTOR_BYTES
from rtkernels.ops.quant import lossless
from rtkernels.ops.quant.output import QuantizingOutput, clear_empty
from rtkernels.ops.quant.request import Request, Results, as_quantized
from rtkernels.runtime import FLOATS, INDICES, A, Array, Device, Launch, Op, Spec

FEW_ELEMENTS = 2**22


def quantize(
    x: A,
    format: Format,
    *,
    scale: Array | float | None = None,
    zeros: Array | None = None,
    min_abs: float | None = None,
    max_abs: Array | float | None = None,
    smoothing: Array | None = None,
    valid_tokens: Array | int | None = None,
    offsets: Array | None = None,
    rows: Array | None = None,
    out: Quantized | None = None,
) -> Quantized[A]:
    """Turn an array into codes and scales. docs/quant.md gives the rounding in full.

    Unless it is given, a block's scale maps its largest magnitude to the largest code. Codes are
    `x / scale`, rounded to nearest even and saturated.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        format: The codes and blocks to make. `LOSSLESS` takes no other option, and waits for the
            device, so it cannot be traced or captured.
        scale: A static scale: a number, a device scalar, or one per block. For a format with e4m3
            scales, such as NVFP4, it is the global scale instead: one, or one per matrix.
        zeros: int8 or float32, one per block: the zero points that go with a static `scale`.
        min_abs: A floor for the scales: each is measured as if its block also held this value.
        max_abs: A number or device scalar. Larger magnitudes do not raise a scale further.
        smoothing: `[width]` factors to multiply `x` by first, or `[experts, width]`.
        valid_tokens: How many indices of the first axis are real, an int or device scalar; or for
            `x` of `[experts, capacity, ...]`, a count per expert. The other rows are padding: they
            are not read and count as zeros, their own scales are zero, and `out` keeps their codes.
        offsets: `[experts + 1]`, for `[tokens, width]` rows that are sorted by expert. `scale` may
            then be `[experts]`. Rows that are no expert's are padding.
        rows: `[tokens]` indices: quantize `x[rows]` of a matrix. One out of range gives padding.
        out: Where to write the result; it has the same format.

    Returns:
        A `Quantized` with the shape of `x`. In CuPy, FP8 codes and scales are uint8.

    Example:
        >>> q = rk.quantize(xp.asarray([[254.0, -3.0, 5.0]], "float32"), rk.INT8_ROW)
        >>> q.values.tolist(), q.scales.tolist()
        ([[127, -2, 2]], [[2.0]])
    """
    arguments = scale, zeros, min_abs, max_abs, smoothing, valid_tokens, offsets, rows, out
    if isinstance(format, Format) and format.element == "e4m7" and format == LOSSLESS:
        for name, argument in zip(list(Quantize._fields)[2:], arguments, strict=True):
            if argument is not None:
                raise ValueError(f"{name} is given, but LOSSLESS takes no options")
        return lossless.compress(x)
    return as_quantized(Quantize.call(x, format, *arguments), format, out)


class Quantize(Op):
    x: Spec
    format: Format
    scale: Spec | float | None
    zeros: Spec | None
    min_abs: float | None
    max_abs: Spec | float | None
    smoothing: Spec | None
    valid_tokens: Spec | int | None
    offsets: Spec | None
    rows: Spec | None
    out: Quantized | None

    _makes_constants = True

    def check(self) -> Results:
        x = self.x.require(FLOATS, (..., "width"))
        check_width("x", x.shape[-1])
        check_valid_tokens(self.valid_tokens, x)
        for indices, axis in [(self.offsets, "experts + 1"), (self.rows, "tokens")]:
            if indices is not None:
                indices.require(INDICES, (axis,))
                x.require(shape=("tokens", "width"))
        if self.offsets is not None and self.offsets.shape[0] < 2:
            raise ValueError(
                f"offsets has shape {list(self.offsets.shape)}; expected [experts + 1]"
            )
        request = self._request()
        if self.smoothing is not None:
            experts = x.shape[0] if x.ndim > 2 else request.experts
            is_shared = experts is None or self.smoothing.ndim < 2
            self.smoothing.require(
                FLOATS, x.shape[-1:] if is_shared else (experts or 0, x.shape[-1])
            )
        return request.check(self.out)

    def _request(self) -> Request:
        shape = (*self.rows.shape, self.x.shape[-1]) if self.rows else self.x.shape
        experts = self.offsets.shape[0] - 1 if self.offsets else None
        return Request(
            shape, self.format, self.scale, self.zeros, self.max_abs, experts, self.min_abs
        )

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int]]:
        if self.rows is not None:
            yield self.rows, None, self.x.shape[0] - 1
        if self.offsets is not None:
            yield self.offsets, 0, self._request().shape[0]

    def plan(self, results: Results, device: Device) -> Iterator[Launch]:
        keeps_padding = self.out is not None
        source = Source(
            self.x, self.smoothing, self.valid_tokens, self.offsets, self.rows, keeps_padding
        )
        return source.launches(self._request(), results)


class Source(NamedTuple):
    """The rows that quant/quantize.cu reads."""

    x: Spec
    smoothing: Spec | None = None
    valid_tokens: Spec | int | None = None
    offsets: Spec | None = None
    rows: Spec | None = None
    keeps_padding: bool = False

    def launches(self, request: Request, results: Results) -> Iterator[Launch]:
        if results[0].size == 0:
            return clear_empty(results)
        output = QuantizingOutput(request, results)
        return output.launches(functools.partial(self._kernel, output))

    def _kernel(self, final: QuantizingOutput, output: RowOutput) -> TileKernel:
        """The kernel for `final`, or for an output that measures for it."""
        shape, smoothing = output.shape, self.smoothing
        aligned_vector = output.vector_size(self.x, smoothing, max_bytes=2 * VECTOR_BYTES)
        tiles = choose_tiles(final, aligned_vector, whole_rows=output.needs_whole_rows)
        constants = dict(
            T=self.x.dtype,
            Smoothing=(smoothing or self.x).dtype,
            IS_ALIGNED=tiles.vector <= aligned_vector,
            HAS_SMOOTHING=smoothing is not None,
            HAS_SOURCES=self.rows is not None,
            HAS_OFFSETS=self.offsets is not None,
            HAS_VALID_TOKENS=self.valid_tokens is not None,
        )
        expert_stride = smoothing.strides[0] if smoothing and smoothing.ndim == 2 else 0
        first_axis_stride = 0 if self.offsets else expert_stride
        params = dict(
            x=self.x if self.rows else ByRow(self.x),
            smoothing=smoothing and _broadcast(smoothing, shape, first_axis_stride),
            smoothing_expert_stride=expert_stride,
            sources=self.rows,
            num_sources=self.x.shape[0],
            offsets=self.offsets,
            num_experts=self.offsets.shape[0] - 1 if self.offsets else 0,
            valid=valid_tokens_params(self.valid_tokens, shape, keeps_padding=self.keeps_padding),
        )
        return TileKernel("quant/quantize.cu", tiles, constants, params)


def _broadcast(factors: Spec, shape: tuple[int, ...], first_axis_stride: int) -> ByRow:
    leading = [first_axis_stride if axis == 0 else 0 for axis in range(len(shape) - 1)]
    return ByRow(factors.view(shape, (*leading, factors.strides[-1])))


def choose_tiles(output: QuantizingOutput, aligned_vector: int, *, whole_rows: bool) -> RowTiles:
    """Long vectors share the cost of working out a scale; short ones spread a few rows widely.

    On an H200, with rows of 7168 in FP8 groups, 2 x 16 elements a thread took 83 us for 16,384 rows
    and 4 x 8 took 92. 1 x 8 was the quickest up to 512 rows. With a scale per column, vectors of 2
    keep the scales' loads together, and took a third of the time of 16.
    """
    width, is_few = output.shape[-1], math.prod(output.shape) <= FEW_ELEMENTS
    block_width = max(output.blocks.width, 0)
    wanted = max(math.gcd(block_width, 8 if is_few and not whole_rows else 16), 2)
    vector = max(min(aligned_vector, wanted), output.least_vector)
    if whole_rows:
        return whole_row_tiles(width, vector)
    thread_elements = 8 if is_few else 32
    return spread_tiles(width, vector, min(thread_elements // vector, MAX_THREAD_VECTORS))
