"""Ranks the Hopper GEMM's tiles, TMA multicast and split-K by a model of their cycles."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rtkernels.ops.common.tiling import ceil_div, count_clusters, round_up
from rtkernels.ops.common.tma import has_map
from rtkernels.ops.linear.problem import Problem
from rtkernels.ops.linear.sm90.core import WGMMA_ROWS, Tiles, count_lines
from rtkernels.ops.linear.sm90.methods import (
    GATE_GROUP,
    Method,
    as_loaded,
    has_nibbles,
    method_for,
    widens_x,
)
from rtkernels.runtime import HOPPER, Device, Implementation, Slower, of_sizes

MIN_TOKENS = 17
# H100, int4 weights of 4096 x 14336: the portable GEMM takes 20 us to this one's 33 at 32 tokens,
# and they are level at 64.
PORTABLE_4_BIT_TOKENS = 32
PAIRED_FEATURES = 128  # of a tile; with more tiles than SMs, two blocks share each
MIN_WIDENED_TOKENS = 128  # where the portable GEMM is bound by its decoding, not by memory
TOKEN_GRAIN = 32  # every tile is a multiple of it
MAX_TILE_TOKENS = 256
MIN_SPLIT_STEPS = 4
MIN_HALVED_STEPS = 40  # from which halving them gains more than the exchange of sums costs
MAX_SPLITS = 4
MAX_CONFIGS = 6  # for autotune to try
WIDE_FEATURES = 192  # between the powers of two, to fill the last wave

# Tokens, features, and whether the weights are A.
_SHAPES = {
    Method.direct: [
        *((128, features, False) for features in (256, 224, 192, 160, 128, 96, 64, 48, 32)),
        *((64, features, False) for features in (128, 96, 64, 48, 32)),
        *((tokens, 128, True) for tokens in (224, 192, 160, 96)),
        *((tokens, 64, True) for tokens in (256, 224, 160)),
    ],
    Method.promoted: [
        *((128, features, False) for features in (256, WIDE_FEATURES)),
        *((tokens, features, False) for tokens in (128, 64) for features in (128, 96, 64, 32)),
    ],
    Method.decoded: [
        *((tokens, 128, True) for tokens in (256, 224, 160)),
        *((tokens, features, True) for tokens in (128, 64, 32) for features in (128, 64)),
        (128, WIDE_FEATURES, True),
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


class _Limits(NamedTuple):
    """What rules some tiles out."""

    is_grouped: bool
    may_split: bool
    gated: bool
    scale_rows: int  # of the weight that share a scale, where a tile's must; else 0
    may_be_wide: bool
    prefers_splits: bool
    splits: int = 0  # or any


# Under a trace of sizes, the same object lets a question that is asked twice be replayed once.
_same_limits = functools.cache(_Limits)


def has_few_4_bit_rows(problem: Problem) -> bool:
    return problem.weight.bits == 4 and problem.tokens <= PORTABLE_4_BIT_TOKENS


def refusal(problem: Problem, device: Device, *, is_grouped: bool = False) -> str | None:
    is_widened, problem = widens_x(problem), as_loaded(problem)
    if problem.tokens < MIN_TOKENS and not problem.needs_one_kernel:
        return "there are at most 16 tokens"
    if problem.norm_weight is not None:
        return "it applies no norm"
    if not (has_map(problem.x.values) and has_map(problem.weight.values)):
        return "TMA needs rows that are aligned to 16 bytes, and plain strides"
    if method_for(problem) is None:
        return "it has no main loop for these formats, or for a gate of this width"
    if not any(configs(problem, device, is_grouped=is_grouped)):
        return "no tile lies within one block of the weight's scales"
    if problem.needs_one_kernel:
        return None
    if is_widened and problem.tokens < MIN_WIDENED_TOKENS:
        return Slower("a copy of x in 16 bits does not pay below 128 tokens")
    is_few = not is_grouped and has_few_4_bit_rows(problem)
    fills_sms = problem.batches * problem.features > PAIRED_FEATURES * device.multiprocessors
    if is_few and not (has_nibbles(problem) and fills_sms):
        return Slower("it is slower with 4-bit weights, at most 32 tokens and few features")
    return None


def configs(
    problem: Problem, device: Device, *, is_grouped: bool = False, as_first_released: bool = False
) -> Iterator[Tiles]:
    """The legal tiles, the one that is expected to be fastest first."""
    problem = as_loaded(problem)
    method = method_for(problem)
    assert method is not None
    gains_by_width = method == Method.promoted or (problem.x.bits == 16 and has_nibbles(problem))
    may_be_wide = gains_by_width and not (is_grouped or as_first_released)
    if method == Method.recoded:  # a step of twice the depth, at twice the rate
        method = Method.decoded
    tokens = round_up(problem.tokens, TOKEN_GRAIN)
    weight_bytes = problem.batches * problem.features * problem.weight.row_bytes
    size = _Size(problem.batches, tokens, problem.features, count_lines(problem), weight_bytes)
    has_scale_rows = method == Method.promoted and problem.weight.group
    limits = _same_limits(
        is_grouped,
        may_split=not (is_grouped or problem.batch_invariant),
        gated=problem.gated,
        scale_rows=problem.weight.block_rows if has_scale_rows else 0,
        may_be_wide=may_be_wide or method == Method.direct,
        prefers_splits=method == Method.promoted and not as_first_released,
    )
    if problem.weight.escapes:  # the split alone decides the order of the sums, and so their bits
        plain_size = size._replace(weight_bytes=weight_bytes // 3 * 4)
        plain_limits = _same_limits(*limits._replace(may_be_wide=True))
        plain = _at_rank(0, Method.direct, plain_size, plain_limits, device.multiprocessors)
        assert plain is not None
        limits = _same_limits(*limits[:-1], splits=plain.splits)
    for rank in range(MAX_CONFIGS):
        if (tiles := _at_rank(rank, method, size, limits, device.multiprocessors)) is None:
            return
        yield tiles


def first_release_configs(problem: Problem, device: Device) -> Iterator[Tiles]:
    """The tiles among which winners in users' tuning files may have been picked."""
    reason = refusal(problem, device)
    if (reason is None or isinstance(reason, Slower)) and not widens_x(problem):
        yield from configs(problem, device, as_first_released=True)


IMPLEMENTATION = Implementation("wgmma", configs, HOPPER, refusal)


@of_sizes
def _at_rank(rank: int, method: Method, size: _Size, limits: _Limits, sms: int) -> Tiles | None:
    legal = (tiles for tiles in _ranked(method, size, sms) if _is_legal(tiles, size, limits))
    best = list(itertools.islice(legal, rank + 1))
    if best and limits.prefers_splits:
        split = _split_in_two(best[0], size, sms)
        if split and _is_legal(split, size, limits):
            best = [split, *(tiles for tiles in best if tiles != split)]
    return best[rank] if rank < len(best) else None


def _split_in_two(tiles: Tiles, size: _Size, sms: int) -> Tiles | None:
    """A narrow tile's promoted steps are bound by latency, which the model leaves out.

    H200, 4096 x 7168: 10.9 us against 12.7 at 64 tokens, and 17.0 against 19.4 at 256.
    """
    if tiles.splits > 1 or tiles.features > WGMMA_ROWS or size.steps < MIN_HALVED_STEPS:
        return None
    token_tiles = size.batches * ceil_div(size.tokens, tiles.tokens)
    may_widen = tiles.tokens > WGMMA_ROWS
    for features in (tiles.features, 2 * tiles.features) if may_widen else (tiles.features,):
        if 2 * token_tiles * ceil_div(size.features, features) <= sms:
            return _tiles(tiles.tokens, features, False, splits=2)
    return None


def _is_legal(tiles: Tiles, size: _Size, limits: _Limits) -> bool:
    if (tiles.splits > 1 and not limits.may_split) or limits.splits not in (0, tiles.splits):
        return False
    if tiles.features == WIDE_FEATURES and not limits.may_be_wide:
        return False
    # An odd height pays off only where it fits the tokens, which in groups vary.
    if limits.is_grouped and tiles.tokens.bit_count() > 1 and tiles.tokens < size.tokens:
        return False
    # A slice's features must share each group's scale, or if gated its gates must, and its ups.
    outputs = tiles.scale_span(limits.gated)
    ups_start = size.features // 2 if limits.gated else 0
    return not limits.scale_rows or limits.scale_rows % outputs == ups_start % outputs == 0


class _Candidate(NamedTuple):
    """Tiles, with all of their cost that is the same at any large token count."""

    tiles: Tiles
    cluster_tokens: int
    cluster_features: int
    cluster: int
    resident_clusters: int
    step_cycles: tuple[float, float]  # with an SM of each pair at work, and with both
    is_odd: bool
    finish_cycles: float


@functools.lru_cache(maxsize=1024)
def _ranked(method: Method, size: _Size, multiprocessors: int) -> list[Tiles]:
    max_splits = min(size.steps // MIN_SPLIT_STEPS, MAX_SPLITS)
    tokens = min(size.tokens, MAX_TILE_TOKENS + 1)
    candidates = _candidates(method, tokens, max_splits, multiprocessors)
    ranked = sorted(candidates, key=lambda each: _cycles(each, method, size, multiprocessors))
    return [candidate.tiles for candidate in ranked]


@functools.cache
def _candidates(method: Method, tokens: int, max_splits: int, sms: int) -> list[_Candidate]:
    return [
        _Candidate(
            tiles,
            tiles.tokens * tiles.token_peers,
            tiles.features * tiles.feature_peers,
            tiles.cluster,
            count_clusters(tiles.cluster, sms),
            (_step_cycles(tiles, method, tokens, False), _step_cycles(tiles, method, tokens, True)),
            (tiles.tokens * tiles.features).bit_count() > 1,
            _finish_cycles(tiles),
        )
        for shape in _SHAPES[method]
        for tiles in _clusters(shape, method, tokens, max_splits)
    ]


_tiles = functools.cache(Tiles)  # so that equal choices are quick to compare


def _clusters(
    shape: tuple[int, int, bool], method: Method, tokens: int, max_splits: int
) -> Iterator[Tiles]:
    """The ways in which blocks with this tile can work together."""
    yield (tiles := _tiles(*shape))
    if method == Method.decoded:  # x is then most of what is loaded
        if tiles.tokens < tokens:  # a shared box cannot stop at the last token
            yield _tiles(*shape, peers=2, shares_x=True)
    elif tiles.features % (4 * GATE_GROUP) == 0:
        yield _tiles(*shape, peers=2)
    if method == Method.direct or tiles.features != WIDE_FEATURES:
        yield from (_tiles(*shape, splits=splits) for splits in range(2, max_splits + 1))


def _soft_max(a: float, b: float) -> float:
    """A maximum, but either still counts near it."""
    return float((a**5 + b**5) ** 0.2)


def _step_cycles(tiles: Tiles, method: Method, tokens: int, is_crowded: bool) -> float:
    multiplying = tiles.tokens * tiles.features / PRODUCTS_PER_CYCLE
    if method == Method.decoded:
        decoding = DECODE_CYCLES + FEATURE_DECODE_CYCLES * tiles.features
        is_hidden = tiles.features == WIDE_FEATURES  # by a third consumer
        return multiplying if is_hidden else _soft_max(multiplying, decoding)
    loads = FEATURE_LOAD_CYCLES * tiles.features * (MULTICAST_LOADS if tiles.peers > 1 else 1)
    loads += TOKEN_LOAD_CYCLES * min(tiles.tokens, tokens)
    loads *= (SPLIT_LOADS if tiles.splits > 1 else 1) * (CROWDED_LOADS if is_crowded else 1)
    return _soft_max(multiplying, STEP_CYCLES + loads)


def _finish_cycles(tiles: Tiles) -> float:
    storing = TRANSPOSED_STORE_CYCLES if tiles.weights_are_a else STORE_CYCLES
    exchanging = EXCHANGE_CYCLES * (1 - 1 / tiles.splits)
    return TILE_CYCLES + tiles.tokens * tiles.features * (storing + exchanging)


def _cycles(candidate: _Candidate, method: Method, size: _Size, multiprocessors: int) -> float:
    tiles, tokens, features, cluster, resident, step_cycles, is_odd, finish_cycles = candidate
    count = size.batches * ceil_div(size.tokens, tokens) * ceil_div(size.features, features)
    waves = ceil_div(count, resident)
    busy_share = count * cluster / max(waves * multiprocessors, 1)
    is_crowded = busy_share > 0.5
    steps = waves * size.steps / tiles.splits * step_cycles[is_crowded]
    if waves > 1:
        steps *= busy_share**POWER_EXPONENT
    if is_odd:
        steps *= ODD_TILE_HANDICAP
    reading = size.weight_bytes / MEMORY_BYTES_PER_CYCLE
    is_thin = size.tokens <= WGMMA_ROWS and size.batches == 1 and method == Method.direct
    if is_thin and not is_crowded:
        reading *= UNEVEN_MEMORY_HANDICAP
    return _soft_max(steps, reading) + waves * finish_cycles
