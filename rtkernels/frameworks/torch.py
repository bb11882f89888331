"""Eager calls on torch tensors."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from rtkernels.backends import backend_for
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.interfaces import HOST, NOWHERE, Allocator, Layout, NeedsTracing, Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import ALIGNMENT_BITS, Array, Spec

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# A tensor without storage has its offset for an address. Memory seldom lies so low.
_LOW_ADDRESS = 2**40


def device_number(device: torch.device) -> int:
    if device.type not in ("cuda", "cpu", "meta"):
        raise TypeError(f"a tensor is on {device}; expected a CUDA device")
    return {"cpu": HOST, "meta": NOWHERE}.get(device.type, device.index)


def _torch_device(number: int) -> torch.device:
    return torch.device("cpu") if number == HOST else torch.device("cuda", number)


def _is_stand_in(tensor: torch.Tensor) -> bool:
    """Fake, functional and other wrapper tensors have no memory of their own to point at."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _tracer() -> Any:
    from rtkernels.frameworks import torch_tracing

    return torch_tracing.trace


def _check_storage(tensor: torch.Tensor, name: str) -> None:
    """FSDP and offloading keep a tensor's shape while they free its storage."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    if tensor.numel() and (held := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(f"{name} needs {needed} bytes, but its storage was cut to {held}")


class Torch(EagerFramework):
    name = "torch"

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        if type(array) not in _PLAIN_TYPES and _is_stand_in(array):
            raise NeedsTracing(_tracer())
        address = array.data_ptr()
        arrays.append(array)
        addresses.append(address)
        if address < _LOW_ADDRESS:
            if array.is_meta:
                raise NeedsTracing(_tracer())
            if array.numel() and not array.untyped_storage().data_ptr():
                return object()  # the key of no plan, so `bind` gets to refuse it by name
        return (
            array.shape,
            array.stride(),
            array.dtype,
            array.get_device(),
            array.requires_grad,
            address & ALIGNMENT_BITS,
        )

    def describe(self, array: Array) -> Layout:
        device = device_number(array.device)
        return Layout(array.shape, array.stride(), array.dtype, device, array.data_ptr())

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        for array, spec in zip(arrays, call.inputs, strict=True):
            if isinstance(array, torch.Tensor):
                _check_storage(array, spec.name)
        run, sizes = super().bind(call, arrays)
        run = _counting_writes(run, call.written_slots, arrays)
        if not any(map(_is_tracked, arrays)):
            return run, sizes
        num_inputs = len(arrays)

        def run_without_gradient(arrays: list[Array], addresses: list[int], sizes: Any) -> Any:
            results = run(arrays, addresses, sizes)
            return refuse_backward(call.op._name, results, arrays[:num_inputs])

        return run_without_gradient, sizes

    def allocator(self, spec: Spec, device: int) -> Allocator:
        arguments = spec.shape, spec.strides, getattr(torch, spec.dtype)
        place = _torch_device(device)

        def allocate_anywhere(shape: Any, strides: Any, dtype: torch.dtype) -> Array:
            return torch.empty_strided(shape, strides, dtype=dtype, device=place)

        if device == HOST:
            return allocate_anywhere, arguments
        # What Inductor's generated code allocates with: it skips the dispatcher, saving 1.1 us.
        allocate_here = torch._C._dynamo.guards._empty_strided_cuda
        if torch.cuda.device_count() == 1:
            return allocate_here, arguments
        current_device = torch._C._cuda_getDevice

        def allocate(*arguments: Any) -> Array:
            return (allocate_here if current_device() == device else allocate_anywhere)(*arguments)

        return allocate, arguments

    def zeros(self, spec: Spec, device: int) -> Array:
        return self.empty(spec, device).zero_()

    address = staticmethod(torch.Tensor.data_ptr)

    def stream_getter(self, device: int) -> Callable[[], int]:
        if device == HOST:
            return int
        # The public way, torch.cuda.current_stream(), would take half of a call's host time.
        return functools.partial(torch._C._cuda_getCurrentRawStream, device)


@torch.library.custom_op("rtkernels::no_backward", mutates_args=())
def _no_backward(gradient: torch.Tensor, op_name: str) -> torch.Tensor:
    """An op, so that it raises when a compiled backward pass runs, not when it is traced."""
    raise RuntimeError(
        f"rtkernels.{op_name} is for inference and has no backward pass; detach its result"
    )


@_no_backward.register_fake
def _(gradient: torch.Tensor, op_name: str) -> torch.Tensor:
    return gradient.new_empty(())


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op_name: str, boxed_result: list[Array], *inputs: Array) -> Array:
        ctx.op_name = op_name
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return boxed_result[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> Any:
        never = _no_backward(gradients[0], ctx.op_name)
        return None, None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.inputs)


def _counting_writes(run: Any, written_slots: list[int], arrays: list[Array]) -> Any:
    """Autograd, and caches of converted weights, tell by a tensor's version that it changed."""
    slots = [slot for slot in written_slots if isinstance(arrays[slot], torch.Tensor)]
    if not slots:
        return run
    increment_version = torch._C._increment_version  # which passes over inference tensors

    def run_and_count(arrays: list[Array], addresses: list[int], sizes: Any) -> Any:
        results = run(arrays, addresses, sizes)
        increment_version([arrays[slot] for slot in slots])
        return results

    return run_and_count


def _is_tracked(array: Array) -> bool:
    """An argument that stays on the host may be NumPy's."""
    return isinstance(array, torch.Tensor) and array.requires_grad


def refuse_backward(op_name: str, results: Any, inputs: Sequence[Array]) -> Any:
    """Results that raise in a backward pass, which would otherwise lose gradients silently."""
    if not torch.is_grad_enabled() or not (tracked := list(filter(_is_tracked, inputs))):
        return results

    def guard(result: Array) -> Array:
        if result is None or not result.is_floating_point():
            return result
        return _RefuseBackward.apply(op_name, [result], *tracked)

    return tuple(map(guard, results)) if isinstance(results, tuple) else guard(results)


FRAMEWORK = Torch(backend_for)
