"""Hopper's kernel for one token (linear/sm90/gemv/): which products it takes, and its launch."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from rtkernels.ops.common.formats import Element
from rtkernels.ops.common.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div, round_up
from rtkernels.ops.linear import split
from rtkernels.ops.linear.operands import RUN
from rtkernels.ops.linear.portable import LaunchParts
from rtkernels.ops.linear.problem import Config, Operand, Problem
from rtkernels.runtime import Device, DType, Feature, Implementation, Kernel, Launch

STRIP_ROWS = 16
PRODUCERS = 3
STEP_MULTIPLE = 8 * RUN
MAX_WARPS = 8
MAX_WARP_DEPTH, MAX_WARP_BYTES = 256, 256  # of a row, in a step
GROUP_MULTIPLE = 128
MIN_ROW_BYTES = 1024  # TMA starts a row's copy only every 20 ns or so
MAX_DEPTH = 2**15
SHARED_BYTES = 220 * 1024  # for x, the sums and the ring
SUM_BYTES = 32 * 1024
ROW_MULTIPLE = 64
ENTRY_BYTES = (STRIP_ROWS + 4) * 4  # in a stage's table
STAGE_PADDING_BYTES = 1024  # at most, with a lossless weight's headers


@dataclasses.dataclass(frozen=True)
class Strips:
    """A block's consumer warps, and the depth that each takes of a step."""

    warps: int
    warp_depth: int

    @classmethod
    def of(cls, problem: Problem) -> "Strips":
        """As few steps as may be, all about equally deep."""
        warp_depth = min(8 * MAX_WARP_BYTES // problem.weight.plain_bits, MAX_WARP_DEPTH)
        steps = ceil_div(problem.depth, MAX_WARPS * warp_depth)
        return cls(
            round_up(ceil_div(problem.depth, steps), STEP_MULTIPLE) // warp_depth, warp_depth
        )

    @property
    def step_depth(self) -> int:
        return self.warps * self.warp_depth

    def _span(self, weight: Operand) -> int:
        return math.gcd(weight.group, self.warp_depth)

    def _stage_bytes(self, weight: Operand) -> int:
        tables = bool(weight.group) + bool(weight.zeros)
        table_bytes = self.step_depth // self._span(weight) * ENTRY_BYTES
        code_bytes = STRIP_ROWS * self.step_depth * weight.bits // 8
        return code_bytes + tables * table_bytes + STAGE_PADDING_BYTES

    def launch_parts(self, problem: Problem, device: Device, out_vector: int) -> LaunchParts:
        """A block for each SM, or several in turn if their sums would take too much room."""
        weight, vectors = problem.weight, problem.outputs // out_vector
        vector_rows = out_vector * (2 if problem.gated else 1)
        most_vectors = SUM_BYTES // (4 * self.warps * vector_rows)
        blocks = min(round_up(ceil_div(vectors, most_vectors), device.multiprocessors), vectors)
        rows = round_up(ceil_div(vectors, blocks) * vector_rows, ROW_MULTIPLE)
        steps = ceil_div(problem.depth, self.step_depth)
        ring_bytes = SHARED_BYTES - 2 * steps * self.step_depth - 4 * self.warps * rows
        is_fp8 = weight.element in (Element.e4m3, Element.e5m2)
        constants = problem.constants() | dict(
            THREADS=(self.warps + PRODUCERS) * WARP_SIZE,
            WARPS=self.warps,
            WARP_DEPTH=self.warp_depth,
            STEPS=steps,
            STAGES=ring_bytes // self._stage_bytes(weight),
            BLOCK_ROWS=rows,
            OUT_VECTOR=out_vector,
            SPAN=self._span(weight),
            Held=DType.float16 if is_fp8 else problem.mma_dtype,
            NORMALIZES=problem.norm_weight is not None,
        )
        params = dict(problem=problem.params(), constant_weight=problem.constant_weight)
        return LaunchParts(constants, (blocks, 1, 1), params)

    def launches(self, problem: Problem, device: Device) -> Iterator[Launch]:
        constants, grid, params = self.launch_parts(problem, device, split.out_vector(problem))
        yield Launch(Kernel("linear/sm90/gemv/gemv.cu", **constants), grid=grid, params=params)


def refusal(problem: Problem, device: Device) -> str | None:
    x, weight, depth = problem.x, problem.weight, problem.depth
    if problem.batches * problem.tokens != 1 or problem.batch_invariant:
        return "it is for one token, without batch_invariant"
    if x.element or weight.lines or weight.bits < 4:
        return "it takes x in 16 bits, and weights in 4 or more"
    if weight.is_exact and not problem.constant_weight:
        return "with 16-bit weights it gains only by starting early, which needs constant_weight"
    if depth * weight.plain_bits < 8 * MIN_ROW_BYTES or depth > MAX_DEPTH or depth % RUN:
        return "its depth is a multiple of 32, from 1 KB of a row to 32,768"
    if x.alignment < VECTOR_BYTES or weight.alignment < VECTOR_BYTES:
        return "TMA needs rows that are aligned to 16 bytes"
    if weight.group % GROUP_MULTIPLE or (weight.zeros and weight.zeros.dtype != DType.int8):
        return "its groups are multiples of 128, and its zero points int8"
    return None


IMPLEMENTATION: Implementation[Problem, Iterable[Config]] = Implementation(
    "GEMV", lambda problem, _: [Strips.of(problem)], Feature.wgmma, refusal
)
