"""NumPy arrays, which only the simulator can run on."""

from collections.abc import Callable, Hashable

import numpy as np

from rtkernels.backends import backend_for
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.interfaces import HOST, Allocator, Layout, Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import ALIGNMENT_BITS, Array, Spec


def element_strides(array: Array) -> list[int]:
    """NumPy and CuPy count strides in bytes."""
    if any(stride % array.itemsize for stride in array.strides):
        raise ValueError(f"an array's strides {array.strides} are not whole {array.dtype} elements")
    return [stride // array.itemsize for stride in array.strides]


class NumPy(EagerFramework):
    name = "NumPy"
    has_byte_strides = True

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        address = self.address(array)
        arrays.append(array)
        addresses.append(address)
        kind = self, array.dtype, array.flags.writeable
        return array.shape, array.strides, kind, address & ALIGNMENT_BITS

    def describe(self, array: Array) -> Layout:
        return Layout(array.shape, element_strides(array), array.dtype, HOST, self.address(array))

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        for slot in call.written_slots:
            if isinstance(arrays[slot], np.ndarray) and not arrays[slot].flags.writeable:
                raise ValueError(f"{call.inputs[slot].name} is read-only, but it is written")
        return super().bind(call, arrays)

    def allocator(self, spec: Spec, device: int) -> Allocator:
        return _poisoned, (spec.shape, spec.dtype.value)

    def zeros(self, spec: Spec, device: int) -> Array:
        return np.zeros(spec.shape, spec.dtype.value)

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def stream_getter(self, device: int) -> Callable[[], int]:
        return int


def _poisoned(shape: tuple[int, ...], dtype: str) -> Array:
    """All bits set is NaN or -1, so an element that no kernel wrote shows."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0xFF)
    return array


FRAMEWORK = NumPy(backend_for)
