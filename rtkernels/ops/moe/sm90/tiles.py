"""The first of the Hopper GEMM's tiles that a grouped product can use."""

from collections.abc import Iterator

from rtkernels.ops.linear import sm90
from rtkernels.ops.moe.batched import Batched
from rtkernels.runtime import HOPPER, Device, Implementation

MAX_GATHERED_STRIDE_BYTES = 2**32


def _usable(batched: Batched, device: Device) -> Iterator[sm90.Tiles]:
    legal = sm90.configs(batched.problem, device, is_grouped=True)
    return (tiles for tiles in legal if not (batched.gathers and tiles.feature_peers > 1))


def refusal(batched: Batched, device: Device) -> str | None:
    x = batched.problem.x.values
    if batched.gathers and x.strides[1] * x.dtype.itemsize >= MAX_GATHERED_STRIDE_BYTES:
        return "it gathers only rows that are less than 4 GB apart"
    if reason := sm90.refusal(batched.problem, device, is_grouped=True):
        return reason
    return None if any(_usable(batched, device)) else "all its tiles multicast x, which is gathered"


def choose(batched: Batched, device: Device) -> sm90.Tiles:
    return next(_usable(batched, device))


IMPLEMENTATION = Implementation("wgmma", choose, HOPPER, refusal)
