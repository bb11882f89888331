"""CuPy and the CUDA driver, imported on first use with errors that say what to install."""

import atexit
import ctypes
import functools
import os
import sys
from typing import Any

from rtkernels.runtime import cache_folders
from rtkernels.runtime.errors import DeviceError

INSTALL_ADVICE = (
    "install rtkernels with the extra that fits your driver:"
    " [cuda13] for driver 580 or later, [cuda12] for 525 or later"
)


def _prepare_cache() -> None:
    """CuPy takes a `~` literally, and fails to import if it cannot make its cache folder."""
    folder = cache_folders.gpu_cache()
    if "CUPY_CACHE_DIR" in os.environ:
        os.environ["CUPY_CACHE_DIR"] = str(folder)
    if "cupy" in sys.modules or os.path.isdir(folder):
        return
    if obstacle := cache_folders.obstacle(folder):
        cache_folders.warn_of_loss(folder, obstacle)
        stand_in = cache_folders.scratch()
        atexit.register(stand_in.cleanup)
        os.environ["CUPY_CACHE_DIR"] = stand_in.name


_prepare_cache()

try:
    import cupy
    from cuda.bindings import driver
except ImportError as error:
    raise DeviceError(f"GPU arrays need {error.name or 'CuPy'}: {INSTALL_ADVICE}") from error

__all__ = ["bare_driver", "checked", "cupy", "driver", "is_capturing"]


@functools.cache
def bare_driver() -> ctypes.CDLL:
    """For the two functions on every call's path, to which cuda.bindings adds too much time."""
    return ctypes.CDLL("libcuda.so.1")


def checked(answer: tuple[Any, ...]) -> Any:
    """What a driver call gave besides its status, which must be success."""
    status, *values = answer
    if status:
        explanation = driver.cuGetErrorString(status)[1] or b"unknown error"
        raise DeviceError(f"{status.name}: {explanation.decode()}")
    return values[0] if len(values) == 1 else values


def is_capturing(stream: int) -> bool:
    """Whether work given to the stream is being recorded into a graph."""
    return bool(stream) and bool(checked(driver.cuStreamIsCapturing(stream)))
