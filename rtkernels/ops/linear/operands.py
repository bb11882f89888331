"""Which arrays and formats the products take, and the `Operand`s that they become."""

import dataclasses
from collections.abc import Sequence

from rtkernels.ops.common.cache_layout import check_layer
from rtkernels.ops.common.formats import WHOLE, Element, Format, Quantized, ScaleLayout
from rtkernels.ops.common.quantized_argument import (
    ANY_SCALES,
    block_of,
    check_quantized,
    scale_dtype,
    scale_grid,
    values_of,
    zero_grid,
)
from rtkernels.ops.common.views import by_first_axes, elements_as_rows, with_leading_axes
from rtkernels.ops.linear.problem import Layer, Operand
from rtkernels.ops.quant import LosslessWeight, ReorderedWeight, check_lossless
from rtkernels.runtime import HALVES, Array, DType, Spec
from rtkernels.runtime.spec import ShapePattern, one_of

MAX_SIZE = 2**29
RUN = 32  # elements along the depth that the kernels decode at once
MIN_GROUP = 16  # the depth of an mma

WEIGHT_ELEMENTS = {
    Element.e4m3: (Element.e4m3, Element.e5m2, Element.int4, Element.e2m1),
    Element.e5m2: (Element.e4m3, Element.e5m2, Element.int4, Element.e2m1),
    Element.int8: (Element.int8, Element.int4),
    Element.e2m1: (Element.e2m1,),
}
"""For each type of code in x, those that the weight may have. A 16-bit x goes with any."""


@dataclasses.dataclass(frozen=True, eq=False)
class PreparedWeight(Quantized):
    """4-bit codes in the order of linear/prepare_weight.cu, and perhaps transposed scales."""


@dataclasses.dataclass(frozen=True, eq=False)
class Wint2Weight(Quantized):
    """Bytes that linear/wint2.cuh decodes, with a slope and an offset for each feature."""

    slopes: Array = dataclasses.field(kw_only=True)
    offsets: Array = dataclasses.field(kw_only=True)


def has_transposed_scales(prepared_format: Format) -> bool:
    """One-byte scales come in short groups, which are read fastest along a row."""
    return DType(prepared_format.scale_dtype).itemsize > 1


def _as_plain(weight: Quantized) -> Quantized:
    """A repacked weight with its scales viewed as any other's."""
    if not isinstance(weight, PreparedWeight | Wint2Weight):
        return weight
    scales, zeros, format = weight.scales, weight.zeros, weight.format
    if isinstance(weight, PreparedWeight) and has_transposed_scales(format):
        scales, zeros = transposed(scales), zeros and transposed(zeros)
        format = dataclasses.replace(format, scale_layout=ScaleLayout.plain.value)
    return Quantized(weight.values, scales, format, zeros=zeros, global_scale=weight.global_scale)


def _lines(weight: Quantized) -> list[Spec]:
    return [weight.slopes, weight.offsets] if isinstance(weight, Wint2Weight) else []


def transposed(array: Spec) -> Spec:
    return array.permute(*range(array.ndim - 2), -1, -2)


def check_x(x: Spec | Quantized, shape: ShapePattern, name: str = "x") -> tuple[int, ...]:
    """Raise unless the kernels can read x; give its shape."""
    if isinstance(x, Spec):
        return x.require(HALVES, shape).shape
    found = check_quantized(x, name, shape, elements=tuple(WEIGHT_ELEMENTS), **ANY_SCALES)
    _check_block(x, name, free_axes=1)
    return found


def check_weight(
    weight: Spec | Quantized, shape: ShapePattern, name: str = "weight"
) -> tuple[int, ...]:
    """Raise unless the kernels can read the weight; give its shape."""
    if isinstance(weight, Spec):
        found = weight.require(HALVES, shape).shape
    elif isinstance(weight, LosslessWeight):
        found = check_lossless(weight, name, shape)
    elif isinstance(weight, ReorderedWeight):
        *stack, _, columns = check_weight(weight.stored(), (*shape[:-1], "columns"), name)
        weight.order.require(DType.int32, (*stack, columns))
        found = Spec(weight.shape, weight.values.dtype, name=name).require(shape=shape).shape
    else:
        found = check_quantized(_as_plain(weight), name, shape, **ANY_SCALES)
        _check_block(weight, name, free_axes=2)
        for array in _lines(weight):
            array.require(DType.float32, found[:-1])
        if isinstance(weight, Wint2Weight) and weight.zeros is not None:
            raise ValueError(f"{name}.zeros is an array, but WINT2 codes have no zero points")
    if any(size > MAX_SIZE for size in found):
        raise ValueError(f"{name} has shape {list(found)}; the limit is {MAX_SIZE} along each axis")
    return found


def checked_layer(layer: Spec | int | None, weight: Spec | Quantized, name: str) -> Layer | None:
    """For a checked weight, whose first axis is that of the layers if there is a `layer`."""
    if layer is None:
        return None
    layers, *experts, _, _ = weight.shape
    if isinstance(weight, ReorderedWeight):
        raise TypeError(f"layer is given, but {name} is in act-order")
    if layers == 0:
        raise ValueError(f"layer is given, but {name} has no layers")
    check_layer(values_of(weight), layer)
    return Layer(layer, layers - 1, *experts)


def as_stack(array: Spec, ndim: int, weight: Spec | Quantized) -> Spec:
    """An array of a weight with `ndim` axes, the first of which counts its matrices."""
    if array.ndim <= ndim:
        return with_leading_axes(array, ndim)
    (layers, experts, *_), (by_layer, by_expert, *strides) = weight.shape, array.strides
    if layers > 1 and experts > 1 and by_layer != experts * by_expert:
        raise ValueError(f"{array.name} has axes of layers and of experts that do not merge")
    stride = by_expert if experts > 1 else by_layer
    return array.view((layers * experts, *array.shape[2:]), (stride, *strides))


def check_pair(
    x: Spec | Quantized,
    weight: Spec | Quantized,
    name: str = "weight",
    *,
    is_reordered: bool = False,
) -> None:
    """Raise unless the two types go together. Only a plain x can still be reordered."""
    if isinstance(weight, LosslessWeight):
        dtype = DType.bfloat16 if weight.is_packed else weight.values.dtype
        weight = Spec(weight.shape, dtype, name=name)
    if isinstance(x, Spec):
        if isinstance(weight, Spec):
            weight.require(x.dtype)
        return
    if isinstance(weight, ReorderedWeight) and not is_reordered:
        raise TypeError(f"x is a Quantized, but {name} is in act-order; expected an array")
    accepted = WEIGHT_ELEMENTS[Element(x.format.element)]
    if isinstance(weight, Spec) or weight.format.element not in accepted:
        came = (
            f"dtype {weight.dtype}"
            if isinstance(weight, Spec)
            else f"{weight.format.element} codes"
        )
        raise TypeError(
            f"{name} has {came}; with {x.format.element} codes in x, expected a Quantized with"
            f" {one_of(accepted)} codes"
        )


def _check_block(q: Quantized, name: str, free_axes: int) -> None:
    block = block_of(q.format, len(q.shape))
    if any(size not in (1, WHOLE) for size in block[:-free_axes]):
        last = "the last axis" if free_axes == 1 else "the last two axes"
        raise ValueError(f"{name} has blocks of {block}; expected 1 or -1 before {last}")
    if block[-1] != WHOLE and block[-1] % MIN_GROUP:
        raise ValueError(
            f"{name} has groups of {block[-1]} along its last axis; expected -1 or a multiple of"
            f" {MIN_GROUP}"
        )


def _arrays(q: Quantized) -> list[Spec | None]:
    """The values, scales, zero points and global scales, each with all the axes of the values."""
    global_scale = q.global_scale
    global_scales = by_first_axes(global_scale, q.shape) if isinstance(global_scale, Spec) else None
    return [q.values, scale_grid(q), zero_grid(q), global_scales]


def x_arrays(x: Spec | Quantized) -> list[Spec | None]:
    """The arrays that make up x, all with its leading axes."""
    if isinstance(x, Spec):
        return [x]
    return [a and a.view((*x.shape[:-1], a.shape[-1]), a.strides) for a in _arrays(x)]


def x_operand(x: Spec | Quantized, arrays: Sequence[Spec | None]) -> Operand:
    """`arrays` are the `x_arrays`, each viewed as `[batch, token, last axis]`."""
    assert arrays[0] is not None
    return Operand(arrays[0]) if isinstance(x, Spec) else _quantized_operand(x, arrays)


def weight_operand(weight: Spec | Quantized) -> Operand:
    """Of a checked matrix, or stack of matrices. One in act-order needs x in its order."""
    if isinstance(weight, Spec):
        return Operand(as_stack(weight, 3, weight))
    if isinstance(weight, ReorderedWeight):
        return weight_operand(weight.stored())
    if isinstance(weight, LosslessWeight):
        if not weight.is_packed:
            return weight_operand(weight.values)
        values, headers = (as_stack(array, 3, weight) for array in (weight.values, weight.scales))
        return Operand(values, Element.e4m7, headers, DType.int32, escapes=weight.escapes)
    arrays = [array and as_stack(array, 3, weight) for array in _arrays(_as_plain(weight))]
    lines = [elements_as_rows(as_stack(array, 2, weight)) for array in _lines(weight)]
    return dataclasses.replace(
        _quantized_operand(weight, arrays),
        block_rows=max(block_of(weight.format, len(weight.shape))[-2], 1),
        is_prepared=isinstance(weight, PreparedWeight),
        lines=(lines[0], lines[1]) if lines else None,
    )


def _quantized_operand(q: Quantized, arrays: Sequence[Spec | None]) -> Operand:
    values, scales, zeros, global_scales = arrays
    assert values is not None
    return Operand(
        values,
        Element(q.format.element),
        scales=scales and elements_as_rows(scales),
        scale_dtype=scale_dtype(q),
        zeros=zeros and elements_as_rows(zeros),
        global_scale=global_scales or (1.0 if q.global_scale is None else q.global_scale),
        group=max(block_of(q.format, len(q.shape))[-1], 0),
    )
