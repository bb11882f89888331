"""Refuses a call in which an array that is written shares bytes with another, or with itself."""

import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Spec, byte_span

MAX_SEARCH = 100_000  # steps; views that are harder to tell apart are taken to overlap

Footprint: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], int]
"""Shape, strides and bytes per element."""


class Hazard(NamedTuple):
    """Two arguments, one of them written. They can overlap if `low < second - first < high`."""

    first: int
    second: int
    low: int
    high: int
    may_coincide: bool


def hazards(call: Call) -> Iterator[Hazard]:
    for slot in call.written_slots:
        _refuse_self_overlap(call.inputs[slot])
    if not call.written_slots:
        return
    spans = [byte_span(spec) for spec in call.inputs]
    for (i, first), (j, second) in itertools.combinations(enumerate(call.inputs), 2):
        if (i in call.written_slots or j in call.written_slots) and first.size and second.size:
            low, high = spans[i][0] - spans[j][1], spans[i][1] - spans[j][0]
            yield Hazard(i, j, low, high, _may_coincide(call, first, second))


def footprint(spec: Spec) -> Footprint:
    return spec.shape, spec.strides, spec.dtype.itemsize


def refuse_overlap(
    call: Call, hazards: Sequence[Hazard], footprints: Sequence[Footprint], addresses: Sequence[int]
) -> None:
    for first, second, low, high, may_coincide in hazards:
        distance = addresses[second] - addresses[first]
        if not low < distance < high or (may_coincide and distance == 0):
            continue
        if _share_bytes(footprints[first], footprints[second], distance):
            names = f"{call.inputs[first].name} and {call.inputs[second].name}"
            raise ValueError(f"{names} overlap in memory, and {call.op._name} writes one of them")


def _refuse_self_overlap(spec: Spec) -> None:
    """Each axis must step over all that the axes of smaller strides reach."""
    if spec.is_dense:
        return
    axes = zip(spec.shape, spec.strides, strict=True)
    reach = 0
    for stride, size in sorted((abs(stride), size) for size, stride in axes if size > 1):
        if stride <= reach:
            kind = "a view that overlaps itself" if stride else "a broadcast view"
            raise ValueError(f"{spec.name} is written, so it cannot be {kind}")
        reach += (size - 1) * stride


def _may_coincide(call: Call, first: Spec, second: Spec) -> bool:
    allowed = call.op.in_place
    declared = allowed.get(first.name) == second.name or allowed.get(second.name) == first.name
    axes = zip(first.shape, first.strides, second.strides, strict=False)
    is_as_wide = first.dtype.itemsize == second.dtype.itemsize
    return declared and is_as_wide and all(size == 1 or a == b for size, a, b in axes)


@functools.lru_cache(maxsize=1024)
def _share_bytes(first: Footprint, second: Footprint, distance: int) -> bool:
    """Exact, since views may interleave, as q and k of one projection do."""
    import numpy as np  # here, to keep the package quick to import

    def never_read(footprint: Footprint, offset: int) -> Any:
        shape, strides, itemsize = footprint
        interface = dict(
            version=3,
            shape=shape,
            strides=tuple(stride * itemsize for stride in strides),
            typestr=f"|V{itemsize}",
            data=(2**60 + offset, True),
        )
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    arrays = never_read(first, 0), never_read(second, distance)
    return bool(np.may_share_memory(*arrays, max_work=MAX_SEARCH))  # type: ignore[arg-type]
