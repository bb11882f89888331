"""The portable GEMM's warps, fed by TMA (linear/sm100/linear_tma.cu)."""

import dataclasses
from collections.abc import Iterable, Iterator

from rtkernels.ops.common import tma
from rtkernels.ops.linear import code_mma
from rtkernels.ops.linear.code_mma import CodeTiles
from rtkernels.ops.linear.portable import RELEASE_STEPS, CodeMma
from rtkernels.ops.linear.problem import Config, Problem
from rtkernels.runtime import Device, Feature, Implementation, Kernel, Launch, Spec, TensorMap

LINE_BYTES = 128
MIN_TOKENS = 65
STAGES = 6, 5, 4, 3, 2
WIDE_WARP_FEATURES = 64


@dataclasses.dataclass(frozen=True)
class BoxTiles(CodeTiles):
    """Tiles that TMA loads."""

    def fits(self, problem: Problem, device: Device) -> bool:
        """The barriers follow the ring, and must lie beyond the sums."""
        ring = self.shared_bytes(self.as_taken(problem))
        return self.sum_bytes + 1024 <= ring <= device.shared_bytes

    def launches(self, problem: Problem, device: Device) -> Iterator[Launch]:
        problem = self.as_taken(problem)
        constants = problem.constants() | self.constants(problem)
        constants.update(USES_TMA=True, RELEASE_STEPS=RELEASE_STEPS)
        weight = problem.weight.values
        params = dict(
            x=_boxes(problem.x.values, self.block_tokens),
            weight=_boxes(weight, self.block_features // (2 if problem.gated else 1)),
            problem=problem.params(),
            weight_batches=weight.shape[0],
        )
        kernel = Kernel("linear/sm100/linear_tma.cu", **constants)
        yield Launch(kernel, grid=(self.count(problem), 1, problem.batches), params=params)


def _boxes(values: Spec, rows: int) -> TensorMap:
    return TensorMap(values, (1, rows, LINE_BYTES // values.dtype.itemsize))


def _instruction(problem: Problem, device: Device) -> CodeMma:
    for instruction, (_, needs, refusal) in code_mma.INSTRUCTIONS.items():
        if needs in device.features and refusal(problem) is None:
            return instruction
    return CodeMma.none


def configs(problem: Problem, device: Device) -> Iterator[BoxTiles]:
    """With the most stages that fit. Plain sums leave registers for twice the features."""
    square = BoxTiles(**vars(code_mma.square(problem)), instruction=_instruction(problem, device))
    wide = dataclasses.replace(square, warp_features=WIDE_WARP_FEATURES)
    fills_gpu = wide.count(problem) * problem.batches >= device.multiprocessors
    shapes = [wide, square] if fills_gpu else [square, wide]
    for tiles in shapes if problem.x.element is None else [square]:
        staged = (dataclasses.replace(tiles, stages=stages) for stages in STAGES)
        if found := next((each for each in staged if each.fits(problem, device)), None):
            yield found


def refusal(problem: Problem, device: Device) -> str | None:
    if Feature.wgmma in device.features:
        return "Hopper has a core of its own"
    if problem.tokens < MIN_TOKENS or problem.batch_invariant:
        return "it is for more than 64 tokens, without batch_invariant"
    if problem.x.bits != problem.weight.bits:
        return "x and the weight differ in their bits"
    if problem.x.bits < 8 and _instruction(problem, device) == CodeMma.none:
        return "decoding, not copying, bounds the speed of 4-bit codes"
    if not (tma.has_map(problem.x.values) and tma.has_map(problem.weight.values)):
        return "TMA needs rows that are aligned to 16 bytes"
    return None if any(configs(problem, device)) else "its scales leave no room for two stages"


IMPLEMENTATION: Implementation[Problem, Iterable[Config]] = Implementation(
    "mma.sync fed by TMA", configs, Feature.tma, refusal, trial=code_mma.kind
)
