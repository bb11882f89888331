"""The simulator as a place to run plans."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rtkernels.backends.kernel_cache import KernelCache
from rtkernels.backends.simulator.build import load_library
from rtkernels.runtime import settings, source
from rtkernels.runtime.device import MIB, PORTABLE_SHARED_BYTES, Device
from rtkernels.runtime.errors import CompileError, DeviceError
from rtkernels.runtime.interfaces import Launcher
from rtkernels.runtime.kernel import Kernel
from rtkernels.runtime.params_layout import params_type
from rtkernels.runtime.plan import Step
from rtkernels.runtime.spec import Spec, byte_span

_FOLDER = Path(__file__).parent

# Enough multiprocessors that plans split their work, few enough that they stay quick.
_DEVICE = Device("simulator", 80, 8, PORTABLE_SHARED_BYTES, l2_bytes=4 * MIB)

_ENTRY_POINT = """
#line 1 "entry point"
extern "C" SIMULATOR_EXPORT void run_thread(const void* params) {{
  {name}(*static_cast<const Params*>(params));
}}
"""


class _LaunchRequest(ctypes.Structure):
    """As in scheduler.cpp."""

    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("params", ctypes.c_char_p),
        ("params_bytes", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_int),
        ("reversed", ctypes.c_bool),
        ("num_spans", ctypes.c_int),
        ("spans", ctypes.POINTER(ctypes.c_size_t)),
    )


def require_enabled() -> None:
    if not settings.simulate():
        raise ValueError(
            "the arrays are in host memory; move them to a GPU, or set RTKERNELS_SIMULATE=1 to run"
            " the kernels on the (slow) CPU simulator"
        )


def _read(*names: str) -> str:
    return "".join(f'#line 1 "{name}"\n{(_FOLDER / name).read_text()}' for name in names)


@functools.cache
def _scheduler() -> Any:
    library = load_library(_read("scheduler.h", "scheduler.cpp"), "-O2", exports_globally=True)
    library.run_grid.restype = ctypes.c_char_p
    return library


class Simulator:
    device = _DEVICE

    def __init__(self) -> None:
        self._kernels = KernelCache(_DEVICE.name, self._build)
        self._lock = threading.Lock()  # there is one set of fibers

    def load(self, kernel: Kernel) -> ctypes.CDLL:
        return self._kernels(kernel)

    def _build(self, kernel: Kernel) -> ctypes.CDLL:
        with self._lock:
            _scheduler()
        code = _read("scheduler.h", "builtins.h")
        code += source.assemble(kernel, params_type(kernel).size, ptx_wrappers=_FOLDER / "ptx")
        try:
            return load_library(code + _ENTRY_POINT.format(name=kernel.name), "-O2")
        except OSError as error:
            raise CompileError(f"{kernel.file} cannot be simulated: {error}") from None

    def launcher(self, step: Step, arrays: Sequence[Spec]) -> Launcher:
        kernel = step.launch.kernel
        if step.launch.cluster > 1:
            raise DeviceError(f"{kernel.name} uses clusters, which the simulator does not have")
        run_thread = ctypes.cast(self.load(kernel).run_thread, ctypes.c_void_p)
        spans = [byte_span(array) for array in (*arrays, *step.params.fixed)]
        fixed = [array.address for array in step.params.fixed]

        def launch(addresses: Sequence[int], stream: int) -> None:
            require_enabled()
            words = step.params.new_words()
            for word, slot, offset in step.params.pointers:
                words[word] = addresses[slot] + offset
            step.params.copy_arrays(words, addresses)
            params = words.tobytes()
            starts = (*addresses, *fixed)
            bounds = [a + offset for a, span in zip(starts, spans, strict=True) for offset in span]
            request = _LaunchRequest(
                run_thread,
                params,
                len(params),
                step.launch.grid,
                kernel.constants["THREADS"],
                settings.simulate_reversed(),
                len(spans),
                (ctypes.c_size_t * len(bounds))(*bounds),
            )
            with self._lock:
                fault = _scheduler().run_grid(ctypes.byref(request))
            if fault:
                raise DeviceError(f"{kernel}: {fault.decode()}")

        return launch

    def map_pinned(self, address: int, span: tuple[int, int], name: str) -> int:
        return address

    def read_bytes(self, address: int, count: int, stream: int) -> bytes:
        return ctypes.string_at(address, count)

    def copy_bytes(self, destination: int, source: int, count: int, stream: int) -> None:
        ctypes.memmove(destination, source, count)

    def is_capturing(self, stream: int) -> bool:
        return False

    def time_us(self, work: Callable[[], object], stream: int) -> float:
        start = time.perf_counter()
        work()
        return 1e6 * (time.perf_counter() - start)


SIMULATOR = Simulator()
