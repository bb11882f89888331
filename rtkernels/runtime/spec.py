"""Descriptions of arrays: all that an op's declaration sees of its operands."""

import math
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from rtkernels.runtime.dtypes import DType, as_dtype
from rtkernels.runtime.sizes import gcd

Array: TypeAlias = Any
"""A CuPy, torch, JAX or other DLPack array; on the simulator also a NumPy one."""

ShapePattern: TypeAlias = Sequence[int | str | EllipsisType]

MAX_ALIGNMENT = 16  # bytes: the widest load, so more makes no difference to a kernel
ALIGNMENT_BITS = MAX_ALIGNMENT - 1  # those of an address that decide its alignment


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a row-major array without gaps."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * size
    return tuple(reversed(strides))


def one_of(choices: Iterable[object]) -> str:
    """'a, b or c', for error messages."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


class Spec:
    """The shape, dtype and memory layout of an array, without its data.

    `Spec(shape, dtype)` describes a new dense array: a result if `Op.check` returns it, scratch
    if only a launch mentions it. Strides count elements; `alignment` is that of the first
    element, in bytes. Under `torch.compile`, sizes may be symbolic during `Op.check`.
    """

    __slots__ = ("_base", "_offset_bytes", "alignment", "dtype", "name", "shape", "strides")

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DType | str,
        *,
        strides: Sequence[int] | None = None,
        alignment: int = MAX_ALIGNMENT,
        name: str = "array",
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = as_dtype(dtype)
        self.strides = dense_strides(shape) if strides is None else tuple(strides)
        self.alignment = alignment
        self.name = name
        self._base: Spec | None = None
        self._offset_bytes = 0

    @staticmethod
    def result(shape: Sequence[int], dtype: DType | str, out: "Spec | None" = None) -> "Spec":
        """A new array, or the caller's `out` after checking that it fits."""
        return Spec(shape, dtype) if out is None else out.require(dtype, shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie in row-major order without gaps."""
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return self.size == 0 or all(size == 1 or got == dense for size, got, dense in axes)

    @property
    def row_alignment(self) -> int:
        """The alignment in bytes, at most 16, that the start of every row has."""
        leading = zip(self.shape[:-1], self.strides, strict=False)
        steps = (stride * self.dtype.itemsize for size, stride in leading if size > 1)
        return gcd(self.alignment, *steps)

    def require(
        self, dtype: str | Sequence[str] | None = None, shape: ShapePattern | None = None
    ) -> "Spec":
        """Raise unless the array has this dtype (or one of these) and shape; return it.

        In `shape`, a string names an axis of any size and a leading `...` stands for any number
        of axes: `x.require("float32", (..., "heads", 128))`.
        """
        dtypes = (dtype,) if isinstance(dtype, str) else dtype
        if dtypes is not None and self.dtype not in dtypes:
            raise TypeError(f"{self.name} has dtype {self.dtype}; expected {one_of(dtypes)}")
        if shape is not None and not _shape_matches(self.shape, shape):
            expected = ", ".join("..." if axis is ... else str(axis) for axis in shape)
            raise ValueError(f"{self.name} has shape {list(self.shape)}; expected [{expected}]")
        return self

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Spec":
        """The same memory under another shape, starting `offset` elements in."""
        offset_bytes = offset * self.dtype.itemsize
        alignment = gcd(self.alignment, offset_bytes)
        view = Spec(shape, self.dtype, strides=strides, alignment=alignment, name=self.name)
        view._base = self._base or self
        view._offset_bytes = self._offset_bytes + offset_bytes
        return view

    def bytes_as(self, dtype: DType | str) -> "Spec":
        """An array of bytes as wider elements, to which its rows must be aligned."""
        size = as_dtype(dtype).itemsize
        strides = [stride // size for stride in self.strides[:-1]]
        view = self.view((*self.shape[:-1], self.shape[-1] // size), (*strides, 1))
        view.dtype = as_dtype(dtype)
        return view

    def select(self, index: int) -> "Spec":
        """The same memory as `array[index]`."""
        return self.view(self.shape[1:], self.strides[1:], index % self.shape[0] * self.strides[0])

    def permute(self, *axes: int) -> "Spec":
        """The same memory with its axes in another order."""
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])


class HostSpec(Spec):
    """An argument in host memory, in a call that may run on a GPU. See `Op._host_fields`."""

    __slots__ = ()


class FixedSpec(Spec):
    """Memory at a known address that is no argument of the call, such as another process's."""

    __slots__ = ("address",)

    def __init__(self, address: int, shape: Sequence[int], dtype: DType | str) -> None:
        super().__init__(shape, dtype, alignment=math.gcd(address, MAX_ALIGNMENT))
        self.address = address


def _shape_matches(shape: tuple[int, ...], pattern: ShapePattern) -> bool:
    if pattern and pattern[0] is ...:
        pattern = pattern[1:]
        shape = shape[max(len(shape) - len(pattern), 0) :]
    return len(shape) == len(pattern) and all(
        isinstance(expected, str) or size == expected
        for size, expected in zip(shape, pattern, strict=True)
    )


def locate(spec: Spec) -> tuple[Spec, int]:
    """The array that a view looks into, and how many bytes in it starts."""
    return spec._base or spec, spec._offset_bytes


def byte_span(spec: Spec) -> tuple[int, int]:
    """The first byte of an array and the byte past its last, relative to its first element."""
    if spec.size == 0:
        return 0, 0
    axes = list(zip(spec.shape, spec.strides, strict=True))
    first = sum((size - 1) * stride for size, stride in axes if stride < 0)
    last = sum((size - 1) * stride for size, stride in axes if stride > 0)
    return first * spec.dtype.itemsize, (last + 1) * spec.dtype.itemsize
