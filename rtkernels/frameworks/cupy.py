"""CuPy arrays."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from rtkernels.backends import backend_for
from rtkernels.backends.cuda.libraries import cupy
from rtkernels.frameworks.graph_memory import keep_for_graph, release_finished_graphs
from rtkernels.frameworks.numpy import element_strides
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.interfaces import Allocator, Layout, Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import ALIGNMENT_BITS, Array, Spec


def _storage_dtype(spec: Spec) -> np.dtype[Any]:
    """CuPy can neither allocate, copy nor export FP8, so it gets the bytes."""
    return np.dtype("uint8" if spec.dtype.startswith("float8") else spec.dtype.value)


class CuPy(EagerFramework):
    name = "CuPy"
    has_byte_strides = True

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        data = array.data
        address = data.ptr
        arrays.append(array)
        addresses.append(address)
        return array.shape, array.strides, array.dtype, data.device_id, address & ALIGNMENT_BITS

    def describe(self, array: Array) -> Layout:
        data = array.data
        return Layout(array.shape, element_strides(array), array.dtype, data.device_id, data.ptr)

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        (run, sizes), current_stream = super().bind(call, arrays), self.stream_getter(call.device)
        num_inputs = len(arrays)

        def run_and_keep(arrays: list[Array], addresses: list[int], sizes: Any) -> Any:
            release_finished_graphs()
            results = run(arrays, addresses, sizes)
            if len(arrays) > num_inputs and (stream := current_stream()):
                keep_for_graph(arrays[num_inputs:], stream)
            return results

        return run_and_keep, sizes

    def allocator(self, spec: Spec, device: int) -> Allocator:
        dtype = _storage_dtype(spec)
        new_array, current_device = cupy.ndarray, cupy.cuda.runtime.getDevice

        def allocate(shape: tuple[int, ...]) -> Array:
            if current_device() == device:
                return new_array(shape, dtype)
            with cupy.cuda.Device(device):
                return new_array(shape, dtype)

        return allocate, (spec.shape,)

    def zeros(self, spec: Spec, device: int) -> Array:
        with cupy.cuda.Device(device):
            return cupy.zeros(spec.shape, _storage_dtype(spec))

    def address(self, array: Array) -> int:
        return array.data.ptr

    def stream_getter(self, device: int) -> Callable[[], int]:
        current_stream = cupy.cuda.get_current_stream
        return lambda: current_stream(device).ptr


FRAMEWORK = CuPy(backend_for)
