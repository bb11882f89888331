"""Keeps eight warps on an SM that has 100 KB of shared memory: sm_86, sm_89 and sm_120."""

import dataclasses
from collections.abc import Iterator

from rtkernels.ops.common.tiling import WARP_SIZE
from rtkernels.ops.linear.portable import MIN_WARP_DEPTH, Tiles
from rtkernels.ops.linear.problem import Problem
from rtkernels.runtime import Device

MMA_FEATURES = 16


def _variants(tiles: Tiles) -> Iterator[Tiles]:
    """A shorter ring makes room for a second block. Failing that, more warps share the tile."""
    for stages in range(tiles.stages, 1, -1):
        yield dataclasses.replace(tiles, stages=stages)
    if tiles.warp_features > max(
        MMA_FEATURES, tiles.warp_tokens // 2
    ):  # or x's reads would bound it
        warps, features = 2 * tiles.feature_warps, tiles.warp_features // 2
        yield dataclasses.replace(tiles, feature_warps=warps, warp_features=features)
    if tiles.warp_depth > MIN_WARP_DEPTH:
        yield from _variants(dataclasses.replace(tiles, warp_depth=tiles.warp_depth // 2, stages=3))


def is_filling(tiles: Tiles, problem: Problem, device: Device) -> bool:
    size = max(tiles.shared_bytes(problem), tiles.sum_bytes)
    return device.holds_enough_warps(tiles.threads // WARP_SIZE, size)


def filling(tiles: Tiles, problem: Problem, device: Device) -> Tiles | None:
    """The nearest tiles with enough warps. On the cards whose tiles were measured, these."""
    if not device.has_small_sms:
        return tiles
    return next((each for each in _variants(tiles) if is_filling(each, problem, device)), None)
