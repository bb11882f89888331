"""`RTKERNELS_CHECK=1`: reads index arrays back before a launch and names a bad entry."""

from collections.abc import Sequence

from rtkernels.runtime.interfaces import Backend
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Array, byte_span, locate


def check_indices(call: Call, backend: Backend, addresses: Sequence[int], stream: int) -> None:
    import numpy as np  # here, to keep the package quick to import

    for spec, least, greatest in call.op.index_ranges():
        if spec.size == 0:
            continue
        base, offset = locate(spec)
        first, end = byte_span(spec)
        start = addresses[call.inputs.index(base)] + offset + first
        data = backend.read_bytes(start, end - first, stream)
        if data is None:
            return
        stride_bytes = [stride * spec.dtype.itemsize for stride in spec.strides]
        entries = np.ndarray(spec.shape, spec.dtype.value, data, -first, stride_bytes)
        if least is not None:
            _refuse_any(spec.name, entries, entries < least, f"at least {least}")
        if greatest is not None:
            _refuse_any(spec.name, entries, entries > greatest, f"at most {greatest}")


def _refuse_any(name: str, entries: Array, is_bad: Array, expected: str) -> None:
    if is_bad.any():
        index = tuple(axis[0] for axis in is_bad.nonzero()) if is_bad.ndim else ()
        where = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{name}{where} is {entries[index]}; expected {expected}")
