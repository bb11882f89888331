"""The largest values of each row."""

import enum

from torch import Tensor

import rtkernels as rk

TopKTieBreak = enum.IntEnum("TopKTieBreak", "NONE SMALL LARGE", start=0)


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rk.top_k`, with int64 columns. Of ties the earlier are kept, or for `LARGE` the later."""
    keeps_later = tie_break == TopKTieBreak.LARGE
    values, columns = rk.top_k(input.flip(-1) if keeps_later else input, k, sorted=sorted)
    return values, (input.shape[-1] - 1 - columns if keeps_later else columns).long()
