"""Refuses a call in which an array that is written shares bytes with another, or with itself."""

import functools
import itertools
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Spec, byte_span

MAX_SEARCH = 100_000  # steps; views that are harder to tell apart are taken to overlap

Footprint: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], int]
"""Shape, strides and bytes per element."""


Hazard: TypeAlias = tuple[int, int, int, int, bool, Footprint, Footprint]
"""The slots of two arguments, one of them written; the bounds that the distance from the first to
the second lies between if they overlap; whether it may be 0; and their footprints."""


def hazards(call: Call) -> Iterator[Hazard]:
    for slot in call.written_slots:
        _refuse_self_overlap(call.inputs[slot])
    if not call.written_slots:
        return
    spans = [byte_span(spec) for spec in call.inputs]
    for (i, first), (j, second) in itertools.combinations(enumerate(call.inputs), 2):
        if (i in call.written_slots or j in call.written_slots) and first.size and second.size:
            low, high = spans[i][0] - spans[j][1], spans[i][1] - spans[j][0]
            may_coincide = _may_coincide(call, first, second)
            yield i, j, low, high, may_coincide, _footprint(first), _footprint(second)


def _footprint(spec: Spec) -> Footprint:
    return spec.shape, spec.strides, spec.dtype.itemsize


def refuse_overlap(call: Call, hazards: Sequence[Hazard], addresses: Sequence[int]) -> None:
    for first, second, low, high, may_coincide, one, other in hazards:
        distance = addresses[second] - addresses[first]
        if not low < distance < high or (may_coincide and distance == 0):
            continue
        if not _take_turns(one, other, distance) and _share_bytes(one, other, distance):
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


def _take_turns(first: Footprint, second: Footprint, distance: int) -> bool:
    """A quick answer for slices of the same rows, such as q and k of one projection."""
    if not (first[0] and second[0]):
        return False
    period = first[1][0] * first[2]
    if period <= 0 or period != second[1][0] * second[2]:
        return False
    first_bytes, second_bytes = (_row_bytes(s[1:], t[1:], size) for s, t, size in (first, second))
    return first_bytes <= distance % period <= period - second_bytes


@functools.lru_cache(maxsize=1024)
def _row_bytes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> float:
    if min(strides, default=0) < 0:
        return math.inf
    return itemsize * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))


@functools.lru_cache(maxsize=1024)
def _share_bytes(first: Footprint, second: Footprint, distance: int) -> bool:
    """The exact answer, since views may interleave in any way."""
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
