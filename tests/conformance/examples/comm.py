"""Collectives need other ranks, so here they are only compiled; tests/comm runs them."""

import rtkernels as rk
from rtkernels.comm.collectives import AllReduce
from rtkernels.comm.experts import Combine, Dispatch
from rtkernels.comm.group import Group, Status
from rtkernels.comm.norm import AllReduceAddRmsnorm
from tests.conformance.examples import Example

EXAMPLES = []

_GROUP = Group(0, 8, timeout=1, device=None, status=Status(), workspaces=[4096] * 8).name
_NCCL_GROUP = Group(0, 16, timeout=1, device=None, status=Status(), nccl=object()).name
_X, _IDS = rk.Spec((64, 7168), "bfloat16"), rk.Spec((64, 8), "int32")
FULL_SIZE = [
    Example(AllReduce.call, _X, _GROUP, False, None),
    Example(AllReduce.call, _X, _NCCL_GROUP, False, None),
    Example(AllReduceAddRmsnorm.call, _X, None, 0.0, 0.0, None, None, None, _X, _GROUP, False),
    Example(Dispatch.call, _X, None, _IDS, _GROUP, 256, None),
    Example(Combine.call, _X, _IDS, _GROUP, 8, None),
]
