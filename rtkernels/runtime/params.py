"""Packs a launch's values into the kernel's `Params` struct.

The layout is read from the kernel's own source, so a value always has the width that the kernel
expects. All but the arrays' addresses is worked out once per plan.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rtkernels.runtime.dtypes import ALL_FLOATS, INDICES, DType
from rtkernels.runtime.kernel import BoxLayout, Launch
from rtkernels.runtime.params_layout import (
    TENSOR_MAP,
    WORD_BYTES,
    CType,
    params_type,
    pointee_dtypes,
)
from rtkernels.runtime.sizes import is_between, is_size
from rtkernels.runtime.spec import FixedSpec, HostSpec, Spec, locate

ROWS_LEADING_AXES = 4  # as in common/arrays.cuh


class _FirstElement(NamedTuple):
    """A pointer to an array whose strides travel beside it."""

    spec: Spec


def _require_contiguous_rows(spec: Spec) -> None:
    if spec.ndim and spec.shape[-1] > 1 and spec.strides[-1] != 1 and spec.size:
        raise ValueError(
            f"{spec.name} has strides {list(spec.strides)}; its last axis must be contiguous"
        )


def require_dense(spec: Spec) -> Spec:
    if not spec.is_dense:
        raise ValueError(f"{spec.name} has strides {list(spec.strides)}; it must be dense")
    return spec


def _rows_fields(spec: Spec | None) -> dict[str, object]:
    if spec is None:
        return {"data": None, "strides": (0,) * ROWS_LEADING_AXES}
    _require_contiguous_rows(spec)
    padding = (0,) * (ROWS_LEADING_AXES - len(spec.strides[:-1]))
    return {"data": _FirstElement(spec), "strides": spec.strides[:-1] + padding}


def _number_or_array_fields(value: Any, dtypes: Sequence[DType]) -> dict[str, Any]:
    if not isinstance(value, Spec):
        return {"data": None, "stride": 0, "value": value or 0}
    value.require(dtypes, ("entries",) if value.ndim else ())
    stride = value.strides[0] if value.size > 1 else 0
    return {"data": _FirstElement(value), "stride": stride, "value": 0}


def _integers_fields(value: Spec | int | None) -> dict[str, object]:
    wide = isinstance(value, Spec) and value.dtype == DType.int64
    return {**_number_or_array_fields(value, INDICES), "wide": wide}


def _floats_fields(value: Spec | float | None) -> dict[str, object]:
    fields = _number_or_array_fields(value, ALL_FLOATS)
    dtype = value.dtype if isinstance(value, Spec) else DType.float32
    return {**fields, "stride": fields["stride"] * dtype.itemsize, "dtype": ALL_FLOATS.index(dtype)}


# The structs of common/arrays.cuh are filled from an array or a number, not field by field.
_FIELDS_FROM_VALUE: dict[str, Callable[[Any], dict[str, object]]] = {
    "Rows": _rows_fields,
    "Integers": _integers_fields,
    "Floats": _floats_fields,
}


def _fits(count: Any, ctype: CType) -> bool:
    if not ctype.code or ctype.code not in "bhiqBHIQ":
        return False
    limit = 1 << 8 * ctype.size
    least = 0 if ctype.code.isupper() else -limit // 2
    return is_between(least, count, least + limit)


def copy_arrays(
    words: "array[int]", copies: Sequence[tuple[int, int, int]], addresses: Sequence[int]
) -> None:
    for position, slot, count in copies:
        ctypes.memmove(words.buffer_info()[0] + position, addresses[slot], count)


class ParamsTemplate:
    """One launch's `Params`, whole but for the addresses of the arrays.

    `slot_of` says where an array's address will stand in the list that a call has.

    Attributes:
        contents: All that depends on the call's sizes. First the pieces: runs of bytes, with the
            fields that vary between them. Then the pointers, as (64-bit word, slot, bytes into the
            array); the tensor maps, as (word that has their address, layout); and the copies of
            host arrays, as (position, slot, bytes).
        refill: `refill(words, 0, *pieces)` puts other pieces in what `new_words` gave.
    """

    def __init__(self, launch: Launch, slot_of: Callable[[Spec], int]) -> None:
        ctype = params_type(launch.kernel)
        self._data = bytearray(ctype.size + -ctype.size % WORD_BYTES)
        self._counts: list[tuple[int, str, int]] = []  # position, `struct` code, a size that varies
        self.pointers: list[tuple[int, int, int]] = []
        self._tensor_maps: list[tuple[int, BoxLayout]] = []
        self._copies: list[tuple[int, int, int]] = []
        self.fixed: list[FixedSpec] = []
        self._kernel, self._slot_of = launch.kernel, slot_of
        self._put_struct(ctype, launch.params, 0, "Params")
        del self._slot_of
        self._packer, pieces = self._cut_at_counts()
        self.contents = pieces, tuple(self.pointers), tuple(self._tensor_maps), tuple(self._copies)
        self.refill = self._packer.pack_into

    def _cut_at_counts(self) -> tuple[struct.Struct, tuple[bytes | int, ...]]:
        pieces: list[bytes | int] = []
        codes, start = "<", 0
        for position, code, count in self._counts:
            codes += f"{position - start}s{code}"
            pieces += [bytes(self._data[start:position]), count]
            start = position + struct.calcsize(code)
        rest = bytes(self._data[start:])
        return struct.Struct(f"{codes}{len(rest)}s"), (*pieces, rest)

    def new_words(self, pieces: Sequence[bytes | int]) -> "array[int]":
        """As 64-bit words, for a launcher to put the addresses in."""
        return array("Q", self._packer.pack(*pieces))

    def _put_struct(self, ctype: CType, value: Any, position: int, name: str) -> None:
        adapt = _FIELDS_FROM_VALUE.get(ctype.name)
        values: Mapping[str, Any] = adapt(value) if adapt else value
        if values.keys() != ctype.fields.keys():
            raise TypeError(f"{name} has the fields {list(ctype.fields)}; got {list(values)}")
        for field, (field_type, offset, length) in ctype.fields.items():
            if length is None:
                self._put(field_type, values[field], position + offset, name if adapt else field)
                continue
            if isinstance(values[field], HostSpec):
                self._put_copy(values[field], position + offset, length * field_type.size)
                continue
            if len(values[field]) != length:
                raise ValueError(f"{field} takes {length} values; got {len(values[field])}")
            for index, element in enumerate(values[field]):
                self._put(field_type, element, position + offset + index * field_type.size, field)

    def _put(self, ctype: CType, value: Any, position: int, name: str) -> None:
        if is_size(value) and _fits(value, ctype):
            self._counts.append((position, ctype.code, value))
        elif ctype.code:
            try:
                struct.pack_into(f"<{ctype.code}", self._data, position, value)
            except (struct.error, OverflowError):
                raise ValueError(f"{name} is {value!r}, which does not fit {ctype.name}") from None
        elif ctype.is_pointer:
            self._put_pointer(ctype, value, position, name)
        elif ctype is not TENSOR_MAP:
            self._put_struct(ctype, value, position, name)
        elif value is not None:
            _require_contiguous_rows(value.array)
            self._tensor_maps.append((position // WORD_BYTES, value.layout()))
            self._put_address(value.array, position)

    def _put_pointer(self, ctype: CType, value: Any, position: int, name: str) -> None:
        if value is None:
            return
        if not isinstance(value, (Spec, _FirstElement)):
            raise TypeError(f"{name} is {value!r}; expected an array or None")
        spec = require_dense(value) if isinstance(value, Spec) else value.spec
        self._put_address(spec.require(pointee_dtypes(self._kernel, ctype)), position)

    def _put_address(self, spec: Spec, position: int) -> None:
        base, offset = locate(spec)
        if isinstance(base, FixedSpec):
            struct.pack_into("<Q", self._data, position, base.address + offset)
            self.fixed.append(base)
        else:
            self.pointers.append((position // WORD_BYTES, self._slot_of(base), offset))

    def _put_copy(self, spec: HostSpec, position: int, capacity: int) -> None:
        """An array in `Params` can be filled from one on the host, anew at each launch."""
        count = require_dense(spec).size * spec.dtype.itemsize
        if count > capacity:
            raise ValueError(f"{spec.name} has {count} bytes; the limit is {capacity}")
        self._copies.append((position, self._slot_of(spec), count))
