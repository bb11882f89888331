"""Pinned memory, memory that processes share, and the all-reduce through that.

Our all-reduce sends from wherever its input is, so nothing needs registering or staging. The calls
and arguments for that are accepted and have nothing to do.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

import rtkernels as rk

CudaError = rk.DeviceError
MAX_RANKS = 8
HOST_ALLOC_FLAGS = 7  # portable and mapped, as ours always is; write-combined, which is a hint

_pinned: dict[int, Any] = {}
_communicators: dict[int, rk.comm.Communicator] = {}
_handles = itertools.count(1)


def cuda_host_alloc(size: int, flags: int = 0) -> int:
    if flags & ~HOST_ALLOC_FLAGS:
        raise CudaError(f"flags is {flags}; expected those of cudaHostAlloc")
    try:
        memory = rk.serving.pinned_empty(size, "uint8")
    except MemoryError as error:
        raise CudaError(str(error)) from error
    _pinned[memory.ctypes.data] = memory
    return int(memory.ctypes.data)


def cuda_host_free(ptr: int) -> None:
    if ptr and _pinned.pop(ptr, None) is None:
        raise CudaError(f"ptr is {ptr:#x}; expected an address from cuda_host_alloc")


def allocate_shared_buffer_and_handle(size: int) -> tuple[int, Tensor]:
    """The address of new zeros on the GPU, and on the host the bytes of their IPC handle."""
    from cupy.cuda import runtime

    address = runtime.malloc(size)
    runtime.memset(address, 0, size)
    runtime.deviceSynchronize()
    handle = list(runtime.ipcGetMemHandle(address))
    return address, paddle.to_tensor(handle, "uint8", place=paddle.CPUPlace())


def open_mem_handle(mem_handle: Tensor) -> int:
    from cupy.cuda import runtime

    return int(runtime.ipcOpenMemHandle(bytes(mem_handle.tolist())))


def free_shared_buffer(buffer: int) -> None:
    from cupy.cuda import runtime

    runtime.free(buffer)


def meta_size() -> int:
    """The bytes of zeros that each rank's buffer for `init_custom_all_reduce` must start with."""
    return rk.comm.workspace_bytes(MAX_RANKS)


def init_custom_all_reduce(
    fake_ipc_ptrs: Sequence[int], rank_data: Tensor, rank: int, full_nvlink: bool
) -> int:
    """A handle for the ranks whose buffers are mapped at these addresses."""
    handle = next(_handles)
    _communicators[handle] = rk.comm.Communicator.from_workspaces(fake_ipc_ptrs, rank=rank)
    return handle


def all_reduce(
    _fa: int, inp: Tensor, out: Tensor, reg_buffer: int, reg_buffer_sz_bytes: int
) -> None:
    _find(_fa).all_reduce(inp, out=out)


def dispose(_fa: int) -> None:
    """Free a handle. The buffers stay the caller's."""
    communicator = _find(_fa)
    del _communicators[_fa]
    communicator.close()


def register_buffer(_fa: int, fake_ipc_ptrs: Sequence[int]) -> None:
    _find(_fa)


def get_graph_buffer_ipc_meta(_fa: int) -> tuple[list[int], list[int]]:
    """The handles and offsets that other ranks need for a captured graph: none."""
    _find(_fa)
    return [], []


def register_graph_buffers(
    _fa: int, handles: Sequence[Sequence[int]], offsets: Sequence[Sequence[int]]
) -> None:
    _find(_fa)


def _find(handle: int) -> rk.comm.Communicator:
    if handle not in _communicators:
        raise ValueError(f"the handle is {handle}; expected one that has not been disposed of")
    return _communicators[handle]
