"""The simulator as a place to run plans."""

import ctypes
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rtkernels.backends.kernel_cache import KernelCache
from rtkernels.backends.simulator import programs, tensor_map
from rtkernels.runtime import settings
from rtkernels.runtime.device import (
    MIB,
    PORTABLE_SHARED_BYTES,
    Device,
    Feature,
    as_requested,
    requested_device,
)
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.interfaces import Launcher
from rtkernels.runtime.kernel import Kernel
from rtkernels.runtime.params import copy_arrays
from rtkernels.runtime.plan import Step
from rtkernels.runtime.spec import Spec, byte_span

# The least that every GPU has, with enough SMs that plans split their work.
_LEAST = Device("simulator", 80, 8, PORTABLE_SHARED_BYTES, l2_bytes=4 * MIB)


class _LaunchRequest(ctypes.Structure):
    """As in machine/state.h."""

    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("params", ctypes.c_char_p),
        ("params_bytes", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_int),
        ("cluster", ctypes.c_int),
        ("dynamic_shared_bytes", ctypes.c_int),
        ("shared_bytes_limit", ctypes.c_int),
        ("has_tma", ctypes.c_bool),
        ("has_clusters", ctypes.c_bool),
        ("has_wgmma", ctypes.c_bool),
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


def simulated_device() -> Device:
    """The requested card, with so few SMs and so little L2 that small problems fill it."""
    card = requested_device() or _LEAST
    small = dataclasses.replace(
        _LEAST, capability=card.capability, shared_bytes=card.shared_bytes, hopper=card.hopper
    )
    return as_requested(small)


class Simulator:
    _lock = threading.Lock()  # there is one machine

    def __init__(self, device: Device) -> None:
        self.device = device
        self._programs = KernelCache(device.name, self._build)

    def load(self, kernel: Kernel) -> programs.Program:
        return self._programs(kernel)

    def _build(self, kernel: Kernel) -> programs.Program:
        with self._lock:
            programs.machine()
        program = programs.build(kernel, self.device)
        if program.shared_bytes > self.device.shared_bytes:
            raise DeviceError(
                f"{kernel} needs {program.shared_bytes} bytes of shared memory;"
                f" the simulated {self.device.target} has {self.device.shared_bytes}"
            )
        return program

    def launcher(self, step: Step, arrays: Sequence[Spec]) -> Launcher:
        kernel, features = step.launch.kernel, self.device.features
        if step.launch.cluster > 1 and Feature.clusters not in features:
            raise DeviceError(
                f"{kernel.name} uses clusters, which the simulated {self.device.target} does not"
                " have; set RTKERNELS_TARGET=sm_90"
            )
        program = self.load(kernel)
        spans = [byte_span(array) for array in (*arrays, *step.params.fixed)]
        fixed = [array.address for array in step.params.fixed]

        def launch(addresses: Sequence[int], stream: int, sizes: Any) -> None:
            require_enabled()
            grid, contents, spans = sizes
            params = _fill_params(step, contents, addresses)
            starts = (*addresses, *fixed)
            bounds = [a + offset for a, span in zip(starts, spans, strict=True) for offset in span]
            request = _LaunchRequest(
                run_thread=program.run_thread,
                params=params,
                params_bytes=len(params),
                grid=grid,
                threads=kernel.constants["THREADS"],
                cluster=step.launch.cluster,
                dynamic_shared_bytes=program.shared_bytes,
                shared_bytes_limit=self.device.shared_bytes,
                has_tma=Feature.tma in features,
                has_clusters=Feature.clusters in features,
                has_wgmma=Feature.wgmma in features,
                reversed=settings.simulate_reversed(),
                num_spans=len(spans),
                spans=(ctypes.c_size_t * len(bounds))(*bounds),
            )
            self.run(kernel, request)

        return launch, (step.launch.grid, step.params.contents, tuple(spans))

    def run(self, kernel: Kernel, request: _LaunchRequest) -> None:
        with self._lock:
            fault = programs.machine().run_grid(ctypes.byref(request))
        if fault:
            raise DeviceError(f"{kernel}: {fault.decode()}")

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


def _fill_params(step: Step, contents: Any, addresses: Sequence[int]) -> bytes:
    pieces, pointers, tensor_maps, copies = contents
    words = step.params.new_words(pieces)
    for word, slot, offset in pointers:
        words[word] = addresses[slot] + offset
    copy_arrays(words, copies, addresses)
    for word, layout in tensor_maps:
        encoded = tensor_map.encode(layout, words[word])
        words[word : word + len(encoded)] = encoded
    return words.tobytes()
