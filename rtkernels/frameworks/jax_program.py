"""One call on one device, as a custom call of XLA.

The custom call's attribute says in JSON which op it is, with what options and shapes, and how much
scratch it has. So a program is the same in every process, which lets JAX cache and export it, and a
process that never traced it plans from that text.
"""

import atexit
import dataclasses
import enum
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rtkernels.backends import backend_for
from rtkernels.frameworks import jax_ffi, templates
from rtkernels.runtime import settings
from rtkernels.runtime.dispatch import INTERCEPTOR
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.index_check import check_indices
from rtkernels.runtime.interfaces import HOST, Launcher, Layout
from rtkernels.runtime.op import Op
from rtkernels.runtime.plan import Call, Plan, check_call
from rtkernels.runtime.spec import MAX_ALIGNMENT, Array, Spec, byte_span

TARGET = "rtkernels"
CHECKING_TARGET = "rtkernels_checked"  # it reads indices on the host, so it cannot be replayed

_programs: dict[bytes, "Program"] = {}
_declarations: dict[str, list[type[Op]]] = {}
_strangers: list[Any] = []  # the options of custom ops that JSON cannot hold, which it numbers


def zeros(spec: Spec) -> Array:
    return jnp.zeros(spec.shape, spec.dtype.value)


def arguments_of(op: Op) -> list[Any]:
    return [getattr(op, name) for name in op._fields]


def text_of(call: Call) -> str:
    return templates.write(type(call.op), arguments_of(call.op), _refer_to)


class Program:
    """A planned call. Its scratch arrays are results that nobody uses."""

    def __init__(self, call: Call) -> None:
        self._call, self._name = call, call.op._name
        self._card = backend_for(call.device).device
        self._plan = call.plan(self._card)
        if self._plan.steps != self._plan.kernel_steps:
            raise TypeError(f"{self._name} cannot take JAX arrays; expected CuPy or torch ones")
        self._scratch_bytes = _scratch_bytes(call, self._plan)
        self._launchers = functools.cache(self._make_launchers)

    @staticmethod
    def read(text: bytes, device: int) -> "Program":
        template, scratch_bytes, variant = json.loads(text)
        op, arguments = templates.read(template, _look_up)
        if variant:
            raise ValueError(f"{op._key} was declared twice in the process that traced it")

        def describe(value: Any, name: str) -> Layout | None:
            is_array = isinstance(value, Spec)
            return Layout(value.shape, None, value.dtype, device, 0) if is_array else None

        program = Program(check_call(op, arguments, describe)[0])
        program._scratch_bytes = scratch_bytes
        return program

    def trace(self, *inputs: Array) -> list[Array]:
        """The arrays that the call writes, and then its new results."""
        call = self._call
        if not self._plan.steps:
            return [inputs[slot] for slot in call.written_slots] + [*map(zeros, call.new_results)]
        if INTERCEPTOR.get() is None:
            self._launchers(call.device)  # so that a compile error comes at trace time
        text = json.dumps([text_of(call), self._scratch_bytes, _variant(type(call.op))])
        _programs[text.encode()] = self
        written = [inputs[slot] for slot in call.written_slots]
        results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in written]
        results += map(_abstract, call.new_results)
        outputs = jax.ffi.ffi_call(
            CHECKING_TARGET if settings.check_indices() else TARGET,
            [*results, *map(_abstract_bytes, self._plan.arrays[len(call.arrays) :])],
            input_output_aliases={slot: output for output, slot in enumerate(call.written_slots)},
            vmap_method="sequential",
        )(*inputs, call=text)
        return list(outputs[: len(results)])

    def launch(self, buffers: list[int], device: int, stream: int, checks_indices: bool) -> None:
        call, backend = self._call, backend_for(device)
        if any(address % MAX_ALIGNMENT for address in buffers):
            raise DeviceError(f"XLA gave {self._name} a buffer that is not 16-byte aligned")
        launchers = self._launchers(device)
        addresses, outputs = buffers[: len(call.inputs)], buffers[len(call.inputs) :]
        for slot, output in zip(call.written_slots, outputs, strict=False):
            # When XLA fuses a loop's slicing into the call, it drops the alias that we asked for.
            if addresses[slot] != output:
                backend.copy_bytes(output, addresses[slot], byte_span(call.inputs[slot])[1], stream)
                addresses[slot] = output
        addresses += outputs[len(call.written_slots) :]
        if checks_indices:
            check_indices(call, backend, addresses, stream)
        for launch, sizes in launchers:
            launch(addresses, stream, sizes)

    def _make_launchers(self, device: int) -> list[Launcher]:
        backend, plan = backend_for(device), self._plan
        if dataclasses.replace(backend.device, name=self._card.name) != self._card:
            plan = self._call.plan(backend.device)
        needed, given = _scratch_bytes(self._call, plan), self._scratch_bytes
        if len(needed) > len(given) or any(a > b for a, b in zip(needed, given, strict=False)):
            raise DeviceError(
                f"{self._name} needs scratch of {needed} bytes on {backend.device.name}, but was"
                f" traced with {given}; trace it for this card, release and tuning"
            )
        return plan.launchers(backend)


def _scratch_bytes(call: Call, plan: Plan) -> list[int]:
    return [spec.size * spec.dtype.itemsize for spec in plan.arrays[len(call.arrays) :]]


def _abstract(spec: Spec) -> jax.ShapeDtypeStruct:
    if jax.dtypes.canonicalize_dtype(spec.dtype.value) != spec.dtype.value:
        raise TypeError(f"a {spec} result needs JAX's 64-bit mode (jax_enable_x64)")
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype.value)


def _abstract_bytes(spec: Spec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((spec.size, spec.dtype.itemsize), "uint8")


def _refer_to(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Spec):
        return {"shape": value.shape, "dtype": value.dtype}
    return {"stranger": _number_of(value, _strangers)}


def _look_up(reference: dict[str, Any]) -> Spec:
    if "stranger" in reference:
        raise ValueError("an option of the program exists only in the process that traced it")
    return Spec(reference["shape"], reference["dtype"])


def _variant(op: type[Op]) -> int:
    """0, unless an earlier op had its name, as when a notebook's cell is run again."""
    return _number_of(op, _declarations.setdefault(op._key, []))


def _number_of(value: Any, known: list[Any]) -> int:
    if value not in known:
        known.append(value)
    return known.index(value)


def _run(checks_indices: bool, text: bytes, buffers: list[int], device: int, stream: int) -> None:
    if text not in _programs:
        _programs[text] = Program.read(text, device)
    _programs[text].launch(buffers, device, stream, checks_indices)


@atexit.register
def _finish_host_programs() -> None:
    """XLA's CPU threads would call into a Python that is shutting down, and the process would hang.

    A device runs its programs in order, so it has finished once it has run one more.
    """
    if any(program._call.device == HOST for program in _programs.values()):
        devices = jax.local_devices(backend="cpu")
        everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, ("all",)), jax.P())
        for place in (*devices, everywhere):
            jax.block_until_ready(-jax.device_put(np.float32(0), place))


jax_ffi.register(TARGET, functools.partial(_run, False), is_replayable=True)
jax_ffi.register(CHECKING_TARGET, functools.partial(_run, True), is_replayable=False)
