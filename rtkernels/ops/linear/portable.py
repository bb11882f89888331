"""Tiles for the portable GEMM (linear/core.cuh)."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.common.formats import Element
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.ops.linear import split
from rtkernels.ops.linear.problem import MAX_INT32_DEPTH, Operand, Problem
from rtkernels.runtime import Device, DType, Kernel, Launch

MIN_WARP_DEPTH, MAX_WARP_DEPTH = 64, 256
# The next kernel's launch then overlaps the last steps (H100, a Llama-3.1-8B layer at one token:
# 155.7 us against 157.3). With quantized weights it takes more from this kernel than it saves.
RELEASE_STEPS = 3
EARLY_BLOCKS_PER_SM = 4
WINT2_LINE_BYTES = 8  # of a feature's `Line` in linear/wint2.cuh
PADDING_BYTES = 128
SHORT_GROUPS = (16, 32)
SUM_PADDING = 4


class CodeMma(enum.Enum):
    """The instruction that multiplies codes as they are (linear/code_product.cuh)."""

    none = enum.auto()
    int8 = enum.auto()
    fp8 = enum.auto()
    block_scaled = enum.auto()


class LaunchParts(NamedTuple):
    constants: dict[str, Any]
    grid: tuple[int, int, int]
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A block's warps along each axis, what each covers in a step, and blocks along the depth."""

    feature_warps: int
    token_warps: int
    depth_warps: int
    warp_features: int
    warp_tokens: int
    warp_depth: int
    stages: int
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.feature_warps * self.token_warps * self.depth_warps * WARP_SIZE

    @property
    def block_features(self) -> int:
        return self.feature_warps * self.warp_features

    @property
    def block_tokens(self) -> int:
        return self.token_warps * self.warp_tokens

    @property
    def step_depth(self) -> int:
        return self.depth_warps * self.warp_depth

    @property
    def sum_bytes(self) -> int:
        """Of the shared memory that the sums leave through."""
        return self.depth_warps * self.block_tokens * (self.block_features + SUM_PADDING) * 4

    def code_mma(self, problem: Problem) -> CodeMma:
        return CodeMma.int8 if _multiplies_integers(problem) else CodeMma.none

    def as_taken(self, problem: Problem) -> Problem:
        """The problem in the form that these tiles' kernel sees."""
        return problem

    def count(self, problem: Problem) -> int:
        """How many tiles cover one batch."""
        feature_tiles = ceil_div(problem.features, self.block_features)
        return feature_tiles * ceil_div(problem.tokens, self.block_tokens)

    def steps(self, problem: Problem) -> int:
        return ceil_div(problem.depth, self.step_depth)

    def _x_rows(self, problem: Problem) -> int:
        return 1 if problem.normalizes_ahead else self.block_tokens

    def constants(self, problem: Problem) -> dict[str, Any]:
        return dict(
            THREADS=self.threads,
            FEATURE_WARPS=self.feature_warps,
            TOKEN_WARPS=self.token_warps,
            DEPTH_WARPS=self.depth_warps,
            WARP_FEATURES=self.warp_features,
            WARP_TOKENS=self.warp_tokens,
            WARP_DEPTH=self.warp_depth,
            WarpSum=DType.int32 if _multiplies_integers(problem) else DType.float32,
            CODE_MMA=self.code_mma(problem),
            USES_TMA=False,
            X_ROWS=self._x_rows(problem),
            NORM_STEPS=self.steps(problem) if problem.normalizes_ahead else 0,
            STAGES=self.stages,
            RELEASE_STEPS=0,
            MAX_SPAN=self._max_span(problem),
            X_ALIGNMENT=problem.x.alignment,
            WEIGHT_ALIGNMENT=problem.weight.alignment,
            WEIGHT_SCALE_VECTOR=self._scale_vector(problem.weight),
            OUT_VECTOR=split.out_vector(problem),
        )

    def shared_bytes(self, problem: Problem) -> int:
        """A little more than the ring of stages takes. The sums that follow it always fit."""
        total = WINT2_LINE_BYTES * self.block_features if problem.weight.lines else 0
        if problem.norm_weight:
            held = self.steps(problem) if problem.normalizes_ahead else self.stages
            total += held * self.step_depth * problem.norm_weight.dtype.itemsize
        for operand, rows in (
            (problem.weight, self.block_features),
            (problem.x, self._x_rows(problem)),
        ):
            span = math.gcd(operand.group, self._max_span(problem))
            tables = bool(operand.group) + bool(operand.zeros)
            table_bytes = (rows + 2) * (self.step_depth // span) * 4  # see group_table.cuh
            total += self.stages * rows * self.step_depth * operand.plain_bits // 8
            total += 2 * tables * table_bytes + PADDING_BYTES
        return total

    def resident(self, problem: Problem, device: Device) -> int:
        """How many blocks an SM's shared memory holds."""
        return device.shared_bytes // self.shared_bytes(problem)

    def _max_span(self, problem: Problem) -> int:
        """How much of the depth may be summed before a group's scale goes on."""
        return MIN_WARP_DEPTH if problem.batch_invariant else self.warp_depth

    def _scale_vector(self, weight: Operand) -> int:
        """How many of a row's scales a thread loads at once. That pays where groups are short."""
        scales = weight.scales
        if not scales or weight.zeros or weight.group not in SHORT_GROUPS or scales.strides[2] != 1:
            return 1
        rows = scales.view(scales.shape[:3], scales.strides[:3])
        step_scales = self.step_depth // weight.group
        per_thread = next_power_of_2(ceil_div(self.block_features * step_scales, self.threads))
        return min(vector_size(rows.shape[-1], rows), step_scales, per_thread)

    def launch_parts(self, problem: Problem, device: Device) -> LaunchParts:
        """What linear/linear.cu is launched with, or a kernel with an epilogue of its own."""
        problem = self.as_taken(problem)
        constants = problem.constants() | self.constants(problem)
        if problem.weight.is_exact:
            constants.update(RELEASE_STEPS=RELEASE_STEPS)
        elif problem.weight.bits <= 4 and problem.tokens == 1:
            constants.update(X_ROWS=1)  # or rows that do not exist would take most of each stage
        early_blocks = EARLY_BLOCKS_PER_SM * device.multiprocessors
        params = dict(
            problem=problem.params(),
            split_steps=ceil_div(self.steps(problem), self.splits),
            early_tiles=early_blocks // (self.splits * problem.batches),
        )
        return LaunchParts(constants, (self.count(problem), self.splits, problem.batches), params)

    def launches(self, problem: Problem, device: Device) -> Iterator[Launch]:
        constants, grid, params = self.launch_parts(problem, device)
        partials = split.partial_sums(problem, self.splits) if self.splits > 1 else None
        kernel = Kernel("linear/linear.cu", IS_SPLIT=partials is not None, **constants)
        yield Launch(kernel, grid=grid, params=dict(params, partials=partials))
        if partials is not None:
            yield split.finish(self.as_taken(problem), partials)


def _multiplies_integers(problem: Problem) -> bool:
    operands = problem.x, problem.weight
    is_plain = all(o.element == Element.int8 and not (o.group or o.zeros) for o in operands)
    return is_plain and problem.depth <= MAX_INT32_DEPTH
