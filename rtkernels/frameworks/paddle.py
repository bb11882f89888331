"""Eager calls on Paddle tensors."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import paddle

from rtkernels.backends import backend_for
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.interfaces import HOST, Allocator, Layout, Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import ALIGNMENT_BITS, Array, Spec

# What holds the dtypes that Paddle cannot allocate.
_STORAGE_DTYPES = dict(
    uint16="int16", uint32="int32", uint64="int64", float8_e8m0fnu="uint8", float4_e2m1fn_x2="uint8"
)


def _device_number(place: Any) -> int:
    if place.is_gpu_place():
        return int(place.gpu_device_id())
    if not (place.is_cpu_place() or place.is_cuda_pinned_place()):
        raise TypeError(f"a tensor is on {place}; expected a CUDA device")
    return HOST


def _has_memory(tensor: paddle.Tensor) -> bool:
    """Offloading and `LazyGuard` leave a tensor with nothing but its shape."""
    return tensor._is_initialized() or 0 in tensor.shape


class Paddle(EagerFramework):
    name = "Paddle"

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        is_plain = array.is_dense() and _has_memory(array)
        address = array.data_ptr() if is_plain else 0
        arrays.append(array)
        addresses.append(address)
        if not is_plain:
            return object()  # the key of no plan, so `describe` gets to refuse it
        kind = array.dtype, array.place, array.stop_gradient
        return tuple(array.shape), tuple(array.strides), kind, address & ALIGNMENT_BITS

    def describe(self, array: Array) -> Layout:
        if not array.is_dense():
            raise TypeError("a tensor is distributed or sparse; expected a dense one on one device")
        if not _has_memory(array):
            raise ValueError(f"the tensor {array.name} has a shape but no memory")
        device = _device_number(array.place)
        return Layout(tuple(array.shape), array.strides, array.dtype, device, array.data_ptr())

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        run, sizes = super().bind(call, arrays)
        # An argument that stays on the host may be NumPy's.
        slots = [slot for slot, array in enumerate(arrays) if isinstance(array, paddle.Tensor)]
        written = [slot for slot in slots if slot in call.written_slots]
        tracked = [slot for slot in slots if not arrays[slot].stop_gradient]
        if not written and not tracked:
            return run, sizes

        def run_and_tell_autograd(arrays: list[Array], addresses: list[int], sizes: Any) -> Any:
            results = run(arrays, addresses, sizes)
            for slot in written:
                arrays[slot]._bump_inplace_version()
            if not (tracked and paddle.is_grad_enabled()):
                return results
            sources = [arrays[slot] for slot in tracked]
            if written:  # Paddle forbids a result in a leaf's memory, so empty copies stand in
                sources = [source[None][:0].clone() for source in sources]
            return _refuse_backward(call.op._name, results, sources)

        return run_and_tell_autograd, sizes

    def allocator(self, spec: Spec, device: int) -> Allocator:
        dtype = getattr(paddle, _STORAGE_DTYPES.get(spec.dtype, spec.dtype))
        place = paddle.CPUPlace() if device == HOST else paddle.CUDAPlace(device)

        def allocate(shape: tuple[int, ...]) -> Array:
            return paddle._C_ops.empty(shape, dtype, place)  # `paddle.empty`, less its checks

        return allocate, (spec.shape,)

    def zeros(self, spec: Spec, device: int) -> Array:
        return paddle.zeros_like(self.empty(spec, device))

    address = staticmethod(paddle.Tensor.data_ptr)

    def stream_getter(self, device: int) -> Callable[[], int]:
        if device == HOST:
            return int
        return functools.partial(paddle._C._cuda_getCurrentRawStream, device)


class _RefuseBackward(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, op_name: str, result: Callable[[], Array], *inputs: Array) -> Array:
        ctx.op_name = op_name
        return result()

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> Any:
        raise RuntimeError(
            f"rtkernels.{ctx.op_name} is for inference and has no backward pass; detach its result"
        )


def _refuse_backward(op_name: str, results: Any, tracked: list[Array]) -> Any:
    """Results that raise in a backward pass, which would otherwise lose gradients silently."""

    def guard(result: Array) -> Array:
        if not isinstance(result, paddle.Tensor) or not result.is_floating_point():
            return result
        return _RefuseBackward.apply(op_name, result.detach, *tracked)

    return tuple(map(guard, results)) if isinstance(results, tuple) else guard(results)


FRAMEWORK = Paddle(backend_for)
