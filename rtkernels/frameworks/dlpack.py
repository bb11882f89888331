"""Arrays of any other DLPack producer. Their results are CuPy arrays, or NumPy on the host."""

import ctypes
from collections.abc import Hashable
from typing import Any

from rtkernels.backends import backend_for
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.interfaces import HOST, Framework, Layout, Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import ALIGNMENT_BITS, Array

_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13
_LEGACY_DEFAULT_STREAM = 1  # DLPack's number for stream 0
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}


class _Tensor(ctypes.Structure):
    """DLTensor, with its device and dtype spelled out."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device_number(device_type: int, device_id: int) -> int:
    if device_type not in (_CPU, _CUDA, _CUDA_MANAGED):
        raise TypeError(
            f"an array is on DLPack device type {device_type}; expected CUDA or the CPU"
        )
    return HOST if device_type == _CPU else device_id


def read_capsule(capsule: object) -> Layout:
    """The layout in a capsule, which is left for its producer to clean up.

    The frameworks' own importers are no use here: NumPy's refuses bfloat16, and CuPy's FP8.
    """
    tensor = _open_capsule(capsule, b"dltensor").contents
    family = _SIZED_TYPES.get(tensor.type_code, f"DLPack type {tensor.type_code} of ")
    dtype = _NAMED_TYPES.get(tensor.type_code, f"{family}{tensor.type_bits}")
    return Layout(
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dtype=dtype if tensor.type_lanes == 1 else f"{dtype}x{tensor.type_lanes}",
        device=_device_number(tensor.device_type, tensor.device_id),
        address=tensor.data + tensor.byte_offset,
    )


def _results_framework(device: int) -> EagerFramework:
    if device == HOST:
        from rtkernels.frameworks import numpy

        return numpy.FRAMEWORK
    from rtkernels.frameworks import cupy

    return cupy.FRAMEWORK


class DLPack(Framework):
    name = "DLPack"
    plans_ranges = True

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        *layout, address = self.describe(array)
        arrays.append(array)
        addresses.append(address)
        return *layout, self, address & ALIGNMENT_BITS

    def describe(self, array: Array) -> Layout:
        """Naming our stream makes the producer order its pending work before ours."""
        device = _device_number(*array.__dlpack_device__())
        if device == HOST:
            return read_capsule(array.__dlpack__())
        stream = _results_framework(device).stream_getter(device)()
        return read_capsule(array.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM))

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        return _results_framework(call.device).bind(call, arrays)

    def skip(self, call: Call, arrays: list[Array]) -> Any:
        return _results_framework(call.device).skip(call, arrays)

    def mixes_with(self, other: Framework) -> bool:
        return other.name in ("CuPy", "NumPy")


FRAMEWORK = DLPack(backend_for)
