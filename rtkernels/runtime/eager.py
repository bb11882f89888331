"""Runs a planned call at once, for the frameworks whose arrays can be written in place."""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rtkernels.runtime import settings
from rtkernels.runtime.index_check import check_indices
from rtkernels.runtime.interfaces import HOST, Framework, Runner
from rtkernels.runtime.plan import Call, Plan
from rtkernels.runtime.spec import Array, HostSpec, Spec, byte_span


class EagerFramework(Framework):
    """A framework with an allocator and a current stream."""

    @abc.abstractmethod
    def allocator(self, spec: Spec, device: int) -> Callable[[], Array]:
        """A function that gives a new, uninitialised array each time."""

    @abc.abstractmethod
    def zeros(self, spec: Spec, device: int) -> Array: ...

    @abc.abstractmethod
    def address(self, array: Array) -> int: ...

    @abc.abstractmethod
    def stream_getter(self, device: int) -> Callable[[], int]:
        """A function that gives the handle of the caller's current stream."""

    def skip(self, call: Call, arrays: list[Array]) -> Any:
        return call.pick_results(arrays + [self.zeros(s, call.device) for s in call.new_results])

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        backend = self.backend_for(call.device)
        _refuse_broadcast_outputs(call)
        plan = call.plan(backend.device)
        hazards = list(_hazards(call))
        allocators = [self.allocator(spec, call.device) for spec in plan.arrays[len(arrays) :]]
        launchers = plan.launchers(backend)
        current_stream, address_of = self.stream_getter(call.device), self.address
        pinned = [] if call.device == HOST else _pinned_slots(plan)
        checks_indices = settings.check_indices()
        only_result = None if call.returns_tuple else call.result_slots[0]

        def run(arrays: list[Array], addresses: list[int]) -> Any:
            if hazards:
                _refuse_overlap(call, hazards, addresses)
            for slot, name, span in pinned:
                addresses[slot] = backend.map_pinned(addresses[slot], span, name)
            stream = current_stream()
            if checks_indices:
                check_indices(call, backend, addresses, stream)
            for allocate in allocators:
                array = allocate()
                arrays.append(array)
                addresses.append(address_of(array))
            for launch in launchers:
                launch(addresses, stream)
            return call.pick_results(arrays) if only_result is None else arrays[only_result]

        return run


def _pinned_slots(plan: Plan) -> list[tuple[int, str, tuple[int, int]]]:
    """The host arrays that a kernel points at. No key tells if they are pinned: each call asks."""
    return [
        (slot, spec.name, byte_span(spec))
        for slot, spec in enumerate(plan.arrays)
        if isinstance(spec, HostSpec) and spec.size and plan.points_at(slot)
    ]


def _refuse_broadcast_outputs(call: Call) -> None:
    for slot in call.written_slots:
        spec = call.inputs[slot]
        axes = zip(spec.shape, spec.strides, strict=True)
        if spec.size and any(size > 1 and stride == 0 for size, stride in axes):
            raise ValueError(f"{spec.name} is written, so it cannot be a broadcast view")


class _Hazard(NamedTuple):
    """Two arguments, one of them written, that overlap if `low < second - first < high`."""

    first: int
    second: int
    low: int
    high: int
    may_coincide: bool


def _hazards(call: Call) -> Iterator[_Hazard]:
    if not call.written_slots:
        return
    for (i, first), (j, second) in itertools.combinations(enumerate(call.inputs), 2):
        if (i in call.written_slots or j in call.written_slots) and first.size and second.size:
            # Strided views may interleave, as q and k of one projection do, so of those only
            # equal starts are known to overlap.
            dense = first.is_dense and second.is_dense
            low = -second.size * second.dtype.itemsize if dense else -1
            high = first.size * first.dtype.itemsize if dense else 1
            yield _Hazard(i, j, low, high, _may_coincide(call, first, second))


def _may_coincide(call: Call, first: Spec, second: Spec) -> bool:
    allowed = call.op.in_place
    declared = allowed.get(first.name) == second.name or allowed.get(second.name) == first.name
    axes = zip(first.shape, first.strides, second.strides, strict=False)
    return declared and all(size == 1 or a == b for size, a, b in axes)


def _refuse_overlap(call: Call, hazards: list[_Hazard], addresses: Sequence[int]) -> None:
    for first, second, low, high, may_coincide in hazards:
        distance = addresses[second] - addresses[first]
        if low < distance < high and not (may_coincide and distance == 0):
            names = f"{call.inputs[first].name} and {call.inputs[second].name}"
            raise ValueError(f"{names} overlap in memory, and {call.op._name} writes one of them")
