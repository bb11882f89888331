"""`RTKERNELS_CHECK=1`: reads index arrays back before a launch and names a bad entry."""

from collections.abc import Sequence

import numpy as np

from rtkernels.runtime.plan import Call
from rtkernels.runtime.plugins import Backend
from rtkernels.runtime.spec import byte_span, locate


def check_indices(call: Call, backend: Backend, addresses: Sequence[int], stream: int) -> None:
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


def _refuse_any(name: str, entries: np.ndarray, is_bad: np.ndarray, expected: str) -> None:
    if is_bad.any():
        index = np.unravel_index(is_bad.argmax(), entries.shape)
        where = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{name}{where} is {entries[index]}; expected {expected}")
