"""Takes a declaration through its two steps: from arguments to results, then to launches."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rtkernels.runtime import tree
from rtkernels.runtime.choosing import PLANNED_OP, setting
from rtkernels.runtime.device import Device
from rtkernels.runtime.interfaces import (
    DEFAULT_DEVICE,
    HOST,
    NOWHERE,
    Backend,
    Framework,
    Launcher,
    Layout,
)
from rtkernels.runtime.kernel import HostWork, Launch
from rtkernels.runtime.params import ParamsTemplate, require_dense
from rtkernels.runtime.spec import MAX_ALIGNMENT, Array, HostSpec, Spec, locate

if TYPE_CHECKING:
    from rtkernels.runtime.op import Op


class Step(NamedTuple):
    launch: Launch
    params: ParamsTemplate


class HostStep(NamedTuple):
    """`HostWork`, with its arrays found."""

    work: HostWork
    places: tuple[tuple[int, int], ...]  # slot, bytes into the array

    def launcher(self) -> Launcher:
        run = self.work.run

        def launch(addresses: Sequence[int], stream: int, sizes: Any) -> None:
            places, counts = sizes
            run(stream, *[addresses[slot] + offset for slot, offset in places], *counts)

        return launch, (self.places, self.work.counts)


@dataclasses.dataclass(frozen=True)
class Resized:
    """In place of an array: plan for it with this shape, and these strides as its key has them."""

    array: Array
    shape: Sequence[int]
    strides: Sequence[int] | None


class Plan(NamedTuple):
    """A call's launches, and every array they touch: the call's own, then scratch."""

    steps: list[Step | HostStep]
    arrays: list[Spec]

    @property
    def kernel_steps(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step, Step)]

    def launchers(self, backend: Backend) -> list[Launcher]:
        return [
            backend.launcher(step, self.arrays) if isinstance(step, Step) else step.launcher()
            for step in self.steps
        ]

    def points_at(self, slot: int) -> bool:
        """Whether any kernel is given the address of this array."""
        return any(slot == used for s in self.kernel_steps for _, used, _ in s.params.pointers)


class Call:
    """A checked call. Its arrays have numbered slots: the arguments, then the new results."""

    def __init__(self, op: "Op", inputs: list[Spec], device: int) -> None:
        self.op = op
        self.inputs = inputs
        self.device = device
        self.results = op.check()
        self.returns_tuple = isinstance(self.results, tuple)
        returned = self.results if self.returns_tuple else (self.results,)
        if not all(spec is None or isinstance(spec, Spec) for spec in returned):
            raise TypeError(f"{op._key}.check must return a Spec or a tuple of them")
        self.new_results = [spec for spec in returned if spec and spec not in inputs]
        self.arrays = inputs + self.new_results
        self.result_slots = [spec and self.arrays.index(spec) for spec in returned]
        self.written_slots = [self.arrays.index(spec) for spec in inputs if spec in returned]

    def __repr__(self) -> str:
        return f"{self.op._name}({', '.join(map(repr, self.inputs))})"

    def pick_results(self, arrays: Sequence[Array]) -> Any:
        """What the op returns, given the array in each slot."""
        results = tuple([None if slot is None else arrays[slot] for slot in self.result_slots])
        return results if self.returns_tuple else results[0]

    def plan(self, device: Device) -> Plan:
        arrays = list(self.arrays)
        is_empty = all(slot is None or arrays[slot].size == 0 for slot in self.result_slots)
        if is_empty and not self.op._runs_when_empty:
            return Plan([], arrays)

        def slot_of(spec: Spec) -> int:
            if spec not in arrays:
                arrays.append(spec)
            return arrays.index(spec)

        with setting(PLANNED_OP, self.op._name):
            planned = list(self.op.plan(self.results, device))
        steps: list[Step | HostStep] = []
        for work in planned:
            if isinstance(work, HostWork):
                places = [locate(require_dense(spec)) for spec in work.arrays]
                steps.append(HostStep(work, tuple((slot_of(base), at) for base, at in places)))
            elif all(work.grid):
                steps.append(Step(work, ParamsTemplate(work, slot_of)))
        return Plan(steps, arrays)


def check_call(
    op: type["Op"],
    arguments: Sequence[Any],
    describe: Callable[[Any, str], Layout | None],
) -> tuple[Call, list[Array]]:
    """Check a call whose arrays are those that `describe` knows, and give those arrays too."""
    arrays: list[Array] = []
    inputs: list[Spec] = []
    devices: list[int] = []

    def to_spec(value: Any, name: str) -> Any:
        layout = describe(value, name)
        if layout is None:
            is_numpy_scalar = type(value).__module__ == "numpy" and hasattr(value, "item")
            return value.item() if is_numpy_scalar else value
        stays_on_host = _stays_on_host(op, name, layout)
        if devices and layout.device != devices[0] and not stays_on_host:
            raise ValueError(
                f"{name} is on {_device_name(layout.device)}, but {inputs[0].name} is on"
                f" {_device_name(devices[0])}; a call's arrays must share a device"
            )
        arrays.append(value)
        inputs.append(_to_spec(layout, name, HostSpec if stays_on_host else Spec))
        devices.append(layout.device)
        return inputs[-1]

    fields = zip(op._fields.items(), arguments, strict=True)
    values = [convert(tree.map_leaves(to_spec, v, name), name) for (name, convert), v in fields]
    if not arrays:
        raise TypeError(f"{op._name} needs at least one array, to tell where to run")
    return Call(op(*values), inputs, devices[0]), arrays


def check_arrays(
    op: type["Op"], arguments: Sequence[Any], framework_for: Callable[[type], Framework | None]
) -> tuple[Framework, Call, list[Array]]:
    """Check a call on arrays of any one framework."""
    frameworks: list[tuple[Framework, str]] = []

    def describe(value: Any, name: str) -> Layout | None:
        array = value.array if isinstance(value, Resized) else value
        framework = framework_for(type(array))
        if framework is None:
            return None
        layout = framework.describe_seed(array) if name == "seed" else framework.describe(array)
        if array is not value:
            layout = _resize(layout, value, array.itemsize if framework.has_byte_strides else 1)
        if frameworks and framework is not (first := frameworks[0][0]):
            is_only_an_address = framework.name == "NumPy" and first.takes_out
            if not (is_only_an_address and _stays_on_host(op, name, layout)):
                _require_mixable(framework, name, *frameworks[0])
        if re.match(r"out\b", name) and not framework.takes_out:
            raise TypeError(f"out cannot be given with {framework.name} arrays, which never change")
        frameworks.append((framework, name))
        return layout

    call, arrays = check_call(op, arguments, describe)
    return frameworks[0][0], call, arrays


def _resize(layout: Layout, resized: Resized, stride_unit: int) -> Layout:
    strides = resized.strides
    if strides and stride_unit > 1:
        is_whole = not any(stride % stride_unit for stride in strides)  # as `describe` has seen
        assert is_whole
        strides = [stride // stride_unit for stride in strides]
    return layout._replace(shape=resized.shape, strides=strides)


def _stays_on_host(op: type["Op"], name: str, layout: Layout) -> bool:
    return layout.device in (HOST, DEFAULT_DEVICE) and name.partition("[")[0] in op._host_fields


def _require_mixable(other: Framework, name: str, first: Framework, first_name: str) -> None:
    """The streams and allocators of two frameworks know nothing of each other."""
    if not (first.mixes_with(other) or other.mixes_with(first)):
        raise TypeError(
            f"{name} is a {other.name} array, but {first_name} is a {first.name} array;"
            " a call's arrays must share a framework (from_dlpack converts without a copy)"
        )


def _to_spec(layout: Layout, name: str, kind: type[Spec]) -> Spec:
    alignment = math.gcd(layout.address, MAX_ALIGNMENT)
    try:
        spec = kind(
            layout.shape, layout.dtype, strides=layout.strides, alignment=alignment, name=name
        )
    except ValueError:
        raise TypeError(f"{name} has dtype {layout.dtype}, which no op takes") from None
    if alignment < spec.dtype.itemsize:
        raise ValueError(f"{name} starts at an address that is not a multiple of its element size")
    return spec


def _device_name(device: int) -> str:
    return {HOST: "the host", NOWHERE: "the meta device"}.get(device, f"GPU {device}")
