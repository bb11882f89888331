"""GPU memory that the processes of one machine map from each other."""

from collections.abc import Sequence
from typing import Any

import torch

from rtkernels.compat.flashinfer.comm.mnnvl import TorchDistBackend


def create_shared_buffer(size_in_bytes: int, group: Any = None) -> list[int]:
    """Where each rank's new zeros lie in this process."""
    from cupy.cuda import runtime

    own, rank = runtime.malloc(size_in_bytes), torch.distributed.get_rank(group)
    runtime.memset(own, 0, size_in_bytes)
    runtime.deviceSynchronize()
    handles = TorchDistBackend(group).allgather(runtime.ipcGetMemHandle(own))
    return [own if i == rank else runtime.ipcOpenMemHandle(x) for i, x in enumerate(handles)]


def free_shared_buffer(pointers: Sequence[int], group: Any = None) -> None:
    """All ranks call it together."""
    from cupy.cuda import runtime

    own = pointers[torch.distributed.get_rank(group)]
    runtime.deviceSynchronize()
    for theirs in set(pointers) - {own}:
        runtime.ipcCloseMemHandle(theirs)
    TorchDistBackend(group).allgather(None)
    runtime.free(own)
