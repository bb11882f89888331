"""Chooses the kernels for an attention call."""

from collections.abc import Iterable

from rtkernels.ops.attention import fp8_scores, portable
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.attention.sm90 import full_waves, persistent, short_decode
from rtkernels.ops.attention.sm100 import tma
from rtkernels.runtime import Device, Launch, Ranking

# These take any problem, latent attention's too.
GENERAL = full_waves.IMPLEMENTATION, portable.IMPLEMENTATION

RANKING = Ranking(
    "attention",
    short_decode.IMPLEMENTATION,
    persistent.IMPLEMENTATION,
    tma.IMPLEMENTATION,
    fp8_scores.IMPLEMENTATION,
    *GENERAL,
)


def launches(problem: Problem, device: Device) -> Iterable[Launch]:
    return portable.launches(problem, device) if problem.is_empty else RANKING.plan(problem, device)
