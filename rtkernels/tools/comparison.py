"""Holds what one plan of a call writes to what another wrote."""

from typing import Any

import ml_dtypes
import numpy as np

from rtkernels.runtime import Device, DType, Spec
from rtkernels.runtime.autotune import Stopwatch
from rtkernels.runtime.choosing import following
from rtkernels.runtime.implementations import only_portable
from rtkernels.runtime.interfaces import Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import byte_span

# Of an element's size plus its row's root mean square. Another order of the sums, or a
# 16-bit intermediate that rounds the other way, stays far below it. A missing tile does not.
TOLERANCE = 2**-5
# A call that quantizes what it has computed may round a code the other way, and so move a few
# results much further.
STRAY_SHARE, STRAY_TOLERANCE = 0.02, 2**-1
PIECE = 2**22  # elements that are compared at once


class Outputs:
    """Runs a call again and again from the same start, and reads what it gives."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch, call = stopwatch, stopwatch.call
        self._backups = []
        for slot in call.written_slots:
            first, end = byte_span(call.inputs[slot])
            backup, start = self._zeros(end - first), stopwatch.addresses[slot] + first
            self._copy(stopwatch.framework.address(backup), start, end - first)
            self._backups.append((start, backup, end - first))

    def _zeros(self, count: int) -> Any:
        return self._stopwatch.framework.zeros(
            Spec((count,), DType.uint8), self._stopwatch.call.device
        )

    def _copy(self, destination: int, source: int, count: int) -> None:
        self._stopwatch.backend.copy_bytes(destination, source, count, self._stopwatch.stream)

    def restore(self) -> None:
        """Puts back what the arguments that the call writes held at first."""
        for start, backup, count in self._backups:
            self._copy(start, self._stopwatch.framework.address(backup), count)

    def of(self, runner: Runner) -> list[Any]:
        self.restore()
        call, results = self._stopwatch.call, self._stopwatch.run(runner)
        pairs = zip(call.result_slots, results if call.returns_tuple else [results], strict=True)
        return [self._take(call.arrays[slot], array) for slot, array in pairs if slot is not None]

    def _take(self, spec: Spec, array: Any) -> Any:
        """Leaves zeros, or a plan that wrote nothing would find right results in reused memory."""
        stopwatch, (first, end) = self._stopwatch, byte_span(spec)
        if first == end:
            return np.empty(spec.shape, np.uint8)
        start = stopwatch.framework.address(array) + first
        data = stopwatch.backend.read_bytes(start, end - first, stopwatch.stream)
        zeros = self._zeros(end - first)
        self._copy(start, stopwatch.framework.address(zeros), end - first)
        strides = [stride * spec.dtype.itemsize for stride in spec.strides]
        dtype = "uint8" if spec.dtype == DType.float4_e2m1fn_x2 else spec.dtype.value
        return np.ndarray(spec.shape, dtype, data, -first, strides)


def quantizes_within(call: Call, device: Device) -> bool:
    """Whether its scratch holds codes, as that of experts with `input_quant` does."""
    with only_portable(), following({}):
        scratch = call.plan(device).arrays[len(call.arrays) :]
    return any(spec.dtype.itemsize == 1 for spec in scratch)


def difference(results: list[Any], expected: list[Any], may_stray: bool = False) -> str | None:
    """What is wrong with them. Integers must be equal, and so must infinities and NaNs."""
    for got, wanted in zip(results, expected, strict=True):
        wrong = _count_wrong(got, wanted, TOLERANCE)
        if may_stray and 0 < wrong <= STRAY_SHARE * got.size:
            wrong = _count_wrong(got, wanted, STRAY_TOLERANCE)
        if wrong:
            return f"{wrong} of {got.size} elements differ from the portable kernel's"
    return None


def _count_wrong(got: Any, wanted: Any, tolerance: float) -> int:
    width = got.shape[-1] if got.ndim and got.size else 1
    got, wanted, step = got.reshape(-1, width), wanted.reshape(-1, width), PIECE // width + 1
    pieces = (slice(row, row + step) for row in range(0, len(got), step))
    return sum(_count_in_rows(got[rows], wanted[rows], tolerance) for rows in pieces)


@np.errstate(invalid="ignore", over="ignore")
def _count_in_rows(got: Any, wanted: Any, tolerance: float) -> int:
    if got.tobytes() == wanted.tobytes():
        return 0
    if "float" not in got.dtype.name:
        return int(np.sum(got != wanted))
    step = float(ml_dtypes.finfo(got.dtype).eps)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    typical = np.sqrt(np.mean(sizes**2, axis=1, keepdims=True))
    is_close = np.abs(got - wanted) <= max(tolerance, step) * sizes + tolerance * typical
    return int(np.sum(~(is_close | (got == wanted) | (np.isnan(got) & np.isnan(wanted)))))
