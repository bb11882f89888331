"""Quantized arrays and their formats. docs/quant.md describes them for users."""

import dataclasses
import enum
import operator
from typing import Any, Generic, Self

from rtkernels.runtime import A_co, Bundle, DType
from rtkernels.runtime.spec import one_of

WHOLE = -1
"""In a block: the whole axis."""


class Element(enum.StrEnum):
    """A type of code. As a kernel's constant, it names a type that common/codes.cuh takes."""

    bits: int
    dtype: DType  # of the arrays that ops make
    cuda_name: str

    def __new__(
        cls, name: str, bits: int = 0, dtype: DType = DType.uint8, cuda_name: str = ""
    ) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.bits, member.dtype, member.cuda_name = bits, dtype, cuda_name or dtype.cuda_name
        return member

    e4m3 = "e4m3", 8, DType.float8_e4m3fn
    e5m2 = "e5m2", 8, DType.float8_e5m2
    e2m1 = "e2m1", 4, DType.uint8, "float4_e2m1"
    int8 = "int8", 8, DType.int8
    int4 = "int4", 4, DType.uint8, "int4_t"
    int2 = "int2", 2, DType.uint8, "int2_t"
    int32 = "int32", 32, DType.int32
    e4m7 = "e4m7", 12, DType.uint8, "float12_e4m7"


class ScaleLayout(enum.StrEnum):
    """How the last two axes of the scales are arranged in memory."""

    plain = "plain"
    transposed = "transposed"
    transposed_x4 = "transposed_x4"
    swizzled_128x4 = "swizzled_128x4"
    swizzled_8x4 = "swizzled_8x4"


# Plain values, since torch.compile reads the code that looks into these tables.
_ELEMENT_BITS = {element.value: element.bits for element in Element}
_ELEMENT_NAMES = {name: name for name in _ELEMENT_BITS} | {
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float4_e2m1fn": "e2m1",
    "float4_e2m1fn_x2": "e2m1",
}
_BYTE_SCALES = {"e4m3": "float8_e4m3fn", "e8m0": "float8_e8m0fnu"}
_SCALE_NAMES = {
    **{name: name for name in ("float32", "float16", "bfloat16", *_BYTE_SCALES.values())},
    **_BYTE_SCALES,
}
_LAYOUT_NAMES = {layout.value: layout.value for layout in ScaleLayout}


@dataclasses.dataclass(frozen=True)
class Format(Bundle):
    """What codes an array is quantized to, and which of its elements share a scale.

    Common formats have names, such as `rk.FP8_GROUP` and `rk.NVFP4`.

    Attributes:
        element: "e4m3", "e5m2", "e2m1", "int8", "int4" or "int2". Integers are signed. "int32", for
            the sums of an integer product, can only be dequantized. "e4m7" is for `rk.LOSSLESS`.
        block: How many elements share a scale along each of the last axes; -1 is the whole axis,
            and axes further in front have a scale per index. A bare -1 is the whole array.
        scale_dtype: "float32", "float16", "bfloat16", "e4m3" or "e8m0" (powers of two).
        zero_point: Whether `quantize` gives each block of integer codes a zero point.
        scale_layout: "plain", or a layout that other libraries exchange: "transposed" or, for
            one-byte scales, "transposed_x4", "swizzled_128x4" or "swizzled_8x4".

    Example:
        >>> rk.Format("e2m1", block=(1, 16), scale_dtype="e4m3") == rk.NVFP4
        True
    """

    element: str
    block: tuple[int, ...] | int = (1, 128)
    scale_dtype: str = "float32"
    zero_point: bool = dataclasses.field(default=False, kw_only=True)
    scale_layout: str = dataclasses.field(default="plain", kw_only=True)

    _static = ("element", "block", "scale_dtype", "zero_point", "scale_layout")

    def __post_init__(self) -> None:
        for field, names in [
            ("element", _ELEMENT_NAMES),
            ("scale_dtype", _SCALE_NAMES),
            ("scale_layout", _LAYOUT_NAMES),
        ]:
            object.__setattr__(self, field, _canonical(field, getattr(self, field), names))
        object.__setattr__(self, "block", _checked_block(self.block))
        if not isinstance(self.zero_point, bool):
            raise TypeError(f"zero_point is {self.zero_point!r}; expected True or False")
        if self.zero_point and not self.element.startswith("int"):
            raise ValueError(f"zero_point needs integer codes, but element is {self.element!r}")
        if self.scale_layout != "plain":
            self._check_scale_layout()
        super().__post_init__()

    def _check_scale_layout(self) -> None:
        if self.zero_point or self.block == WHOLE:
            raise ValueError(
                f"scale_layout is {self.scale_layout!r}; with zero points, or with one scale for"
                " the whole array, expected 'plain'"
            )
        if self.scale_layout != "transposed" and not self.scale_dtype.startswith("float8"):
            raise ValueError(
                f"scale_layout {self.scale_layout!r} needs e4m3 or e8m0 scales, but scale_dtype is"
                f" {self.scale_dtype!r}"
            )


def _canonical(field: str, value: Any, names: dict[str, str]) -> str:
    """Takes a name, or any framework's dtype of that name."""
    name = value if isinstance(value, str) else getattr(value, "__name__", None) or str(value)
    name = name.split(".")[-1]
    if name not in names:
        raise ValueError(f"{field} is {value!r}; expected {one_of(map(repr, names))}")
    return names[name]


def _checked_block(block: Any) -> tuple[int, ...] | int:
    if isinstance(block, int) and block == WHOLE:
        return WHOLE
    try:
        sizes = tuple([operator.index(size) for size in block])
    except TypeError:
        raise TypeError(f"block is {block!r}; expected a tuple of ints, or -1") from None
    if not sizes or not all(size == WHOLE or 0 < size < 2**31 for size in sizes):
        raise ValueError(f"block is {block!r}; expected sizes that are positive, or -1")
    return sizes


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized(Bundle, Generic[A_co]):
    """An array stored as codes: `value = (code - zero) * scale * global_scale`.

    It is a pytree in torch and JAX. Its arrays are checked by each op that takes it.

    Attributes:
        values: The codes. FP8 codes have their own dtype or are uint8. Narrower codes are packed
            along the last axis of a uint8 array, the first in the lowest bits; e2m1 ones may also
            be torch's float4_e2m1fn_x2.
        scales: One per block, with the axes of `values`; blocks at the edges may be partial. The
            axes that a block spans whole may be left out. One-byte scales may be uint8. The
            products and `dequantize` take wider ones in any float dtype.
        format: A `Format`.
        zeros: None, or zero points shaped like `scales`: int8, or float32 for those that are
            fractions or lie outside int8.
        global_scale: None, a number, or an array: one value, one for each matrix of a stack, or
            one for each row, as when weights with a global scale each are concatenated.

    Example:
        >>> codes, scales = xp.zeros((8, 128), "uint8"), xp.ones((8, 2), "float16")
        >>> rk.Quantized(codes, scales, rk.INT4_GROUP).shape
        (8, 256)
    """

    values: A_co
    scales: A_co
    format: Format
    zeros: A_co | None = dataclasses.field(default=None, kw_only=True)
    global_scale: A_co | float | None = dataclasses.field(default=None, kw_only=True)

    _static = ("format",)

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            raise TypeError(f"format is {self.format!r}; expected a Format, such as rk.FP8_GROUP")
        super().__post_init__()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that the codes stand for."""
        *leading, stored = self.values.shape
        return (*leading, stored * max(8 // _ELEMENT_BITS[self.format.element], 1))


FP8_TENSOR = Format("e4m3", WHOLE)
FP8_ROW = Format("e4m3", (1, WHOLE))
FP8_GROUP = Format("e4m3", (1, 128))
FP8_BLOCK = Format("e4m3", (128, 128))
INT8_ROW = Format("int8", (1, WHOLE))
INT4_GROUP = Format("int4", (1, 128), "float16")
NVFP4 = Format("e2m1", (1, 16), "e4m3")
MXFP4 = Format("e2m1", (1, 32), "e8m0")
MXFP8 = Format("e4m3", (1, 32), "e8m0")
LOSSLESS = Format("e4m7", (1, WHOLE), "bfloat16")
