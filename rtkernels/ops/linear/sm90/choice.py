"""Ranks the Hopper core's tiles by a model of their cycles."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from rtkernels.ops.common.tiling import ceil_div, count_clusters, round_up
from rtkernels.ops.linear.problem import Problem
from rtkernels.ops.linear.sm90.core import (
    GATE_GROUP,
    WGMMA_ROWS,
    Method,
    Tiles,
    count_steps,
    method_for,
)
from rtkernels.runtime import Device

MIN_TOKENS = 17
TOKEN_GRAIN = 32  # every tile is a multiple of it
MIN_SPLIT_STEPS = 4
MAX_SPLITS = 4
MAX_CONFIGS = 6  # for autotune to try

# Tokens, features, and whether the weights are A.
_SHAPES = {
    Method.direct: [
        *((128, features, False) for features in (256, 224, 192, 160, 128, 96, 64, 48, 32)),
        *((64, features, False) for features in (128, 96, 64, 48, 32)),
        *((tokens, 128, True) for tokens in (224, 192, 160, 96)),
        *((tokens, 64, True) for tokens in (256, 224, 160)),
    ],
    Method.promoted: [
        (128, 256, False),
        *((tokens, features, False) for tokens in (128, 64) for features in (128, 96, 64, 32)),
    ],
    Method.decoded: [
        *((tokens, 128, True) for tokens in (256, 224, 160)),
        *((tokens, features, True) for tokens in (128, 64, 32) for features in (128, 64)),
    ],
}

# Fitted to over 100 products of 33 to 2048 tokens, on an H100 and an H200. The first choice is 2%
# slower than the best on average.
PRODUCTS_PER_CYCLE = 32  # pairs of rows, of one step each
STEP_CYCLES = 88
TOKEN_LOAD_CYCLES = 0.42
FEATURE_LOAD_CYCLES = 0.79
MULTICAST_LOADS = 0.78  # a factor, like the next two
SPLIT_LOADS = 1.25  # whose neighbours read nothing in common
CROWDED_LOADS = 2.33  # when both SMs of a pair are at work
MEMORY_BYTES_PER_CYCLE = 2000
# H100, 64 tokens by 4096 x 14336 within a layer: half of the SMs take 2 us longer than all.
UNEVEN_MEMORY_HANDICAP = 1.02
DECODE_CYCLES = 300
FEATURE_DECODE_CYCLES = 1.5
POWER_EXPONENT = 0.2  # in a long run, idle SMs leave their power to the rest
TILE_CYCLES = 1050
STORE_CYCLES = 0.08  # per result
TRANSPOSED_STORE_CYCLES = 0.12
EXCHANGE_CYCLES = 0.24  # per result that a split sends
ODD_TILE_HANDICAP = 1.02  # so that fewer kernels are compiled, where little would be gained


class _Size(NamedTuple):
    batches: int
    tokens: int
    features: int
    steps: int
    weight_bytes: int


def configs(problem: Problem, device: Device, *, is_grouped: bool = False) -> list[Tiles]:
    """The legal tiles, the one that is expected to be fastest first."""
    method = method_for(problem) if device.hopper and problem.tokens >= MIN_TOKENS else None
    # Unsplit 16-bit sums have the bits of the portable core's, which takes the fewest tokens.
    if method is None or (problem.batch_invariant and problem.weight.element):
        return []
    tokens = round_up(problem.tokens, TOKEN_GRAIN)
    weight_bytes = problem.batches * problem.features * problem.weight.row_bytes
    size = _Size(problem.batches, tokens, problem.features, count_steps(problem), weight_bytes)
    legal = (
        tiles
        for tiles in _ranked(method, size, device.multiprocessors)
        if (tiles.splits == 1 or not (is_grouped or problem.batch_invariant))
        # An odd height pays off only where it fits the tokens, which in groups vary.
        and (not is_grouped or tiles.tokens.bit_count() == 1 or tiles.tokens >= tokens)
        and (method != Method.promoted or _has_one_weight_scale(tiles, problem))
    )
    return list(itertools.islice(legal, MAX_CONFIGS))


def _has_one_weight_scale(tiles: Tiles, problem: Problem) -> bool:
    """Whether a slice's features share each group's scale, or if gated its gates do and its ups."""
    outputs = tiles.scale_span(problem)
    ups_start = problem.outputs if problem.gated else 0
    return (
        not problem.weight.group or problem.weight.block_rows % outputs == ups_start % outputs == 0
    )


@functools.lru_cache(maxsize=1024)
def _ranked(method: Method, size: _Size, multiprocessors: int) -> list[Tiles]:
    legal = (tiles for shape in _SHAPES[method] for tiles in _clusters(Tiles(*shape), method, size))
    return sorted(legal, key=lambda tiles: _cycles(tiles, method, size, multiprocessors))


def _clusters(tiles: Tiles, method: Method, size: _Size) -> Iterator[Tiles]:
    """The ways in which blocks with this tile can work together."""
    yield tiles
    if method == Method.decoded:  # x is then most of what is loaded
        if tiles.tokens < size.tokens:  # a shared box cannot stop at the last token
            yield dataclasses.replace(tiles, peers=2, shares_x=True)
    elif tiles.features % (4 * GATE_GROUP) == 0:
        yield dataclasses.replace(tiles, peers=2)
    for splits in range(2, min(size.steps // MIN_SPLIT_STEPS, MAX_SPLITS) + 1):
        yield dataclasses.replace(tiles, splits=splits)


def _soft_max(a: float, b: float) -> float:
    """A maximum, but either still counts near it."""
    return float((a**5 + b**5) ** 0.2)


def _step_cycles(tiles: Tiles, method: Method, size: _Size, is_crowded: bool) -> float:
    multiplying = tiles.tokens * tiles.features / PRODUCTS_PER_CYCLE
    if method == Method.decoded:
        decoding = DECODE_CYCLES + FEATURE_DECODE_CYCLES * tiles.features
        return _soft_max(multiplying, decoding)
    loads = FEATURE_LOAD_CYCLES * tiles.features * (MULTICAST_LOADS if tiles.peers > 1 else 1)
    loads += TOKEN_LOAD_CYCLES * min(tiles.tokens, size.tokens)
    loads *= (SPLIT_LOADS if tiles.splits > 1 else 1) * (CROWDED_LOADS if is_crowded else 1)
    return _soft_max(multiplying, STEP_CYCLES + loads)


def _finish_cycles(tiles: Tiles) -> float:
    storing = TRANSPOSED_STORE_CYCLES if tiles.weights_are_a else STORE_CYCLES
    exchanging = EXCHANGE_CYCLES * (1 - 1 / tiles.splits)
    return TILE_CYCLES + tiles.tokens * tiles.features * (storing + exchanging)


def _cycles(tiles: Tiles, method: Method, size: _Size, multiprocessors: int) -> float:
    count = size.batches * math.prod(tiles.counts(size.tokens, size.features))
    waves = ceil_div(count, count_clusters(tiles.cluster, multiprocessors))
    busy_share = count * tiles.cluster / max(waves * multiprocessors, 1)
    is_crowded = busy_share > 0.5
    steps = waves * size.steps / tiles.splits * _step_cycles(tiles, method, size, is_crowded)
    if waves > 1:
        steps *= busy_share**POWER_EXPONENT
    if (tiles.tokens * tiles.features).bit_count() > 1:
        steps *= ODD_TILE_HANDICAP
    reading = size.weight_bytes / MEMORY_BYTES_PER_CYCLE
    is_thin = method == Method.direct and size.batches == 1 and size.tokens <= WGMMA_ROWS
    if is_thin and not is_crowded:
        reading *= UNEVEN_MEMORY_HANDICAP
    return _soft_max(steps, reading) + waves * _finish_cycles(tiles)
