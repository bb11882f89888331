"""All-reduce, between buffers that the caller has shared or through an id."""

from collections.abc import Sequence

import torch

import rtkernels as rk
from rtkernels.compat._allreduce import (
    all_reduce,
    dispose,
    get_graph_buffer_ipc_meta,
    init_custom_ar,
    keep,
    meta_size,
    register_buffer,
    register_graph_buffers,
)

__all__ = [
    "all_reduce",
    "dispose",
    "get_graph_buffer_ipc_meta",
    "init_custom_ar",
    "meta_size",
    "mscclpp_allreduce",
    "mscclpp_generate_unique_id",
    "mscclpp_init_context",
    "register_buffer",
    "register_graph_buffers",
]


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
    return keep(rk.comm.Communicator.from_id(identifier, rank=rank, size=world_size))


def mscclpp_allreduce(
    context: int, inp: torch.Tensor, out: torch.Tensor, nthreads: int, nblocks: int
) -> None:
    """Write the sum of every rank's `inp` to `out`."""
    all_reduce(context, inp, out, 0, 0)
