"""vLLM's all-reduce, as both libraries have it. A handle stands for an `rk.comm.Communicator`.

Our kernels send from wherever the input is, so nothing needs registering or staging. The calls and
arguments for that, and those that only tune a launch, are accepted and have nothing to do.
"""

import itertools
from collections.abc import Sequence

import torch

import rtkernels as rk

MAX_RANKS = 8

_communicators: dict[int, rk.comm.Communicator] = {}
_handles = itertools.count(1)


def keep(communicator: rk.comm.Communicator) -> int:
    handle = next(_handles)
    _communicators[handle] = communicator
    return handle


def find(handle: int) -> rk.comm.Communicator:
    if handle not in _communicators:
        raise ValueError(f"the handle is {handle}; expected one that has not been disposed of")
    return _communicators[handle]


def meta_size() -> int:
    """The bytes of zeros that each rank's buffer for `init_custom_ar` must start with."""
    return rk.comm.workspace_bytes(MAX_RANKS)


def init_custom_ar(
    ipc_tensors: Sequence[int], rank_data: torch.Tensor, rank: int, full_nvlink: bool
) -> int:
    """A handle for the ranks whose buffers are mapped at these addresses."""
    return keep(rk.comm.Communicator.from_workspaces(ipc_tensors, rank=rank))


def dispose(fa: int) -> None:
    """Free a handle. The buffers stay the caller's."""
    communicator = find(fa)
    del _communicators[fa]
    communicator.close()


def all_reduce(
    fa: int,
    inp: torch.Tensor,
    out: torch.Tensor,
    reg_buffer: int,
    reg_buffer_sz_bytes: int,
    num_ctas: int = 0,
) -> None:
    """Write the sum of every rank's `inp` to `out`. They are dense, with axes in any order."""
    axes = _outermost_first(inp)
    find(fa).all_reduce(inp.permute(axes), out=out.view(inp.shape).permute(axes))


def _outermost_first(x: torch.Tensor) -> list[int]:
    return list(range(x.ndim)) if x.is_contiguous() else sorted(range(x.ndim), key=x.stride)[::-1]


def register_buffer(fa: int, fake_ipc_ptrs: Sequence[int]) -> None:
    """Any memory may be an input already."""
    find(fa)


def get_graph_buffer_ipc_meta(fa: int) -> tuple[list[int], list[int]]:
    """The handles and offsets that other ranks need for a captured graph: none."""
    find(fa)
    return [], []


def register_graph_buffers(
    fa: int, handles: Sequence[Sequence[int]], offsets: Sequence[Sequence[int]]
) -> None:
    """A captured graph can be replayed already."""
    find(fa)
