"""Telling the host, or another process, that a layer's cache has been written."""

import contextlib
import ctypes
import mmap
import os
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from rtkernels.backends import pinned
from rtkernels.ops.common.ranges import check_range
from rtkernels.runtime import INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec
from rtkernels.runtime.spec import FixedSpec
from rtkernels.serving import signal_file

MAX_LAYERS = 2**16
POLL_SECONDS = 20e-6
WORD_BYTES = 8


class LayerSignal:
    """For each layer, a count of the steps in which the GPU has got past it.

    With disaggregated prefill and decode, a sender can so move one layer's cache while the next
    are computed. Counts start at 0 and only grow. It is a context manager.

    Args:
        num_layers: At most 65,536.
        path: A file on a memory file system such as /dev/shm, for other processes to `open`. It
            replaces that of a signal whose process has died, and closing removes it. None keeps the
            counts to this process.

    Example:
        >>> cache = xp.zeros((4, 16, 1, 64), "float16")
        >>> with rk.serving.LayerSignal(2) as signal:
        ...     cache = signal.post(cache, layer=1)
        ...     signal.wait(layer=1, step=1)
        ...     signal.steps()
        [0, 1]
    """

    _release: Callable[[], object] | None = None
    _followed: Path | None = None
    _address = 0

    def __init__(self, num_layers: int, *, path: str | os.PathLike[str] | None = None) -> None:
        check_range("num_layers", num_layers, 1, MAX_LAYERS)
        num_bytes = num_layers * WORD_BYTES
        with contextlib.ExitStack() as cleanup:
            if path is None:
                self._view(mmap.mmap(-1, num_bytes), num_layers)
            else:
                self._view(signal_file.create(_absolute(path), num_bytes, cleanup), num_layers)
            self._address, unpin = pinned.register(ctypes.addressof(self._steps), num_bytes)
            cleanup.callback(lambda stay_mapped: unpin(), self._steps)
            self._release = weakref.finalize(self, cleanup.pop_all().close)

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, timeout: float = 0.0) -> Self:
        """Another process's signal, to `wait` on. That needs no GPU.

        It shows the counts of whichever process has the path: zeros if that has died, a successor's
        as soon as there is one, and after closing the last ones.

        Args:
            path: As the other process gave it.
            timeout: Seconds to wait for the file, before `FileNotFoundError`.
        """
        signal = cls.__new__(cls)
        signal._followed, deadline = _absolute(path), time.monotonic() + timeout
        while not signal._followed.exists() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        signal._follow(signal._followed)
        return signal

    def _follow(self, path: Path) -> None:
        memory = signal_file.read(path)
        self._view(memory, len(memory) // WORD_BYTES)

    def _view(self, memory: mmap.mmap, num_layers: int) -> None:
        self._num_layers = num_layers
        self._steps: Any = (ctypes.c_uint64 * num_layers).from_buffer(memory)

    def post(self, cache: A, *, layer: Array | int) -> A:
        """Add 1 to a layer's count, once the current stream has done all that it has been given.

        Args:
            cache: The array that has been written. It tells the stream, and the order under
                `torch.compile` and `jax.jit`; it is not read.
            layer: An int or a device scalar.

        Returns:
            `cache`.
        """
        if not self._address:
            raise ValueError("the signal is closed, or was opened from another's path")
        return PostLayer.call(cache, layer, self._address, self._num_layers)

    def steps(self) -> list[int]:
        """Each layer's count, as it is now."""
        if self._steps is None:
            raise ValueError("the signal is closed")
        if self._followed:
            with contextlib.suppress(FileNotFoundError):
                self._follow(self._followed)
        return self._steps[:]

    def wait(self, *, layer: int, step: int, timeout: float = 60.0) -> None:
        """Block until a layer's count is at least `step`; `TimeoutError` after so many seconds."""
        check_range("layer", layer, 0, self._num_layers - 1)
        deadline = time.monotonic() + timeout
        while (count := self.steps()[layer]) < step:
            if not time.monotonic() < deadline:
                raise TimeoutError(f"after {timeout} s, layer {layer} is at step {count} of {step}")
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Wait for the GPU and free the counts. A graph that posts may not be replayed after."""
        if self._release:
            self._release()
        self._steps, self._address = None, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()


class PostLayer(Op):
    cache: Spec
    layer: Spec | int
    address: int
    num_layers: int

    _runs_when_empty = True

    def check(self) -> Spec:
        if isinstance(self.layer, Spec):
            self.layer.require(INDICES, (1,) if self.layer.ndim else ())
        else:
            check_range("layer", self.layer, 0, self.num_layers - 1)
        return self.cache

    def index_ranges(self) -> list[tuple[Spec, int, int]]:
        return [(self.layer, 0, self.num_layers - 1)] if isinstance(self.layer, Spec) else []

    def plan(self, cache: Spec, device: Device) -> Iterator[Launch]:
        steps = FixedSpec(self.address, (self.num_layers,), DType.uint64)
        params = dict(steps=steps, layer=self.layer, num_layers=self.num_layers)
        yield Launch(Kernel("serving/post_layer.cu", THREADS=1), grid=1, params=params)
