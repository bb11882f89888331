"""All-reduce. A handle stands for an `rk.comm.Communicator`.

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


def _keep(communicator: rk.comm.Communicator) -> int:
    handle = next(_handles)
    _communicators[handle] = communicator
    return handle


def _find(handle: int) -> rk.comm.Communicator:
    if handle not in _communicators:
        raise ValueError(f"the handle is {handle}; expected one that has not been disposed of")
    return _communicators[handle]


def _sum_into(out: torch.Tensor, inp: torch.Tensor, handle: int) -> None:
    """A dense tensor may have its axes in any order."""
    axes = sorted(range(inp.ndim), key=inp.stride, reverse=True)
    _find(handle).all_reduce(inp.permute(axes), out=out.view(inp.shape).permute(axes))


def meta_size() -> int:
    """The bytes of zeros that each rank's buffer for `init_custom_ar` must start with."""
    return rk.comm.workspace_bytes(MAX_RANKS)


def init_custom_ar(
    ipc_tensors: Sequence[int], rank_data: torch.Tensor, rank: int, full_nvlink: bool
) -> int:
    """A handle for the ranks whose buffers are mapped at these addresses."""
    return _keep(rk.comm.Communicator.from_workspaces(ipc_tensors, rank=rank))


def dispose(fa: int) -> None:
    """Free a handle. The buffers stay the caller's."""
    communicator = _find(fa)
    del _communicators[fa]
    communicator.close()


def all_reduce(
    fa: int, inp: torch.Tensor, out: torch.Tensor, reg_buffer: int, reg_buffer_sz_bytes: int
) -> None:
    """Write the sum of every rank's `inp` to `out`."""
    _sum_into(out, inp, fa)


def register_buffer(fa: int, fake_ipc_ptrs: Sequence[int]) -> None:
    """Any memory may be an input already."""
    _find(fa)


def get_graph_buffer_ipc_meta(fa: int) -> tuple[list[int], list[int]]:
    """The handles and offsets that other ranks need for a captured graph: none."""
    _find(fa)
    return [], []


def register_graph_buffers(
    fa: int, handles: Sequence[Sequence[int]], offsets: Sequence[Sequence[int]]
) -> None:
    """A captured graph can be replayed already."""
    _find(fa)


def mscclpp_generate_unique_id() -> torch.Tensor:
    """Bytes on the host, for one rank to send to the others. It needs NCCL."""
    return torch.tensor(list(rk.comm.unique_id()), dtype=torch.uint8)


def mscclpp_init_context(
    unique_id: torch.Tensor,
    rank: int,
    world_size: int,
    scratch: torch.Tensor,
    put_buffer: torch.Tensor,
    nranks_per_node: int,
    rank_to_node: Sequence[int],
    rank_to_ib: Sequence[int],
    context_selection: int,
) -> int:
    """A handle for the ranks that share an id. They find out for themselves where they are."""
    identifier = bytes(unique_id.view(torch.uint8).tolist())
    return _keep(rk.comm.Communicator.from_id(identifier, rank=rank, size=world_size))


def mscclpp_allreduce(
    context: int, inp: torch.Tensor, out: torch.Tensor, nthreads: int, nblocks: int
) -> None:
    """Write the sum of every rank's `inp` to `out`."""
    _sum_into(out, inp, context)
