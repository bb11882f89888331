"""Reads the layout of `struct Params` from a kernel's source, so that it is stated only once."""

import dataclasses
import functools
import os
import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

from rtkernels.runtime import source
from rtkernels.runtime.dtypes import DType
from rtkernels.runtime.errors import CompileError
from rtkernels.runtime.kernel import Kernel

WORD_BYTES = 8
TENSOR_MAP_BYTES = 128

_DTYPES = {dtype.cuda_name: dtype for dtype in DType} | {
    spelling: DType(name)
    for name, spellings in dict(
        int8="signed char",
        uint8="uint8_t, unsigned char",
        int16="short",
        uint16="unsigned short",
        int32="int",
        uint32="unsigned, unsigned int",
        int64="long, long long, long long int",
        uint64="size_t, unsigned long, unsigned long long, unsigned long long int",
        float16="half, __half",
        bfloat16="nv_bfloat16, __nv_bfloat16",
    ).items()
    for spelling in spellings.split(", ")
}
_VECTORS = {"float2": DType.float32, "float4": DType.float32, "half2": DType.float16}
_STRUCT_CODES = dict(
    bool="?",
    int8="b",
    uint8="B",
    int16="h",
    uint16="H",
    int32="i",
    uint32="I",
    int64="q",
    uint64="Q",
    float32="f",
    float64="d",
)
_QUALIFIER = re.compile(r"\b(const|volatile|__restrict__|__restrict)\b")
_FIELD = re.compile(r"([\w ]+?) ?(?:< ?(.*?) ?>)? ?(\*?) ?\b(\w+) ?(?:\[(\d+)\])?")
_ALIAS = re.compile(r"^(?:using (\w+) = ([\w ]+)|typedef ([\w ]+) (\w+));", re.MULTILINE)
_INNERMOST_BLOCK = re.compile(r"\{[^{}]*\}")


class Field(NamedTuple):
    ctype: "CType"
    offset: int
    length: int | None  # of an array


@dataclasses.dataclass(frozen=True)
class CType:
    """A scalar (which has a `struct` code), a pointer to `name`, a tensor map or a struct."""

    name: str
    size: int
    alignment: int
    code: str = ""
    fields: Mapping[str, Field] = dataclasses.field(default_factory=dict)
    is_pointer: bool = False


TENSOR_MAP = CType("TensorMap", TENSOR_MAP_BYTES, 64)


def params_type(kernel: Kernel) -> CType:
    """The layout of a kernel's `Params`."""
    return _parse(source.read(kernel).declarations, "Params")


def pointee_dtypes(kernel: Kernel, pointer: CType) -> tuple[DType, ...] | None:
    """Those of the arrays that a pointer takes, or None for any, as with `void*`.

    Our own kernels are exempt: their ops check dtypes, and some move bytes under another type.
    """
    if not os.path.isabs(kernel.file):
        return None
    name = _aliases(source.read(kernel).declarations).get(pointer.name, pointer.name)
    dtype = kernel.constants.get(name) or _DTYPES.get(name) or _VECTORS.get(name)
    if not isinstance(dtype, DType):
        return None
    if dtype is DType.uint8:
        return tuple(other for other in DType if other.itemsize == 1 and other is not DType.int8)
    is_narrow_float = dtype.itemsize == 1 and dtype.startswith("float")
    return (dtype, DType.uint8) if is_narrow_float else (dtype,)  # CuPy has FP8 only as bytes


@functools.cache
def _aliases(declarations: str) -> dict[str, str]:
    found = _ALIAS.findall(declarations)
    pairs = ((name or last, meaning or first) for name, meaning, first, last in found)
    return {name: meaning for name, meaning in pairs if name not in _DTYPES}


def _members(declarations: str, name: str) -> list[str]:
    """The data members of a struct, one declaration each, without qualifiers."""
    opening = re.search(rf"\bstruct\s+{name}\s*\{{", declarations)
    if opening is None:
        raise CompileError(
            f"found no `struct {name}`; Params holds pointers, bool, integers, float, double,"
            " and structs and arrays of these"
        )
    text = declarations[opening.end() :]
    while "{" in text[: text.find("}")]:
        text = _INNERMOST_BLOCK.sub(";", text, count=1)
    statements = [
        " ".join(s.split()) for s in _QUALIFIER.sub("", text[: text.find("}")]).split(";")
    ]
    return [s for s in statements if s and "(" not in s and not s.startswith(("static", "using"))]


@functools.cache
def _parse(declarations: str, name: str, element: str | None = None) -> CType:
    """`element` is the argument of a template such as `Rows`."""
    dtype = _DTYPES.get(_aliases(declarations).get(name, name))
    if code := dtype and _STRUCT_CODES.get(dtype):
        return CType(name, struct.calcsize(code), struct.calcsize(code), code)
    if name == TENSOR_MAP.name:
        return TENSOR_MAP
    fields, size, alignment = {}, 0, 1
    for member in _members(declarations, name):
        parts = _FIELD.fullmatch(member)
        if parts is None:
            raise CompileError(f"struct {name} has `{member}`; expected `type name;`")
        type_name, argument, star, field, count = parts.groups()
        if star:
            pointee = element if element and name == "Rows" else type_name
            ctype = CType(pointee, WORD_BYTES, WORD_BYTES, is_pointer=True)
        else:
            ctype = _parse(declarations, type_name, argument)
        length = int(count) if count else None
        size += -size % ctype.alignment
        fields[field] = Field(ctype, size, length)
        size += ctype.size * (length or 1)
        alignment = max(alignment, ctype.alignment)
    return CType(name, size + -size % alignment, alignment, fields=fields)
