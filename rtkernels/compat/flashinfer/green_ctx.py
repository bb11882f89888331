"""Dividing a GPU's SMs between streams."""

from types import SimpleNamespace
from typing import Any

import torch

import rtkernels as rk
from rtkernels.compat.flashinfer.utils import get_compute_capability, get_device_sm_count, round_up


def get_sm_count_constraint(major: int, minor: int) -> tuple[int, int]:
    """The fewest SMs of a part, and what their number is a multiple of."""
    return (8, 8) if major >= 9 else (4, 2)


def split_device_green_ctx_by_sm_count(
    dev: torch.device, sm_counts: list[int]
) -> tuple[list[torch.cuda.ExternalStream], list[Any]]:
    """`rk.serving.partition_streams`, with one more for the SMs that remain.

    Each stream has a record, whose `sm.smCount` is its number of SMs. They last as long as the
    process.
    """
    if min(sm_counts, default=1) < 1:
        raise ValueError(f"sm_counts is {sm_counts}; expected positive counts")
    least, step = get_sm_count_constraint(*get_compute_capability(dev))
    counts = [round_up(max(count, least), step) for count in sm_counts]
    if (rest := get_device_sm_count(dev) - sum(counts)) < 1:
        raise ValueError(f"sm_counts is {sm_counts}, which leaves none of the GPU's SMs over")
    parts = rk.serving.partition_streams([*counts, rest], device=dev.index)
    records = [SimpleNamespace(sm=SimpleNamespace(smCount=part.multiprocessors)) for part in parts]
    return [torch.cuda.ExternalStream(part.handle, dev) for part in parts], records


def split_device_green_ctx(
    dev: torch.device, num_groups: int, min_count: int
) -> tuple[list[torch.cuda.ExternalStream], list[Any]]:
    """The same for equal parts."""
    return split_device_green_ctx_by_sm_count(dev, [min_count] * num_groups)
