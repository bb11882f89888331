"""Host memory that kernels can read and write. On the simulator, all of it is."""

import ctypes
import mmap
import weakref
from collections.abc import Callable
from typing import Any

from rtkernels.runtime import settings


def allocate(num_bytes: int) -> Any:
    """Uninitialised bytes, which every GPU sees at their own address until they are collected."""
    num_bytes = max(num_bytes, 1)
    if settings.simulate():
        return (ctypes.c_uint8 * num_bytes).from_buffer(mmap.mmap(-1, num_bytes))
    from rtkernels.backends.cuda import gpu
    from rtkernels.backends.cuda.libraries import checked, driver

    card = gpu.current()
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    with card.as_current():
        answer = driver.cuMemHostAlloc(num_bytes, flags)
    if answer[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"cannot pin {num_bytes} bytes of host memory")
    memory = (ctypes.c_uint8 * num_bytes).from_address(checked(answer))
    weakref.finalize(memory, card.release, driver.cuMemFreeHost, answer[1]).atexit = False
    return memory


def register(address: int, num_bytes: int) -> tuple[int, Callable[[], None]]:
    """Pin memory that exists. Gives where kernels see it, and a function that unpins it."""
    if settings.simulate():
        return address, lambda: None
    from rtkernels.backends.cuda import gpu
    from rtkernels.backends.cuda.libraries import checked, driver

    card = gpu.current()
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    with card.as_current():
        checked(driver.cuMemHostRegister(address, num_bytes, flags))
        mapped = int(checked(driver.cuMemHostGetDevicePointer(address, 0)))
    return mapped, lambda: card.release(driver.cuMemHostUnregister, address)
