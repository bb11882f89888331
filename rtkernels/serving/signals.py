"""Telling the host, or another process, that a layer's cache has been written."""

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
from rtkernels.runtime import INDICES, Array, Device, DType, Kernel, Launch, Op, Spec
from rtkernels.runtime.spec import FixedSpec

MAX_LAYERS = 2**16
POLL_SECONDS = 20e-6
WORD_BYTES = 8


class LayerSignal:
    """For each layer, a count of the steps in which the GPU has got past it.

    With split prefill and decode, a sender can so move one layer's cache while the next layers are
    computed. Counts start at 0 and only grow. It is a context manager.

    Args:
        num_layers: At most 65,536.
        path: A new file on a memory file system such as /dev/shm, for other processes to `open`.
            Closing removes it. None keeps the counts to this process.

    Example:
        >>> cache = xp.zeros((4, 16, 1, 64), "float16")
        >>> with rk.serving.LayerSignal(2) as signal:
        ...     cache = signal.post(cache, layer=1)
        ...     signal.wait(layer=1, step=1)
        ...     signal.steps()
        [0, 1]
    """

    _release: Callable[[], object]

    def __init__(self, num_layers: int, *, path: str | os.PathLike[str] | None = None) -> None:
        check_range("num_layers", num_layers, 1, MAX_LAYERS)
        num_bytes = num_layers * WORD_BYTES
        if path is None:
            self._map(-1, num_bytes)
        else:
            with open(path, "x+b") as file:
                file.truncate(num_bytes)
                self._map(file.fileno(), num_bytes)
        file_to_remove = None if path is None else Path(path).absolute()
        try:
            self._address, unpin = pinned.register(ctypes.addressof(self._steps), num_bytes)
        except BaseException:
            _release(self._steps, lambda: None, file_to_remove)
            raise
        self._release = weakref.finalize(self, _release, self._steps, unpin, file_to_remove)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Another process's signal, to `wait` on. That needs no GPU."""
        signal = cls.__new__(cls)
        with open(path, "r+b") as file:
            num_bytes = os.fstat(file.fileno()).st_size
            if num_bytes % WORD_BYTES or not 0 < num_bytes <= MAX_LAYERS * WORD_BYTES:
                raise ValueError(f"path is {path}, which is not the file of a LayerSignal")
            signal._map(file.fileno(), num_bytes)
        return signal

    def _map(self, descriptor: int, num_bytes: int) -> None:
        self._num_layers = num_bytes // WORD_BYTES
        memory = mmap.mmap(descriptor, num_bytes)
        self._steps: Any = (ctypes.c_uint64 * self._num_layers).from_buffer(memory)
        self._address = 0
        self._release = lambda: None

    def post(self, cache: Array, *, layer: Array | int) -> Array:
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
        self._release()
        self._steps, self._address = None, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _release(steps: object, unpin: Callable[[], None], file: Path | None) -> None:
    """Takes `steps` so that they stay mapped until they are unpinned."""
    unpin()
    if file:
        file.unlink(missing_ok=True)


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
