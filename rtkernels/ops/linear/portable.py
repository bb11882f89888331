"""Tiles for the portable core (linear/core.cuh)."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.linear import split
from rtkernels.ops.linear.problem import Operand, Problem
from rtkernels.ops.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.runtime import Device, Kernel, Launch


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
    prefetch_steps: int = 0
    rolling: int = 0
    late: int = 0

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

    def count(self, problem: Problem) -> int:
        """How many tiles cover one batch."""
        feature_tiles = ceil_div(problem.features, self.block_features)
        return feature_tiles * ceil_div(problem.tokens, self.block_tokens)

    def constants(self, problem: Problem) -> dict[str, Any]:
        return dict(
            THREADS=self.threads,
            FEATURE_WARPS=self.feature_warps,
            TOKEN_WARPS=self.token_warps,
            DEPTH_WARPS=self.depth_warps,
            WARP_FEATURES=self.warp_features,
            WARP_TOKENS=self.warp_tokens,
            WARP_DEPTH=self.warp_depth,
            STAGES=self.stages,
            X_ALIGNMENT=problem.x.alignment,
            WEIGHT_ALIGNMENT=problem.weight.alignment,
            WEIGHT_SCALE_VECTOR=self._scale_vector(problem.weight),
            OUT_VECTOR=split.out_vector(problem),
            ROLLING=self.rolling,
            LATE=self.late,
        )

    def _scale_vector(self, weight: Operand) -> int:
        """How many of a row's scales a thread loads at once. That pays where groups are short."""
        scales = weight.scales
        if scales is None or weight.zeros or weight.group not in (16, 32) or scales.strides[2] != 1:
            return 1
        rows = scales.view(scales.shape[:3], scales.strides[:3])
        step_scales = self.step_depth // weight.group
        per_thread = next_power_of_2(ceil_div(self.block_features * step_scales, self.threads))
        return min(vector_size(rows.shape[-1], rows), step_scales, per_thread)

    def launches(self, problem: Problem, device: Device) -> Iterator[Launch]:
        split_steps = ceil_div(ceil_div(problem.depth, self.step_depth), self.splits)
        partials = split.partial_sums(problem, self.splits) if self.splits > 1 else None
        constants = problem.constants() | self.constants(problem)
        yield Launch(
            Kernel("linear/linear.cu", IS_SPLIT=partials is not None, **constants),
            grid=(self.count(problem), self.splits, problem.batches),
            params=dict(
                problem=problem.params(),
                partials=partials,
                split_steps=split_steps,
                prefetch_steps=min(self.prefetch_steps, split_steps),
            ),
        )
        if partials is not None:
            yield split.finish(problem, partials)


def configs(problem: Problem, device: Device) -> list[Tiles]:
    """The legal tiles, the one that is expected to be fastest first."""
    tokens = problem.tokens
    if tokens <= 16:
        tiles = Tiles(1, 1, 4, 32, 8 if tokens <= 8 else 16, 64, 3, prefetch_steps=2)
    elif tokens <= 32:
        tiles = Tiles(2, 1, 2, 32, 32, 64, 4, prefetch_steps=2)
    elif tokens <= 64:
        tiles = Tiles(2, 1, 2, 32, 64, 64, 3, prefetch_steps=2)
    else:
        tiles = Tiles(2, 2, 1, 64, 64, 64, 3)
    if problem.weight.element:
        if tokens <= 16:
            tiles = Tiles(2, 1, 2, 32, 8 if tokens <= 8 else 16, 128, 3, prefetch_steps=2)
        elif tokens > 64:
            tiles = Tiles(4, 2, 1, 32, 64, 64, 3)
    if problem.batch_invariant:
        return [dataclasses.replace(tiles, depth_warps=1, warp_depth=64)]
    blocks = tiles.count(problem) * problem.batches
    splits = min(device.multiprocessors // blocks, problem.depth // (4 * tiles.step_depth))
    return [dataclasses.replace(tiles, splits=max(splits, 1))]
