"""Checks a request to quantize, be it a call of `quantize` or another op's `quant=`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from rtkernels.ops.common.formats import Element, Format, Quantized, ScaleLayout
from rtkernels.ops.common.quantized_argument import (
    ZERO_DTYPES,
    block_of,
    check_global_scale,
    check_quantized,
    require_per_block,
    scales_shape,
    storage_dtypes,
    zero_dtype,
)
from rtkernels.ops.quant.blocks import check_block
from rtkernels.runtime import FLOATS, Array, DType, Spec

Results: TypeAlias = tuple[Spec, Spec, Spec | None, Spec | None]
"""The values, scales, zeros and global scale."""


def has_global_scale(format: Format) -> bool:
    """e4m3 scales alone have too little range."""
    return format.scale_dtype == DType.float8_e4m3fn


def with_plain_scales(format: Format) -> Format:
    return Format(format.element, format.block, format.scale_dtype, zero_point=format.zero_point)


class Request(NamedTuple):
    """To quantize an array of `shape`. With `experts`, its rows are sorted into so many."""

    shape: tuple[int, ...]
    format: Format
    scale: Spec | float | None = None
    zeros: Spec | None = None
    max_abs: Spec | float | None = None
    experts: int | None = None
    min_abs: float | None = None

    def check(self, out: Spec | Quantized | None, scale_name: str = "scale") -> Results:
        element = Element(self.format.element)
        if element is Element.int32:
            raise ValueError("int32 codes are sums of products; they can only be dequantized")
        if element is Element.e4m7:
            raise ValueError(
                "e4m7 codes are for weights: expected rk.quantize(weight, rk.LOSSLESS)"
            )
        check_block(self.format, self.shape, "the array to quantize")
        *leading, width = self.shape
        if width % (8 // element.bits):
            raise ValueError(f"rows of {width} {element} codes do not fill whole bytes")
        self._check_scale(scale_name)
        self._check_zeros()
        self._check_bounds()
        if out is not None:
            return self._check_out(out)
        grid = scales_shape(self.format, self.shape)
        return (
            Spec((*leading, width // (8 // element.bits)), element.dtype),
            Spec(grid, self.format.scale_dtype),
            Spec(grid, zero_dtype(self.zeros)) if self.format.zero_point else None,
            Spec(self._global_shape(), DType.float32) if has_global_scale(self.format) else None,
        )

    @property
    def gives_block_scales(self) -> bool:
        return self.scale is not None and not has_global_scale(self.format)

    @property
    def is_scale_per_expert(self) -> bool:
        return self.experts is not None and isinstance(self.scale, Spec) and self.scale.ndim == 1

    def _global_shape(self) -> tuple[int, ...]:
        if self.is_scale_per_expert:
            return self.shape[:1]
        return self.scale.shape if isinstance(self.scale, Spec) else ()

    def _check_scale(self, name: str) -> None:
        scale, format = self.scale, self.format
        if not isinstance(scale, Spec):
            _require_positive(scale, name)
        elif self.experts is not None:
            scale.require(FLOATS, (self.experts,) if scale.ndim else ())
            self._require_unshared(name, axes=scale.ndim)
        elif has_global_scale(format):
            check_global_scale(scale, name, self.shape)
            self._require_unshared(name, axes=0 if scale.size == 1 else scale.ndim)
        else:
            scale.require(tuple(dict.fromkeys((*FLOATS, *storage_dtypes(format.scale_dtype)))))
            if scale.shape not in [(), (1,)]:
                require_per_block(scale, with_plain_scales(format), self.shape)

    def _require_unshared(self, name: str, axes: int) -> None:
        """A block cannot span the first `axes`, along which the given scale changes."""
        if any(size != 1 for size in block_of(self.format, len(self.shape))[:axes]):
            raise ValueError(
                f"{name} is per expert, but blocks of {self.format.block} would span experts"
            )

    def _check_zeros(self) -> None:
        if self.zeros is None:
            if self.format.zero_point and self.gives_block_scales:
                raise ValueError("a given scale with zero_point=True needs zeros; see rk.quantize")
        elif self.format.zero_point and self.gives_block_scales:
            require_per_block(self.zeros.require(ZERO_DTYPES), self.format, self.shape)
        else:
            raise ValueError("zeros needs a format with zero_point=True, and the blocks' scale")

    def _check_bounds(self) -> None:
        for name, bound in [("min_abs", self.min_abs), ("max_abs", self.max_abs)]:
            if bound is not None and self.gives_block_scales:
                raise ValueError(f"{name} bounds a scale that is measured, but scale is given")
        _require_positive(self.min_abs, "min_abs")
        if isinstance(self.max_abs, Spec):
            self.max_abs.require(FLOATS, (1,) if self.max_abs.ndim else ())
        else:
            _require_positive(self.max_abs, "max_abs")

    def _check_out(self, out: Spec | Quantized) -> Results:
        if not isinstance(out, Quantized):
            raise TypeError("out is an array; to hold a quantized result, expected a Quantized")
        if out.format != self.format:
            raise ValueError(f"out has {out.format}; expected {self.format}")
        check_quantized(
            out,
            "out",
            self.shape,
            layouts=tuple(ScaleLayout),
            zero_dtypes=(zero_dtype(self.zeros),),
            per_row_global=True,
        )
        if out.zeros is not None and not self.format.zero_point:
            raise ValueError("out.zeros is an array, but the format has no zero points")
        if not has_global_scale(self.format):
            if out.global_scale is not None:
                raise ValueError("out.global_scale must be None unless the scales are e4m3")
        elif not isinstance(out.global_scale, Spec):
            raise TypeError(f"out.global_scale is {out.global_scale!r}; expected an array")
        else:
            out.global_scale.require(shape=self._global_shape())
        return out.values, out.scales, out.zeros, out.global_scale


def _require_positive(number: float | None, name: str) -> None:
    if number is not None and not 0 < number < math.inf:
        raise ValueError(f"{name} is {number}; expected a positive, finite number")


def as_quantized(results: Sequence[Array], format: Format, out: Any) -> Quantized:
    """What a public function returns for an op's `Results`."""
    if out is not None:
        return out
    return Quantized(results[0], results[1], format, zeros=results[2], global_scale=results[3])
