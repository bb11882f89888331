"""W4A8 on Hopper's 8-bit tensor cores (linear/sm90/recoding.cuh)."""

import dataclasses
from collections.abc import Iterator

from rtkernels.ops.common.formats import Element
from rtkernels.ops.linear.groups import Groups
from rtkernels.ops.linear.problem import Problem
from rtkernels.ops.linear.sm90 import choice
from rtkernels.ops.linear.sm90.core import Tiles
from rtkernels.ops.linear.sm90.methods import LINE_BYTES, copy_launch
from rtkernels.runtime import HOPPER, Device, Implementation, Launch, Spec


def _with_permuted_x(problem: Problem) -> Problem:
    x = problem.x
    copy = dataclasses.replace(x, values=Spec(x.values.shape, x.values.dtype), is_prepared=True)
    return dataclasses.replace(problem, x=copy)


@dataclasses.dataclass(frozen=True)
class RecodingTiles(Tiles):
    def launches(
        self, problem: Problem, device: Device, groups: Groups | None = None
    ) -> Iterator[Launch]:
        permuted = _with_permuted_x(problem)
        yield copy_launch(problem, permuted.x)
        yield from super().launches(permuted, device, groups)


def configs(problem: Problem, device: Device) -> Iterator[Tiles]:
    ranked = choice.configs(_with_permuted_x(problem), device)
    return (RecodingTiles(**vars(tiles)) for tiles in ranked)


def refusal(problem: Problem, device: Device) -> str | None:
    x, weight = problem.x, problem.weight
    if x.bits != 8 or weight.element != Element.int4 or x.zeros or weight.zeros:
        return "it is for 8-bit x and int4 weights, without zero points"
    if x.group or weight.group % LINE_BYTES:
        return "x must have one scale a row, and the weight groups of a multiple of 128"
    if problem.batch_invariant:
        return "it is not batch invariant"
    return choice.refusal(_with_permuted_x(problem), device)


IMPLEMENTATION = Implementation("8-bit wgmma", configs, HOPPER, refusal)
