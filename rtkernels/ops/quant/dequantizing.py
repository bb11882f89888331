"""Dequantizing, and moving scales between layouts."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.formats import Element, Format, Quantized, ScaleLayout
from rtkernels.ops.common.quantized_argument import (
    ANY_SCALES,
    NARROW_ELEMENTS,
    check_quantized,
    global_scale_dtype,
    grid_shape,
    scale_dtype,
    scales_shape,
    zero_dtype,
)
from rtkernels.ops.common.row_tiles import TileKernel, check_width, spread_tiles
from rtkernels.ops.common.rows import ByRow
from rtkernels.ops.common.tiling import vector_size
from rtkernels.ops.quant.act_order import PermuteColumns, ReorderedWeight
from rtkernels.ops.quant.blocks import Blocks, check_block
from rtkernels.ops.quant.lossless import LosslessWeight, check_lossless, unpack_launch
from rtkernels.ops.quant.output import clear_padding
from rtkernels.runtime import FLOATS, A, Array, Device, DType, Launch, Op, Spec
from rtkernels.runtime.spec import one_of

THREAD_VECTORS = 2  # 87 us for 16384 x 7168 on an H200, against 91 with one and 89 with four


def dequantize(q: Quantized[A], *, dtype: Any, out: Array | None = None) -> A:
    """`(code - zero) * scale * global_scale`, computed in float32. `LOSSLESS` gives every bit back.

    Args:
        q: In any format and scale layout, but not from `prepare_weight`.
        dtype: Of the result: float16, bfloat16 or float32, by name or as any framework's dtype.

    Returns:
        An array of `q.shape`.

    Example:
        >>> q = rk.quantize(xp.asarray([[254.0, -3.0, 5.0]], "float32"), rk.INT8_ROW)
        >>> rk.dequantize(q, dtype="float32").tolist()
        [[254.0, -4.0, 4.0]]
    """
    if isinstance(q, ReorderedWeight):
        return PermuteColumns.call(Dequantize.call(q.stored(), dtype, None), q.places, out)
    return Dequantize.call(q, dtype, out)


def swizzle_scales(q: Quantized[A], layout: str) -> Quantized[A]:
    """The same quantized array with a copy of its scales in another layout, padded with zeros.

    Args:
        q: In any scale layout. The result shares its codes.
        layout: A `scale_layout` of `Format`; "plain" undoes any other.

    Example:
        >>> q = rk.quantize(xp.ones((8, 64), "float32"), rk.MXFP4)
        >>> q.scales.shape, rk.swizzle_scales(q, "swizzled_128x4").scales.shape
        ((8, 2), (128, 4))
    """
    scales, format = SwizzleScales.call(q, layout), _with_layout(q.format, layout)
    return Quantized(q.values, scales, format, zeros=q.zeros, global_scale=q.global_scale)


def _with_layout(format: Format, layout: str) -> Format:
    return dataclasses.replace(format, scale_layout=layout)


def _check_any_format(q: Quantized) -> tuple[int, ...]:
    elements = (*NARROW_ELEMENTS, Element.int32)
    shape = check_quantized(q, "q", elements=elements, layouts=tuple(ScaleLayout), **ANY_SCALES)
    check_block(q.format, shape, "q")
    check_width("q", shape[-1])
    return shape


class Dequantize(Op):
    q: Quantized
    dtype: DType
    out: Spec | None

    _makes_constants = True

    def check(self) -> Spec:
        if self.dtype not in FLOATS:
            raise TypeError(f"dtype is {self.dtype}; expected {one_of(FLOATS)}")
        if isinstance(self.q, LosslessWeight):
            return Spec.result(check_lossless(self.q, "q", (..., "width")), self.dtype, self.out)
        return Spec.result(_check_any_format(self.q), self.dtype, self.out)

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        q, shape, format = self.q, y.shape, self.q.format
        if isinstance(q, LosslessWeight):
            yield unpack_launch(q, y)
            return
        element, blocks = Element(format.element), Blocks.of(format, shape)
        aligned_codes = q.values.row_alignment * 8 // element.bits
        aligned_vector = min(vector_size(shape[-1], y), aligned_codes)
        vector = max(aligned_vector, 8 // element.bits)
        constants = dict(
            blocks.constants(),
            T=y.dtype,
            Code=element,
            Stored=element.dtype,
            Scale=scale_dtype(q),
            GlobalScale=global_scale_dtype(q.global_scale),
            Zero=zero_dtype(q.zeros),
            LAYOUT=ScaleLayout(format.scale_layout),
            HAS_ZEROS=q.zeros is not None,
            HAS_GLOBAL_SCALE=q.global_scale is not None,
            IS_ALIGNED=vector == aligned_vector,
        )
        params = dict(
            values=ByRow(q.values),
            scales=blocks.stored(q.scales, format, shape),
            zeros=blocks.stored(q.zeros, format, shape),
            global_scale=blocks.per_leading_index(q.global_scale),
            y=ByRow(y),
            blocks=blocks.params(),
        )
        tiles = spread_tiles(shape[-1], vector, THREAD_VECTORS)
        yield TileKernel("quant/dequantize.cu", tiles, constants, params).launch(shape)


class SwizzleScales(Op):
    q: Quantized
    layout: ScaleLayout

    _makes_constants = True

    def check(self) -> Spec:
        shape, format = _check_any_format(self.q), _with_layout(self.q.format, self.layout)
        if self.q.zeros is not None and self.layout is not ScaleLayout.plain:
            raise ValueError(f"layout is '{self.layout}'; with zero points, expected 'plain'")
        check_block(format, shape, "q")
        return Spec(scales_shape(format, shape), self.q.scales.dtype)

    def plan(self, scales: Spec, device: Device) -> Iterator[Launch]:
        q, format = self.q, _with_layout(self.q.format, self.layout)
        grid = grid_shape(format, q.shape)
        blocks = Blocks(grid, (1,) * len(grid), tiled=True)
        constants = dict(
            blocks.constants(),
            Scale=scales.dtype,
            FROM_LAYOUT=ScaleLayout(q.format.scale_layout),
            TO_LAYOUT=self.layout,
        )
        params = dict(
            source=blocks.stored(q.scales, q.format, q.shape),
            target=blocks.stored(scales, format, q.shape),
            blocks=blocks.params(),
        )
        yield from clear_padding(scales, format, q.shape)
        tiles = spread_tiles(grid[-1], 1, 1)
        yield TileKernel("quant/swizzle_scales.cu", tiles, constants, params).launch(grid)
