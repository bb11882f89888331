"""`RTKERNELS_CHECK=1`: reads index arrays back before a launch and names a bad entry."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from rtkernels.runtime.interfaces import Backend
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Array, Spec, byte_span, locate

Read: TypeAlias = Callable[[Spec], Array]
"""Gives an index array of the call as NumPy's int64."""

Bound: TypeAlias = int | Callable[[Read], Array] | None
"""One for all entries, one for each that depends on the call's other arrays, or none."""

IndexRange: TypeAlias = (
    tuple[Spec, Bound, Bound] | tuple[Spec, Bound, Bound, Callable[[Read], Array]]
)
"""An array, its least and greatest valid entry, and which entries are in use if not all are."""


class _UnreadableError(Exception):
    """Nothing can be read back while a graph is captured."""


def offsets_range(offsets: Spec | None, length: int | None) -> list[IndexRange]:
    """For an array like `cu_seqlens`, whose entries never fall."""
    if offsets is None:
        return []

    def previous(read: Read) -> Array:
        entries = read(offsets)
        return entries[..., [0, *range(entries.shape[-1] - 1)]]

    return [(offsets, 0, length), (offsets, previous, None)]


def check_indices(call: Call, backend: Backend, addresses: Sequence[int], stream: int) -> None:
    import numpy as np  # here, to keep the package quick to import

    @functools.cache
    def read(spec: Spec) -> Array:
        base, offset = locate(spec)
        first, end = byte_span(spec)
        start = addresses[call.inputs.index(base)] + offset + first
        data = backend.read_bytes(start, end - first, stream) if spec.size else b""
        if data is None:
            raise _UnreadableError
        stride_bytes = [stride * spec.dtype.itemsize for stride in spec.strides]
        return np.ndarray(spec.shape, spec.dtype.value, data, -first, stride_bytes).astype(np.int64)

    def check(spec: Spec, bound: Bound, is_past: np.ufunc, side: str, is_used: Array) -> None:
        if bound is None:
            return
        bounds = np.broadcast_to(bound(read) if callable(bound) else bound, spec.shape)
        for index in map(tuple, np.argwhere(is_past(read(spec), bounds) & is_used)[:1]):
            name = spec.name + (f"[{', '.join(map(str, index))}]" if index else "")
            raise ValueError(f"{name} is {read(spec)[index]}; expected at {side} {bounds[index]}")

    with contextlib.suppress(_UnreadableError):
        for spec, least, greatest, *in_use in call.op.index_ranges():
            if spec.size:
                is_used = in_use[0](read) if in_use else True
                check(spec, least, np.less, "least", is_used)
                check(spec, greatest, np.greater, "most", is_used)
