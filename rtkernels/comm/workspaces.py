"""Memory that the ranks of one machine map from each other."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from typing import Any, Protocol

from rtkernels.backends import backend_for
from rtkernels.runtime import Array, Device, settings
from rtkernels.runtime.interfaces import HOST


class Memory(Protocol):
    """What is allocated or opened is freed by the stack that is given."""

    device: Device
    identity: str  # of the GPU

    def allocate(self, num_bytes: int, cleanup: contextlib.ExitStack) -> tuple[int, str]:
        """The address of new zeros, and a handle to them."""

    def open(self, handle: str, num_bytes: int, cleanup: contextlib.ExitStack) -> int:
        """Map what another process has allocated. Raises `DeviceError` if it cannot be reached."""

    def upload(self, values: Any) -> Array:
        """A NumPy array as the kernels take it."""

    def adopt_thread(self) -> None:
        """Make the rank's GPU the current one of this thread."""

    def synchronize(self) -> None:
        """Wait for all work on the rank's GPU."""


def current_memory() -> Memory:
    return _HostMemory() if settings.simulate() else _GpuMemory()


class _GpuMemory:
    """CUDA IPC."""

    def __init__(self) -> None:
        from rtkernels.backends.cuda import gpu
        from rtkernels.backends.cuda import libraries as cuda

        self._cuda, self._card = cuda, gpu.current()
        self.device = self._card.device
        uuid = cuda.checked(cuda.driver.cuDeviceGetUuid(self._card.handle))
        self.identity: str = uuid.bytes.hex()

    def allocate(self, num_bytes: int, cleanup: contextlib.ExitStack) -> tuple[int, str]:
        checked, driver = self._cuda.checked, self._cuda.driver
        with self._card.as_current():
            address = checked(driver.cuMemAlloc(num_bytes))
            cleanup.callback(self._card.release, driver.cuMemFree, address)
            checked(driver.cuMemsetD8(address, 0, num_bytes))
            checked(driver.cuCtxSynchronize())
            handle = checked(driver.cuIpcGetMemHandle(address))
        return int(address), ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE).hex()

    def open(self, handle: str, num_bytes: int, cleanup: contextlib.ExitStack) -> int:
        checked, driver = self._cuda.checked, self._cuda.driver
        theirs, size = driver.CUipcMemHandle(), driver.CU_IPC_HANDLE_SIZE
        ctypes.memmove(theirs.getPtr(), bytes.fromhex(handle).ljust(size), size)
        with_peer_access = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        with self._card.as_current():
            address = checked(driver.cuIpcOpenMemHandle(theirs, with_peer_access))
        cleanup.callback(self._card.release, driver.cuIpcCloseMemHandle, address)
        return int(address)

    def upload(self, values: Any) -> Array:
        with self._cuda.cupy.cuda.Device(self._card.ordinal):
            return self._cuda.cupy.asarray(values)

    def adopt_thread(self) -> None:
        self._cuda.cupy.cuda.Device(self._card.ordinal).use()

    def synchronize(self) -> None:
        with self._card.as_current():
            self._cuda.checked(self._cuda.driver.cuCtxSynchronize())


class _HostMemory:
    """For the simulator: files without a name, which go with the last process that maps them."""

    identity = "simulator"

    def __init__(self) -> None:
        self.device = backend_for(HOST).device

    def allocate(self, num_bytes: int, cleanup: contextlib.ExitStack) -> tuple[int, str]:
        descriptor = cleanup.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        os.ftruncate(descriptor, num_bytes)
        handle = f"{os.getpid()} {descriptor}"
        return self.open(handle, num_bytes, cleanup), handle

    def open(self, handle: str, num_bytes: int, cleanup: contextlib.ExitStack) -> int:
        process, descriptor = map(int, handle.split())
        with open(f"/proc/{process}/fd/{descriptor}", "r+b") as file:
            memory = cleanup.enter_context(mmap.mmap(file.fileno(), num_bytes))
        return ctypes.addressof(ctypes.c_uint8.from_buffer(memory))

    def upload(self, values: Any) -> Array:
        return values

    def adopt_thread(self) -> None:
        """All threads share the one simulator."""

    def synchronize(self) -> None:
        """A simulated launch has ended when it returns."""
