"""JAX arrays and tracers. Every call, eager or not, is a buffer callback inside an XLA program.

So XLA owns the buffers and the stream, an updated array is an aliased result (in place when
donated, else a copy), and the launches are recorded into command buffers.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from rtkernels.backends import backend_for
from rtkernels.frameworks.dlpack import read_capsule
from rtkernels.runtime import settings
from rtkernels.runtime.dispatch import INTERCEPTOR
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.index_check import check_indices
from rtkernels.runtime.interfaces import HOST, Framework, Launcher, Layout, Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import MAX_ALIGNMENT, Array, Spec, byte_span


def _device_number(array: Array) -> int:
    """Where the array is, or for a tracer where its program will run by default."""
    if isinstance(array, jax.core.Tracer):
        default = jax.config.jax_default_device
        device = default if isinstance(default, jax.Device) else jax.local_devices(None, default)[0]
    else:
        device = min(array.sharding.addressable_devices, key=lambda device: device.id)
    return HOST if device.platform == "cpu" else int(device.local_hardware_id)


class Jax(Framework):
    name = "JAX"
    takes_out = False

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        arrays.append(array)
        is_tracer = isinstance(array, jax.core.Tracer)
        return self, array.shape, array.dtype, is_tracer, _device_number(array)

    def describe(self, array: Array) -> Layout:
        """A tracer has no device of its own: under `jit`, it is that of the program."""
        device = _device_number(array)
        return Layout(array.shape, None, array.dtype, device, address=0)

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        program = _Program(call)
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return lambda arrays, *_: program(*arrays), None
        jitted = jax.jit(program)
        return lambda arrays, *_: jitted(*arrays), None

    def skip(self, call: Call, arrays: list[Array]) -> Any:
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return _Program(call)(*arrays)  # jit keeps its traces, so they must be the real thing
        return call.pick_results(arrays + [_zeros(spec) for spec in call.new_results])

    def rehearse(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        leaves, structure = jax.tree.flatten((args, kwargs))
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

        def with_tracers(*tracers: Array) -> None:
            replaced = dict(zip(positions, tracers, strict=True))
            args, kwargs = structure.unflatten([replaced.get(i, x) for i, x in enumerate(leaves)])
            function(*args, **kwargs)

        jax.eval_shape(with_tracers, *(leaves[i] for i in positions))


def _zeros(spec: Spec) -> Array:
    return jnp.zeros(spec.shape, spec.dtype.value)


def _abstract(spec: Spec) -> jax.ShapeDtypeStruct:
    if jax.dtypes.canonicalize_dtype(spec.dtype.value) != spec.dtype.value:
        raise TypeError(f"a {spec} result needs JAX's 64-bit mode (jax_enable_x64)")
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype.value)


def _abstract_bytes(spec: Spec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((spec.size, spec.dtype.itemsize), "uint8")


class _Program:
    """One planned call as a traceable function. Scratch arrays are results that nobody uses."""

    def __init__(self, call: Call) -> None:
        self.__name__ = call.op._name
        self._call = call
        self._device = backend_for(call.device).device
        self._plan = call.plan(self._device)
        if self._plan.steps != self._plan.kernel_steps:
            raise TypeError(f"{self.__name__} cannot take JAX arrays; expected CuPy or torch ones")
        self._output_slots = [*call.written_slots, *range(len(call.inputs), len(self._plan.arrays))]
        self._checks_indices = settings.check_indices()
        self._launchers = functools.cache(self._make_launchers)
        if INTERCEPTOR.get() is None:
            self._launchers(call.device)  # so that a compile error comes at trace time
        results = [*(call.inputs[slot] for slot in call.written_slots), *call.new_results]
        scratch = self._plan.arrays[len(call.arrays) :]
        self._callback = buffer_callback(
            self._launch,
            [*map(_abstract, results), *map(_abstract_bytes, scratch)],
            input_output_aliases={slot: output for output, slot in enumerate(call.written_slots)},
            command_buffer_compatible=not self._checks_indices,
            vmap_method="sequential",
        )

    def __call__(self, *inputs: Array) -> Any:
        arrays = dict(enumerate(inputs))
        if self._plan.steps:
            outputs = self._callback(*inputs)
        else:
            outputs = [*(inputs[slot] for slot in self._call.written_slots)]
            outputs += [_zeros(spec) for spec in self._call.new_results]
        arrays.update(zip(self._output_slots, _varying_like(inputs, outputs), strict=True))
        return self._call.pick_results([arrays[slot] for slot in sorted(arrays)])

    def _make_launchers(self, device: int) -> list[Launcher]:
        backend = backend_for(device)
        if dataclasses.replace(backend.device, name=self._device.name) != self._device:
            raise DeviceError(
                f"{self.__name__} was traced for {self._device.name} but runs on"
                f" {backend.device.name}; trace it under jax.default_device"
            )
        return self._plan.launchers(backend)

    def _launch(self, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        buffers = {**dict(enumerate(inputs)), **dict(zip(self._output_slots, outputs, strict=True))}
        layouts = [read_capsule(buffers[slot].__dlpack__()) for slot in range(len(buffers))]
        addresses = [layout.address for layout in layouts]
        if any(address % MAX_ALIGNMENT for address in addresses):
            raise DeviceError(f"XLA gave {self.__name__} a buffer that is not 16-byte aligned")
        device = layouts[self._output_slots[0]].device
        stream = 0 if device == HOST else context.stream
        for slot in self._call.written_slots:
            # When XLA fuses a loop's slicing into the call, it drops the alias that we asked for.
            old_values = read_capsule(inputs[slot].__dlpack__()).address
            if old_values != addresses[slot]:
                _, count = byte_span(self._call.inputs[slot])
                backend_for(device).copy_bytes(addresses[slot], old_values, count, stream)
        if self._checks_indices:
            check_indices(self._call, backend_for(device), addresses, stream)
        for launch, sizes in self._launchers(device):
            launch(addresses, stream, sizes)


def _varying_axes(array: Array) -> frozenset[Any]:
    aval = jax.typeof(array)
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else aval.vma)


def _varying_like(inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, results differ between shards wherever an input does."""
    axes = frozenset().union(*map(_varying_axes, inputs))
    missing = [tuple(axes - _varying_axes(output)) for output in outputs]
    return [
        jax.lax.pcast(output, names, to="varying") if names else output
        for output, names in zip(outputs, missing, strict=True)
    ]


FRAMEWORK = Jax(backend_for)
