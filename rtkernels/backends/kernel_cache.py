"""Builds each kernel once per backend, however many threads ask for it."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from rtkernels.runtime.kernel import Kernel

logger = logging.getLogger("rtkernels")

Loaded = TypeVar("Loaded")


class KernelCache(Generic[Loaded]):
    """Different kernels build side by side; callers of the same one wait for the first."""

    def __init__(self, target: str, build: Callable[[Kernel], Loaded]) -> None:
        self._target = target
        self._build = build
        self._loaded: dict[Kernel, Loaded] = {}
        self._locks: dict[Kernel, threading.Lock] = {}

    def __call__(self, kernel: Kernel) -> Loaded:
        loaded = self._loaded.get(kernel)
        if loaded is not None:
            return loaded
        with self._locks.setdefault(kernel, threading.Lock()):
            if kernel not in self._loaded:
                start = time.perf_counter()
                self._loaded[kernel] = self._build(kernel)
                seconds = time.perf_counter() - start
                logger.info("built %s for %s in %.2f s", kernel, self._target, seconds)
        return self._loaded[kernel]
