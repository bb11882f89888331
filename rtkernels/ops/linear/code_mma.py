"""The portable GEMM on the FP8 and FP4 tensor cores of sm_89 and sm_120 (code_product.cuh)."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TypeVar

from rtkernels.ops.common.formats import Element
from rtkernels.ops.common.tiling import next_power_of_2
from rtkernels.ops.linear import portable_choice
from rtkernels.ops.linear.portable import CodeMma, Tiles
from rtkernels.ops.linear.problem import Operand, Problem
from rtkernels.runtime import Device, DType, Feature, Implementation

FP8 = Element.e4m3, Element.e5m2
MMA_DEPTH = 32  # in FP8
WORD_SCALES = 4
MAX_TRIAL_TOKENS = 2048  # one trial counts for all from here on
SQUARE_FEATURE_WARPS, SQUARE_TOKEN_WARPS = 4, 2

# The codes, the group and the scales of MXFP8, MXFP4 and NVFP4.
_BLOCK_FORMS = {
    *((element, 32, DType.float8_e8m0fnu) for element in (*FP8, Element.e2m1)),
    (Element.e2m1, 16, DType.float8_e4m3fn),
}
_NOT_INVARIANT = "a trial counts only for some numbers of tokens, so results would vary"

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class CodeTiles(Tiles):
    """Tiles whose warps multiply codes with this instruction."""

    instruction: CodeMma = CodeMma.none

    def code_mma(self, problem: Problem) -> CodeMma:
        return super().code_mma(problem) if self.instruction == CodeMma.none else self.instruction

    def as_taken(self, problem: Problem) -> Problem:
        return _taken_by(self.instruction, problem)


def _taken_by(instruction: CodeMma, problem: Problem) -> Problem:
    if instruction != CodeMma.block_scaled:
        return problem
    return dataclasses.replace(problem, x=_in_words(problem.x), weight=_in_words(problem.weight))


def _in_words(operand: Operand) -> Operand:
    """With each four scales as one."""
    assert operand.scales is not None
    (*leading, groups, _), strides = operand.scales.shape, operand.scales.strides
    words = operand.scales.view(
        (*leading, groups // WORD_SCALES, 1), (*(s // WORD_SCALES for s in strides[:2]), 1, 1)
    )
    words.dtype = DType.float32
    group = operand.group * WORD_SCALES
    return dataclasses.replace(operand, scales=words, scale_dtype=words.dtype, group=group)


def _has_words(operand: Operand) -> bool:
    assert operand.scales is not None
    scales = operand.scales.view(operand.scales.shape[:3], operand.scales.strides[:3])
    is_aligned = scales.row_alignment >= WORD_SCALES
    return is_aligned and scales.strides[2] == 1 and scales.shape[2] % WORD_SCALES == 0


def fp8_refusal(problem: Problem) -> str | None:
    operands = problem.x, problem.weight
    if any(operand.element not in FP8 for operand in operands):
        return "x and the weight are not both FP8"
    if any(operand.group % MMA_DEPTH for operand in operands):
        return "a group ends within an mma"
    return _NOT_INVARIANT if problem.batch_invariant else None


def block_scaled_refusal(problem: Problem) -> str | None:
    x, weight = operands = problem.x, problem.weight
    forms = {(operand.element, operand.group, operand.scale_dtype) for operand in operands}
    if not forms <= _BLOCK_FORMS or (x.bits, x.group) != (weight.bits, weight.group):
        return "x and the weight are not both MXFP8, MXFP4 or NVFP4"
    if not (problem.depth and all(map(_has_words, operands))):
        return "a row's scales are not whole, aligned words of four"
    return _NOT_INVARIANT if problem.batch_invariant else None


INSTRUCTIONS = {
    CodeMma.block_scaled: ("block-scaled mma.sync", Feature.block_scaled_mma, block_scaled_refusal),
    CodeMma.fp8: ("FP8 mma.sync", Feature.fp8_mma, fp8_refusal),
}
"""The better first, each with its name, what it needs, and its refusal."""


def kind(problem: Problem) -> object:
    """The problems for which one trial counts."""
    formats = [
        (str(o.element or o.values.dtype), o.group, o.zeros is not None, o.is_prepared)
        for o in (problem.x, problem.weight)
    ]
    return formats, next_power_of_2(min(problem.tokens, MAX_TRIAL_TOKENS))


def square(problem: Problem, stages: int = 3) -> Tiles:
    """128 by 128 in eight warps, with a line of each row to a step."""
    return Tiles(
        SQUARE_FEATURE_WARPS, SQUARE_TOKEN_WARPS, 1, 32, 64, 1024 // problem.x.bits, stages
    )


def _usable(
    instruction: CodeMma, problem: Problem, tiles_for: Callable[[Problem], Iterable[Tiles]]
) -> list[Tiles]:
    """The portable tiles, with the square one ahead where tensor cores bound the speed.

    A warp's part of a step must have whole words of scales.
    """
    taken = _taken_by(instruction, problem)
    first = portable_choice.fitted(square(problem), taken)
    listed = [*([first] if problem.tokens >= first.block_tokens else []), *tiles_for(taken)]
    word = taken.x.group if instruction == CodeMma.block_scaled else 1
    return [
        CodeTiles(**vars(tiles), instruction=instruction)
        for tiles in dict.fromkeys(listed)
        if tiles.warp_depth % word == 0
    ]


def implementations(
    problem_of: Callable[[Job], Problem],
    tiles_for: Callable[[Problem, Device], Iterable[Tiles]],
    result: Callable[[list[Tiles]], Result],
) -> list[Implementation[Job, Result]]:
    """For a ranking of products. `tiles_for` gives its portable tiles, the best first."""

    def of(instruction: CodeMma) -> Implementation[Job, Result]:
        name, needs, refusal = INSTRUCTIONS[instruction]

        def usable(job: Job, device: Device) -> list[Tiles]:
            return _usable(instruction, problem_of(job), lambda taken: tiles_for(taken, device))

        return Implementation(
            name,
            lambda job, device: result(usable(job, device)),
            needs,
            lambda job, device: (
                refusal(problem_of(job)) or (None if usable(job, device) else "no tile fits")
            ),
            trial=lambda job: kind(problem_of(job)),
        )

    return [*map(of, INSTRUCTIONS)]
