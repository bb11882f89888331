"""Ranks the Hopper core's tiles by a model of their cycles."""

import functools
import itertools
from typing import NamedTuple

from rtkernels.ops.linear.hopper import Method, Tiles, count_steps, method_for
from rtkernels.ops.linear.problem import Problem
from rtkernels.ops.tiling import ceil_div, round_up
from rtkernels.runtime import Device

MIN_TOKENS = 17
TOKEN_GRAIN = 32  # every tile is a multiple of it
MIN_SPLIT_STEPS = 4
MAX_SPLIT_TILE = 128 * 128  # the sums that splits exchange take shared memory from the stages
MAX_CONFIGS = 6  # for autotune to try

# Tokens, features, and whether the weights are A.
_SHAPES = {
    Method.direct: [
        *((128, features, False) for features in (256, 192, 128, 96, 64, 48, 32)),
        *((64, features, False) for features in (256, 128, 96, 64, 48, 32)),
        (256, 64, True),
    ],
    Method.promoted: [
        (256, 128, False),
        *((tokens, features, False) for tokens in (128, 64) for features in (128, 96, 64, 32)),
    ],
    Method.decoded: [
        (256, 128, True),
        *((tokens, features, True) for tokens in (128, 64, 32) for features in (128, 64)),
    ],
}
_CLUSTERS = [(1, 1), (2, 1), (1, 2), (1, 4)]  # peers and splits

# Fitted to 35 products of Llama's shapes and 32 to 2048 tokens on an H200. On an H100, up to 256
# tokens, the first choice was within 9% of the best of the first few.
PRODUCTS_PER_CYCLE = 32  # pairs of rows, of one step each
ROW_LOAD_CYCLES = 1.5
MULTICAST_SHARE = 0.8
STEP_CYCLES = 65
DECODE_CYCLES = 300
STORE_CYCLES = 0.02  # per result
EXCHANGE_CYCLES = 0.3  # per result, between splits
QUAD_CLUSTER_SHARE = 0.91  # of the SMs: 30 clusters of four fit on 132


class _Size(NamedTuple):
    batches: int
    tokens: int
    features: int
    steps: int


def configs(problem: Problem, device: Device, *, may_split: bool = True) -> list[Tiles]:
    """The legal tiles, the one that is expected to be fastest first."""
    method = method_for(problem) if device.hopper and problem.tokens >= MIN_TOKENS else None
    # Unsplit 16-bit sums have the bits of the portable core's, which takes the fewest tokens.
    if method is None or (problem.batch_invariant and problem.weight.element):
        return []
    tokens = round_up(problem.tokens, TOKEN_GRAIN)
    size = _Size(problem.batches, tokens, problem.features, count_steps(problem))
    legal = (
        tiles
        for tiles in _ranked(method, size, device.multiprocessors)
        if (tiles.splits == 1 or (may_split and not problem.batch_invariant))
        and (method != Method.promoted or _has_one_weight_scale(tiles, problem))
    )
    return list(itertools.islice(legal, MAX_CONFIGS))


def _has_one_weight_scale(tiles: Tiles, problem: Problem) -> bool:
    """Whether a tile's features share each group's scale, or if gated its gates do and its ups."""
    outputs = tiles.features // 2 if problem.gated else tiles.features
    ups_start = problem.outputs if problem.gated else 0
    return (
        not problem.weight.group or problem.weight.block_rows % outputs == ups_start % outputs == 0
    )


@functools.lru_cache(maxsize=1024)
def _ranked(method: Method, size: _Size, multiprocessors: int) -> list[Tiles]:
    every = (Tiles(*shape, *cluster) for shape in _SHAPES[method] for cluster in _CLUSTERS)
    legal = (
        tiles
        for tiles in every
        if (tiles.peers == 1 or tiles.b_rows % (16 * tiles.peers) == 0)
        and (tiles.splits == 1 or tiles.tokens * tiles.features <= MAX_SPLIT_TILE)
        and (tiles.splits == 1 or size.steps >= MIN_SPLIT_STEPS * tiles.splits)
    )
    return sorted(legal, key=lambda tiles: _cycles(tiles, method, size, multiprocessors))


def _cycles(tiles: Tiles, method: Method, size: _Size, multiprocessors: int) -> float:
    multiplying = tiles.tokens * tiles.features / PRODUCTS_PER_CYCLE
    rows = tiles.a_rows + tiles.b_rows * (MULTICAST_SHARE if tiles.peers > 1 else 1)
    loading = STEP_CYCLES + ROW_LOAD_CYCLES * rows
    if method == Method.decoded:
        loading = DECODE_CYCLES + ROW_LOAD_CYCLES * tiles.features
    step = (multiplying**5 + loading**5) ** 0.2  # a maximum, but either still counts near it

    result_cycles = STORE_CYCLES + (EXCHANGE_CYCLES if tiles.splits > 1 else 0)
    tile = size.steps / tiles.splits * step + tiles.tokens * tiles.features * result_cycles
    usable = multiprocessors * (QUAD_CLUSTER_SHARE if tiles.cluster > 2 else 1)
    token_tiles, feature_tiles = tiles.counts(size.tokens, size.features)
    waves = ceil_div(size.batches * token_tiles * feature_tiles, int(usable) // tiles.cluster)
    return float(waves * tile)
