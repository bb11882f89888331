"""Runs a planned call at once, for the frameworks whose arrays can be written in place."""

import abc
from collections.abc import Callable
from typing import Any

from rtkernels.runtime import overlap, settings
from rtkernels.runtime.index_check import check_indices
from rtkernels.runtime.interfaces import HOST, Allocator, Framework, Runner
from rtkernels.runtime.plan import Call, Plan
from rtkernels.runtime.spec import Array, HostSpec, Spec, byte_span


class EagerFramework(Framework):
    """A framework with an allocator and a current stream."""

    plans_ranges = True

    # Gets the arrays that a call has allocated, and its stream, unless that is the default one.
    note_allocations: Callable[[list[Array], int], None] | None = None

    @abc.abstractmethod
    def allocator(self, spec: Spec, device: int) -> Allocator: ...

    @abc.abstractmethod
    def zeros(self, spec: Spec, device: int) -> Array: ...

    @abc.abstractmethod
    def address(self, array: Array) -> int: ...

    @abc.abstractmethod
    def stream_getter(self, device: int) -> Callable[[], int]:
        """A function that gives the handle of the caller's current stream."""

    def empty(self, spec: Spec, device: int) -> Array:
        allocate, arguments = self.allocator(spec, device)
        return allocate(*arguments)

    def skip(self, call: Call, arrays: list[Array]) -> Any:
        return call.pick_results(arrays + [self.zeros(s, call.device) for s in call.new_results])

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        backend = self.backend_for(call.device)
        hazards = tuple(overlap.hazards(call))
        plan = call.plan(backend.device)
        allocators = [self.allocator(spec, call.device) for spec in plan.arrays[len(arrays) :]]
        launchers = plan.launchers(backend)
        current_stream, address_of = self.stream_getter(call.device), self.address
        pinned = [] if call.device == HOST else _pinned_slots(plan)
        checks_indices = settings.check_indices()
        note_allocations, num_inputs = allocators and self.note_allocations, len(arrays)
        only_result = None if call.returns_tuple else call.result_slots[0]

        def run(arrays: list[Array], addresses: list[int], sizes: Any) -> Any:
            hazards, pinned, allocators, launchers = sizes
            if hazards:
                overlap.refuse_overlap(call, hazards, addresses)
            for slot, name, span in pinned:
                addresses[slot] = backend.map_pinned(addresses[slot], span, name)
            stream = current_stream()
            if checks_indices:
                check_indices(call, backend, addresses, stream)
            for allocate, arguments in allocators:
                array = allocate(*arguments)
                arrays.append(array)
                addresses.append(address_of(array))
            if stream and note_allocations:
                note_allocations(arrays[num_inputs:], stream)
            for launch, launch_sizes in launchers:
                launch(addresses, stream, launch_sizes)
            return call.pick_results(arrays) if only_result is None else arrays[only_result]

        return run, (hazards, tuple(pinned), tuple(allocators), tuple(launchers))


def _pinned_slots(plan: Plan) -> list[tuple[int, str, tuple[int, int]]]:
    """The host arrays that a kernel points at. No key tells if they are pinned: each call asks."""
    return [
        (slot, spec.name, byte_span(spec))
        for slot, spec in enumerate(plan.arrays)
        if isinstance(spec, HostSpec) and spec.size and plan.points_at(slot)
    ]
