"""The portable kernel with q k^T on the FP8 tensor cores (attention/code_scores.cuh)."""

import functools

from rtkernels.ops.attention import portable
from rtkernels.ops.attention.operands import element_of
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.attention.tiles import MAX_TILE_ROWS
from rtkernels.runtime import Device, DType, Feature, Implementation

FP8 = DType.float8_e4m3fn, DType.float8_e5m2
MMA_COLUMNS = 32


def refusal(problem: Problem, device: Device) -> str | None:
    if not problem.is_plain or problem.options.batch_invariant:
        return "it has no rotation, 4-bit codes, scales per channel or batch_invariant"
    if element_of(problem.options.q) not in FP8 or element_of(problem.keys.k) not in FP8:
        return "q and k are not both FP8"
    return "head_dim is no multiple of 32" if problem.head_dim % MMA_COLUMNS else None


def kind(problem: Problem) -> object:
    """The problems for which one trial counts."""
    types = str(element_of(problem.options.q)), str(element_of(problem.keys.k))
    is_prefill = problem.likely_max_queries * problem.group > MAX_TILE_ROWS
    return types, problem.head_dim, problem.value_dim, problem.is_paged, is_prefill


IMPLEMENTATION = Implementation(
    "FP8 mma.sync",
    functools.partial(portable.launches, multiplies_fp8=True),
    Feature.fp8_mma,
    refusal,
    trial=kind,
)
