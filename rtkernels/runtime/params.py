"""Packs a launch's values into the kernel's `Params` struct.

The layout is read from the kernel's own source, so a value always has the width that the kernel
expects. All but the arrays' addresses is worked out once per plan.
"""

import dataclasses
import functools
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rtkernels.runtime import source
from rtkernels.runtime.dtypes import INDICES, DType
from rtkernels.runtime.errors import CompileError
from rtkernels.runtime.kernel import BoxLayout, Kernel, Launch, TensorMap
from rtkernels.runtime.spec import Spec, locate

ROWS_LEADING_AXES = 4  # as in common/arrays.cuh
TENSOR_MAP_BYTES = 128

_SCALAR_CODES = {
    "bool": "?",
    "int": "i",
    "int32_t": "i",
    "unsigned": "I",
    "uint32_t": "I",
    "int64_t": "q",
    "uint64_t": "Q",
    "float": "f",
    "double": "d",
}
_FIELD = re.compile(r"(?:const\s+)?(\w+)\s*(?:<.*>)?\s*(\*?)\s*\b(\w+)\s*(?:\[(\d+)\])?", re.DOTALL)
_INNERMOST_BLOCK = re.compile(r"\{[^{}]*\}")


@dataclasses.dataclass(frozen=True)
class CType:
    """A scalar, pointer, tensor map or struct, with its `struct` format."""

    name: str
    format: str
    size: int
    alignment: int
    fields: Mapping[str, tuple["CType", int | None]] | None = None  # type and array length
    pack_scalar: Callable[[Any], bytes] | None = None


_POINTER = CType("pointer", "Q", 8, 8)
_TENSOR_MAP = CType("TensorMap", f"{TENSOR_MAP_BYTES}s", TENSOR_MAP_BYTES, 64)


def _members(declarations: str, name: str) -> list[str]:
    """The data members of a struct, one declaration each."""
    opening = re.search(rf"\bstruct\s+{name}\s*\{{", declarations)
    if opening is None:
        raise CompileError(
            f"found no `struct {name}`; Params holds pointers, {', '.join(_SCALAR_CODES)},"
            " and structs and arrays of these"
        )
    text = declarations[opening.end() :]
    while "{" in text[: text.find("}")]:
        text = _INNERMOST_BLOCK.sub(";", text, count=1)
    statements = (statement.strip() for statement in text[: text.find("}")].split(";"))
    return [s for s in statements if s and "(" not in s and not s.startswith(("static", "using"))]


@functools.cache
def _parse(declarations: str, name: str) -> CType:
    if code := _SCALAR_CODES.get(name):
        scalar = _compiled_format(code)
        return CType(name, code, scalar.size, scalar.size, pack_scalar=scalar.pack)
    if name == "TensorMap":
        return _TENSOR_MAP
    fields, formats, size, alignment = {}, [], 0, 1
    for member in _members(declarations, name):
        parts = _FIELD.fullmatch(member)
        if parts is None:
            raise CompileError(f"struct {name} has `{member}`; expected `type name;`")
        ctype = _POINTER if parts[2] else _parse(declarations, parts[1])
        length = int(parts[4]) if parts[4] else None
        padding = -size % ctype.alignment
        formats.append(f"{padding}x" + ctype.format * (length or 1))
        size += padding + ctype.size * (length or 1)
        alignment = max(alignment, ctype.alignment)
        fields[parts[3]] = ctype, length
    padding = -size % alignment
    return CType(name, "".join(formats) + f"{padding}x", size + padding, alignment, fields)


def params_type(kernel: Kernel) -> CType:
    """The layout of a kernel's `Params`."""
    return _parse(source.read(kernel).declarations, "Params")


class _FirstElement(NamedTuple):
    """A pointer to an array whose strides travel beside it."""

    array: Spec


def _require_contiguous_rows(array: Spec) -> None:
    if array.ndim and array.shape[-1] > 1 and array.strides[-1] != 1 and array.size:
        raise ValueError(
            f"{array.name} has strides {list(array.strides)}; its last axis must be contiguous"
        )


def _rows_fields(array: Spec | None) -> dict[str, object]:
    if array is None:
        return {"data": None, "strides": (0,) * ROWS_LEADING_AXES}
    _require_contiguous_rows(array)
    padding = (0,) * (ROWS_LEADING_AXES - len(array.strides[:-1]))
    return {"data": _FirstElement(array), "strides": array.strides[:-1] + padding}


def _number_or_array_fields(value: Any, dtypes: Sequence[DType]) -> dict[str, object]:
    if not isinstance(value, Spec):
        return {"data": None, "stride": 0, "value": value or 0}
    value.require(dtypes, ("entries",) if value.ndim else ())
    stride = value.strides[0] if value.size > 1 else 0
    return {"data": _FirstElement(value), "stride": stride, "value": 0}


def _integers_fields(value: Spec | int | None) -> dict[str, object]:
    wide = isinstance(value, Spec) and value.dtype == DType.int64
    return {**_number_or_array_fields(value, INDICES), "wide": wide}


# The structs of common/arrays.cuh are filled from an array or a number, not field by field.
_FIELDS_FROM_VALUE: dict[str, Callable[[Any], dict[str, object]]] = {
    "Rows": _rows_fields,
    "Integers": _integers_fields,
    "Floats": lambda value: _number_or_array_fields(value, (DType.float32,)),
}


class Packer:
    """Gives the bytes of one launch's `Params` from the addresses of a call's arrays.

    `slot_of` says where an array's address will stand in the list that `pack` gets.
    """

    def __init__(self, launch: Launch, slot_of: Callable[[Spec], int]) -> None:
        ctype = params_type(launch.kernel)
        self._slot_of = slot_of
        self._values: list[Any] = []
        self._pointers: list[tuple[int, int, int]] = []  # position in _values, slot, byte offset
        self._tensor_maps: list[tuple[int, BoxLayout]] = []
        self._pack = _compiled_format(ctype.format).pack
        self._add_struct(ctype, launch.params, "Params")
        del self._slot_of

    def pack(self, addresses: Sequence[int], encode_map: Callable[..., bytes] | None) -> bytes:
        values = self._values.copy()
        for position, slot, offset in self._pointers:
            values[position] = addresses[slot] + offset
        for position, layout in self._tensor_maps:
            assert encode_map is not None, "only Hopper kernels take tensor maps"
            values[position] = encode_map(layout, values[position])
        return self._pack(*values)

    def _add_struct(self, ctype: CType, value: Any, name: str) -> None:
        assert ctype.fields is not None
        adapt = _FIELDS_FROM_VALUE.get(ctype.name)
        values: Mapping[str, Any] = adapt(value) if adapt else value
        if values.keys() != ctype.fields.keys():
            raise TypeError(f"{name} has the fields {list(ctype.fields)}; got {list(values)}")
        for field, (field_type, length) in ctype.fields.items():
            elements = (values[field],) if length is None else values[field]
            if len(elements) != (length or 1):
                raise ValueError(f"{name}.{field} takes {length} values; got {len(elements)}")
            self._add(field_type, elements, name if adapt else field)

    def _add(self, ctype: CType, elements: Sequence[Any], name: str) -> None:
        for value in elements:
            if ctype.pack_scalar is not None:
                try:
                    ctype.pack_scalar(value)
                except (struct.error, OverflowError):
                    message = f"{name} is {value!r}, which does not fit {ctype.name}"
                    raise ValueError(message) from None
                self._values.append(value)
            elif ctype is _POINTER:
                self._add_pointer(value, name)
            elif ctype is _TENSOR_MAP:
                self._add_tensor_map(value)
            else:
                self._add_struct(ctype, value, name)

    def _add_pointer(self, value: Spec | _FirstElement | None, name: str) -> None:
        if isinstance(value, _FirstElement):
            self._add_address(value.array)
        elif value is None:
            self._values.append(0)
        elif not isinstance(value, Spec):
            raise TypeError(f"{name} is {value!r}; expected an array or None")
        elif value.is_dense:
            self._add_address(value)
        else:
            raise ValueError(f"{value.name} has strides {list(value.strides)}; it must be dense")

    def _add_tensor_map(self, value: TensorMap | None) -> None:
        if value is None:
            self._values.append(b"")
            return
        _require_contiguous_rows(value.array)
        self._tensor_maps.append((len(self._values), value.layout()))
        self._add_address(value.array)

    def _add_address(self, array: Spec) -> None:
        base, offset = locate(array)
        self._pointers.append((len(self._values), self._slot_of(base), offset))
        self._values.append(0)


@functools.cache
def _compiled_format(codes: str) -> struct.Struct:
    return struct.Struct("<" + codes)
