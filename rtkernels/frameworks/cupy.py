"""CuPy arrays."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from rtkernels.backends import backend_for
from rtkernels.backends.cuda.libraries import cupy
from rtkernels.frameworks.graph_memory import KEPT, keep_for_graph, release_finished_graphs
from rtkernels.frameworks.numpy import element_strides
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.interfaces import Allocator, Layout
from rtkernels.runtime.spec import ALIGNMENT_BITS, Array, Spec


def _storage_dtype(spec: Spec) -> np.dtype[Any]:
    """CuPy can neither allocate, copy nor export FP8, so it gets the bytes."""
    return np.dtype("uint8" if spec.dtype.startswith("float8") else spec.dtype.value)


class CuPy(EagerFramework):
    name = "CuPy"
    has_byte_strides = True
    note_allocations = staticmethod(keep_for_graph)

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        data = array.data
        address = data.ptr
        arrays.append(array)
        addresses.append(address)
        return array.shape, array.strides, array.dtype, data.device_id, address & ALIGNMENT_BITS

    def describe(self, array: Array) -> Layout:
        data = array.data
        return Layout(array.shape, element_strides(array), array.dtype, data.device_id, data.ptr)

    def allocator(self, spec: Spec, device: int) -> Allocator:
        arguments = cupy.ndarray, spec.shape, _storage_dtype(spec)
        new_array = cupy.ndarray.__new__  # which does it all; calling the class adds a tenth
        if cupy.cuda.runtime.getDeviceCount() == 1:
            return new_array, arguments
        current_device = cupy.cuda.runtime.getDevice

        def allocate(*arguments: Any) -> Array:
            if current_device() == device:
                return new_array(*arguments)
            with cupy.cuda.Device(device):
                return new_array(*arguments)

        return allocate, arguments

    def zeros(self, spec: Spec, device: int) -> Array:
        with cupy.cuda.Device(device):
            return cupy.zeros(spec.shape, _storage_dtype(spec))

    address = staticmethod(operator.attrgetter("data.ptr"))  # type: ignore[assignment]

    def stream_getter(self, device: int) -> Callable[[], int]:
        current_stream = cupy.cuda.get_current_stream

        def get_stream() -> int:
            if KEPT:  # every call comes by here
                release_finished_graphs()
            return current_stream(device).ptr

        return get_stream


FRAMEWORK = CuPy(backend_for)
