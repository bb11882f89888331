"""How every op checks a `Quantized` argument, and finds the scale of a code."""

from collections.abc import Collection, Sequence
from typing import Any

from rtkernels.ops.common.formats import WHOLE, Element, Format, Quantized, ScaleLayout
from rtkernels.ops.common.tiling import ceil_div, round_up
from rtkernels.runtime import FLOATS, DType, Spec
from rtkernels.runtime.spec import ShapePattern, one_of

NARROW_ELEMENTS = tuple(element for element in Element if element.bits <= 8)
STRIDED_LAYOUTS = (ScaleLayout.plain, ScaleLayout.transposed)
"""The layouts that `scale_grid` can present as a view."""
ZERO_DTYPES = (DType.int8, DType.float32)
ANY_SCALES: dict[str, Any] = dict(zero_dtypes=ZERO_DTYPES, per_row_global=True, any_floats=True)
"""The options of `check_quantized` for an op that reads every kind of scale and zero point."""


def block_of(format: Format, ndim: int, name: str = "the array") -> tuple[int, ...]:
    """A format's block with one entry per axis of an array; `WHOLE` stays as it is."""
    if not isinstance(format.block, tuple):
        return (WHOLE,) * ndim
    needed = max(len(format.block), 1 if format.scale_layout == ScaleLayout.plain else 2)
    if ndim < needed:
        raise ValueError(f"{name} has {ndim} axes; {format} needs at least {needed}")
    return (1,) * (ndim - len(format.block)) + format.block


def grid_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """How many blocks an array has along each axis."""
    axes = zip(shape, block_of(format, len(shape)), strict=True)
    return tuple(1 if block == WHOLE else ceil_div(size, block) for size, block in axes)


def scales_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape in which an array's scales are stored, with the layout's padding."""
    grid = grid_shape(format, shape)
    if format.scale_layout == ScaleLayout.plain:
        return grid
    *leading, rows, columns = grid
    if format.scale_layout == ScaleLayout.transposed:
        return (*leading, columns, round_up(rows, 4))
    if format.scale_layout == ScaleLayout.transposed_x4:
        return (*leading, ceil_div(columns, 4), round_up(rows, 4), 4)
    tile_rows = 128 if format.scale_layout == ScaleLayout.swizzled_128x4 else 8
    return (*leading, round_up(rows, tile_rows), round_up(columns, 4))


def storage_dtypes(dtype: str) -> tuple[str, ...]:
    """CuPy has no FP8, so FP8 data may always come as uint8."""
    return (dtype, DType.uint8) if dtype.startswith("float8") else (dtype,)


def scale_dtype(q: Quantized) -> DType:
    """The type that the scales are read as. That of floats need not be their format's."""
    return q.scales.dtype if q.scales.dtype in FLOATS else DType(q.format.scale_dtype)


def global_scale_dtype(scale: Spec | float | None) -> DType:
    return scale.dtype if isinstance(scale, Spec) else DType.float32


def zero_dtype(zeros: Spec | None) -> DType:
    """What to compile a kernel for, even one that reads none."""
    return zeros.dtype if zeros else DType.int8


def check_quantized(
    q: Quantized,
    name: str,
    shape: ShapePattern = (..., "width"),
    *,
    elements: Collection[str] = NARROW_ELEMENTS,
    layouts: Collection[str] = STRIDED_LAYOUTS,
    zero_dtypes: Sequence[DType] = (DType.int8,),
    per_row_global: bool = False,
    any_floats: bool = False,
) -> tuple[int, ...]:
    """Raise unless the arrays of `q` fit each other, its format and these limits; give its shape.

    An op must honour `q.zeros` and `q.global_scale`, or refuse them, as it must `q.format.block`.
    With `any_floats` it must go by the dtypes of the scales and the global scale.
    """
    if type(q) is not Quantized:
        raise TypeError(f"{name} has been repacked for one op; expected a plain Quantized")
    for field, optional in [("values", False), ("scales", False), ("zeros", True)]:
        array = getattr(q, field)
        if not (isinstance(array, Spec) or (optional and array is None)):
            raise TypeError(f"{name}.{field} is {array!r}; expected an array")
    format = q.format
    if format.element not in elements:
        raise TypeError(f"{name} has {format.element} codes; expected {one_of(elements)}")
    if format.scale_layout not in layouts:
        raise ValueError(
            f"{name} has the scale layout {format.scale_layout}; expected {one_of(layouts)}"
            " (rk.swizzle_scales converts)"
        )
    packed = (DType.float4_e2m1fn_x2,) if format.element == Element.e2m1 else ()
    q.values.require((*storage_dtypes(Element(format.element).dtype), *packed), (..., "width"))
    Spec(q.shape, q.values.dtype, name=name).require(shape=shape)
    block_of(format, len(q.shape), name)
    is_free = any_floats and format.scale_dtype in FLOATS
    q.scales.require(FLOATS if is_free else storage_dtypes(format.scale_dtype))
    require_per_block(q.scales, format, q.shape)
    _check_zeros(q, name, zero_dtypes)
    if isinstance(q.global_scale, Spec):
        q.global_scale.require(FLOATS if any_floats else DType.float32)
    check_global_scale(q.global_scale, f"{name}.global_scale", q.shape, per_row=per_row_global)
    return q.shape


def _check_zeros(q: Quantized, name: str, dtypes: Sequence[DType]) -> None:
    if q.zeros is None:
        if q.format.zero_point:
            raise ValueError(f"{name}.zeros is None, but its format has zero_point=True")
        return
    if not q.format.element.startswith("int") or q.format.scale_layout != ScaleLayout.plain:
        raise ValueError(f"{name} has zeros, which need integer codes and plain scales")
    require_per_block(q.zeros.require(dtypes), q.format, q.shape)


def check_global_scale(
    scale: object, name: str, shape: Sequence[int], *, per_row: bool = False
) -> None:
    """None, a number, or an array with one value in all, one per matrix, or perhaps one per row."""
    if not isinstance(scale, Spec):
        if isinstance(scale, bool) or not (scale is None or hasattr(scale, "__float__")):
            raise TypeError(f"{name} is {scale!r}; expected an array, a number or None")
        return
    shapes = {"matrix": tuple(shape[:-2])} | ({"row": tuple(shape[:-1])} if per_row else {})
    if scale.require(FLOATS).shape not in [*shapes.values(), (), (1,)]:
        others = "".join(f", or one per {unit}: {list(s)}" for unit, s in shapes.items() if s)
        raise ValueError(f"{name} has shape {list(scale.shape)}; expected one value{others}")


def require_per_block(array: Spec, format: Format, shape: Sequence[int]) -> None:
    """Raise unless an array is shaped as the scales of an array of `shape`."""
    expected = scales_shape(format, shape)
    if array.shape == expected:
        return
    if format.scale_layout == ScaleLayout.plain:
        axes = zip(expected, block_of(format, len(shape)), strict=True)
        divided = tuple(blocks for blocks, block in axes if block != WHOLE)
        if array.shape == divided or (not divided and array.size == 1):
            return
    raise ValueError(
        f"{array.name} has shape {list(array.shape)}; expected {list(expected)} for blocks of"
        f" {format.block} in {list(shape)}, in the {format.scale_layout} layout"
    )


def block_grid(array: Spec, format: Format, shape: Sequence[int]) -> Spec:
    """Checked scales or zeros, as a view of `grid_shape` whose stride is 0 along shared axes."""
    grid = grid_shape(format, shape)
    strides = list(array.strides)
    if format.scale_layout == ScaleLayout.transposed:
        strides[-2:] = strides[-1], strides[-2]
    elif array.ndim != len(shape):
        given = iter(strides)
        strides = [0 if block == WHOLE else next(given) for block in block_of(format, len(shape))]
    return array.view(grid, [0 if n == 1 else s for n, s in zip(grid, strides, strict=True)])


def values_of(argument: Spec | Quantized) -> Spec:
    """The array that is stored, whether it holds codes or plain values."""
    return argument if isinstance(argument, Spec) else argument.values


def scale_grid(q: Quantized) -> Spec:
    """A checked argument's scales with one axis per axis of its values. No stride need be 1."""
    return block_grid(q.scales, q.format, q.shape)


def zero_grid(q: Quantized) -> Spec | None:
    """As `scale_grid`, for the zero points."""
    return q.zeros and block_grid(q.zeros, q.format, q.shape)
