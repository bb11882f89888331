"""Ranks the portable GEMM's tiles and split-K factors by a model of their time."""

import dataclasses
from collections.abc import Iterator

from rtkernels.ops.common.formats import Element
from rtkernels.ops.common.tiling import ceil_div, next_power_of_2
from rtkernels.ops.linear.occupancy import filling
from rtkernels.ops.linear.portable import MAX_WARP_DEPTH, MIN_WARP_DEPTH, Tiles
from rtkernels.ops.linear.problem import Problem
from rtkernels.runtime import Device, Feature
from rtkernels.runtime.device import PORTABLE_SHARED_BYTES

MIN_BLOCK_TOKENS, MAX_BLOCK_TOKENS = 8, 128

# By the weight's bits and the block's tokens: tiles, each with the picoseconds that a busy SM of an
# H100 takes for one element of the weight. Tiles(warps along features, tokens and depth; a warp's
# features, tokens and depth; stages).
_CANDIDATES = {
    (16, 8): {
        Tiles(1, 1, 4, 16, 8, 64, 4): 81,
        Tiles(1, 1, 4, 16, 8, 128, 3): 82,
        Tiles(4, 1, 1, 16, 8, 128, 3): 84,
    },
    (16, 16): {
        Tiles(1, 1, 4, 16, 16, 64, 4): 83,
        Tiles(1, 1, 4, 32, 16, 64, 3): 86,
        Tiles(7, 1, 1, 16, 16, 128, 3): 85,
        Tiles(4, 1, 1, 16, 16, 128, 3): 90,
    },
    (16, 32): {Tiles(1, 1, 4, 32, 32, 64, 3): 86, Tiles(1, 1, 4, 16, 32, 64, 4): 87},
    (16, 64): {Tiles(2, 1, 2, 32, 64, 64, 3): 79, Tiles(4, 1, 1, 32, 64, 64, 4): 84},
    (16, 128): {Tiles(2, 2, 1, 64, 64, 64, 3): 73},
    # Lossless weights take the tiles and times above, but 64 features' decoders would spill.
    (12, 128): {Tiles(4, 2, 1, 32, 64, 64, 3): 73},
    (8, 8): {Tiles(1, 1, 4, 32, 8, 128, 2): 41, Tiles(1, 1, 4, 16, 8, 128, 3): 43},
    (8, 16): {Tiles(1, 1, 4, 32, 16, 128, 2): 41, Tiles(1, 1, 4, 16, 16, 128, 3): 44},
    (8, 32): {Tiles(4, 1, 1, 32, 32, 128, 3): 41, Tiles(1, 1, 4, 32, 32, 128, 2): 52},
    (8, 64): {Tiles(4, 1, 1, 32, 64, 128, 3): 49, Tiles(2, 1, 2, 32, 64, 64, 3): 61},
    (8, 128): {Tiles(4, 1, 1, 32, 64, 128, 3): 47, Tiles(4, 2, 1, 32, 64, 128, 3): 97},
    (4, 8): {
        Tiles(7, 1, 2, 16, 8, 256, 2): 22,
        Tiles(4, 1, 2, 32, 8, 128, 3): 20,
        Tiles(1, 1, 4, 16, 8, 256, 2): 26,
    },
    (4, 16): {
        Tiles(4, 1, 2, 32, 16, 128, 3): 21,
        Tiles(7, 1, 1, 16, 16, 256, 2): 26,
        Tiles(1, 1, 4, 32, 16, 128, 2): 28,
        Tiles(1, 1, 4, 16, 16, 256, 2): 34,
    },
    (4, 32): {
        Tiles(7, 1, 1, 16, 32, 256, 2): 32,
        Tiles(4, 1, 2, 32, 32, 128, 3): 30,
        Tiles(2, 1, 4, 16, 32, 128, 2): 40,
    },
    (4, 64): {Tiles(4, 1, 1, 32, 64, 128, 3): 45, Tiles(2, 1, 2, 32, 64, 128, 2): 50},
    (4, 128): {Tiles(4, 1, 1, 32, 64, 128, 3): 45, Tiles(4, 2, 1, 32, 64, 128, 2): 98},
}
WIDE_BLOCKS = 3  # for each SM, at the least
BUSY_BLOCKS = 2  # an SM with fewer is no quicker
MIN_SPLIT_STEPS = 2
MAX_SPLITS = 32
FINISH_PS = 1_800_000  # the second kernel of split-K, on an H100
PARTIAL_SUM_PS = 3  # to write one and read it back


def configs(
    problem: Problem, device: Device, *, may_split: bool = True, fills_sms: bool = True
) -> list[Tiles]:
    """The legal tiles, the one that is expected to be fastest first."""
    block_tokens = min(max(next_power_of_2(problem.tokens), MIN_BLOCK_TOKENS), MAX_BLOCK_TOKENS)
    times = {}
    key = max(problem.weight.bits, 4), block_tokens
    for candidate, element_ps in _CANDIDATES.get(key, _CANDIDATES[16, block_tokens]).items():
        whole = fitted(_undivided(candidate) if problem.batch_invariant else candidate, problem)
        if (full := filling(whole, problem, device) if fills_sms else whole) is None:
            continue
        for tiles in _with_splits(full, problem, device) if may_split else [full]:
            times[tiles] = _picoseconds(tiles, element_ps, problem, device)
    ranked = sorted(times, key=times.__getitem__)
    return [*dict.fromkeys(_widened(tiles, problem, device) for tiles in ranked)]


def _widened(tiles: Tiles, problem: Problem, device: Device) -> Tiles:
    """A narrow tile reads more of x than of a lossless weight. A wider one sums in the same order.

    H200, 16 x 28672 x 4096: 47.7 us against 52.6.
    """
    is_narrow = tiles.feature_warps == 1 and tiles.block_tokens == 16
    is_lossless = problem.weight.element == Element.e4m7
    if not (is_lossless and is_narrow and Feature.wgmma in device.features):
        return tiles
    wide = dataclasses.replace(tiles, feature_warps=2, warp_features=32, stages=3)
    has_enough = wide.count(problem) * problem.batches >= WIDE_BLOCKS * device.multiprocessors
    return wide if has_enough else tiles


def _undivided(tiles: Tiles) -> Tiles:
    """With each sum in one warp, so that its order is the same in all tiles."""
    if tiles.depth_warps == 1:
        return tiles
    feature_warps = max(tiles.feature_warps, 2)
    warp_depth = min(tiles.step_depth, MAX_WARP_DEPTH)
    return dataclasses.replace(
        tiles, feature_warps=feature_warps, depth_warps=1, warp_depth=warp_depth, stages=4
    )


def fitted(tiles: Tiles, problem: Problem) -> Tiles:
    """Wider codes in x, or shorter groups, may need a smaller ring."""
    while tiles.shared_bytes(problem) > PORTABLE_SHARED_BYTES:
        if tiles.stages > 2:
            tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
        else:
            assert tiles.warp_depth > MIN_WARP_DEPTH
            tiles = dataclasses.replace(tiles, warp_depth=tiles.warp_depth // 2, stages=3)
    return tiles


def _with_splits(tiles: Tiles, problem: Problem, device: Device) -> Iterator[Tiles]:
    yield tiles
    room = BUSY_BLOCKS * device.multiprocessors // (tiles.count(problem) * problem.batches)
    steps = tiles.steps(problem)
    most = min(room, steps // MIN_SPLIT_STEPS, MAX_SPLITS)
    if most > 1 and not problem.batch_invariant:
        yield dataclasses.replace(tiles, splits=ceil_div(steps, ceil_div(steps, most)))


def _picoseconds(tiles: Tiles, element_ps: int, problem: Problem, device: Device) -> int:
    blocks = tiles.count(problem) * problem.batches * tiles.splits
    sm_blocks = max(ceil_div(blocks, device.multiprocessors), BUSY_BLOCKS)
    resident = tiles.resident(problem, device)
    if problem.weight.is_exact and sm_blocks == resident + 1:
        sm_blocks = resident + BUSY_BLOCKS  # a second wave, too thin to keep the SMs busy
    steps = ceil_div(tiles.steps(problem), tiles.splits)
    time = sm_blocks * tiles.block_features * steps * tiles.step_depth * element_ps
    if tiles.splits > 1:
        sums = tiles.splits * problem.batches * problem.tokens * problem.features
        time += FINISH_PS + sums * PARTIAL_SUM_PS
    return time
