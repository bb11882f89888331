"""Tiles and launches of the attention kernel that runs on every GPU (attention.cu)."""

import dataclasses
import math
from collections.abc import Callable, Iterator

from rtkernels.ops.attention.operands import four_bit_element
from rtkernels.ops.attention.problem import ALL_REQUESTS, Problem
from rtkernels.ops.attention.splits import NO_SPLITS, Splits
from rtkernels.ops.common.cache_groups import GROUP_CHANNELS
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2, round_up, vector_size
from rtkernels.runtime import Device, Implementation, Kernel, Launch
from rtkernels.runtime.device import PORTABLE_SHARED_BYTES

WARPS = 4
FRAGMENT = 16  # rows of a warp, and the fewest keys
MAX_TILE_ROWS = WARPS * FRAGMENT
MAX_WARP_COLUMNS = 256  # of v: 128 registers
MAX_WARP_KEYS = 64
LINE_BYTES = 128
STAGE_BYTES = 32 * 1024
SMALL_SHARED_BYTES = 1024  # holes, units, the search for a share, and alignment
RESULT_PADDING = 10  # floats in a row of results, with its mass
STAGES = 2  # On an H100 and an H200, neither more stages nor more blocks decode faster.
BLOCKS_PER_SM = 2
# A batch that fills the GPU with requests this short is even enough without stream-K (H100, 256 x
# 1024 keys: 358 us against 364).
MAX_UNSPLIT_KEY_TILES = 16
MAX_STEPS = 2**30
MAX_SHORT_ROWS = 32  # in a mixed batch, requests of so few rows go with the decodes


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How a block's warps divide the rows, the keys and v's columns."""

    query_warps: int
    key_warps: int
    value_warps: int
    warp_keys: int
    stages: int
    blocks_per_sm: int
    multiplies_fp8: bool = False
    uses_tma: bool = False
    result_passes: int = 1

    @property
    def warps(self) -> int:
        return self.query_warps * self.key_warps * self.value_warps

    @property
    def rows(self) -> int:
        return self.query_warps * FRAGMENT

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys


def choose_tiles(rows: int, head_dim: int, value_dim: int, bits: int, stage_bytes: int) -> Tiles:
    """Warps go to a request's `rows` first, then to keys while a stage has room, then to v."""
    key_bytes = _row_bytes(head_dim, bits) + _row_bytes(value_dim, bits)
    stage_keys = max(next_power_of_2(stage_bytes // key_bytes + 1) // 2, FRAGMENT)
    is_wide = max(head_dim, value_dim) > MAX_WARP_COLUMNS
    row_warps = WARPS // 2 if is_wide else WARPS
    query_warps = min(next_power_of_2(ceil_div(rows, FRAGMENT)), row_warps)
    key_warps = min(row_warps // query_warps, stage_keys // FRAGMENT)
    value_warps = WARPS // (query_warps * key_warps)
    # More keys in flight slow a decode down (H100, e4m3, 64 x 4096: 193 us for 16, 202 for 32),
    # unless they are int4 (154 and 125).
    decode_keys = 2 * FRAGMENT if bits == 4 else FRAGMENT
    warp_keys = min(stage_keys // key_warps, decode_keys if key_warps == WARPS else MAX_WARP_KEYS)
    return Tiles(query_warps, key_warps, value_warps, warp_keys, STAGES, BLOCKS_PER_SM)


Retile = Callable[[Problem, Tiles, Device], Tiles]


def passes(problem: Problem) -> list[tuple[range, int]]:
    """One, or for a batch that may be mixed, one for short requests and one for long.

    Each has the numbers of queries that it serves, and the rows that a request is likely to have.
    """
    rows = problem.likely_max_queries * problem.group
    if problem.is_packed and problem.num_requests > 1 and rows > MAX_TILE_ROWS:
        short = max(MAX_SHORT_ROWS // problem.group, 1)
        return [(ALL_REQUESTS[: short + 1], problem.group), (ALL_REQUESTS[short + 1 :], rows)]
    return [(ALL_REQUESTS, rows)]


def launches(
    problem: Problem,
    device: Device,
    for_even_decode: Retile | None = None,
    multiplies_fp8: bool = False,
) -> Iterator[Launch]:
    if problem.is_empty:
        yield _launch(problem, tiles_for(problem, FRAGMENT), ALL_REQUESTS)
    elif problem.options.batch_invariant:
        yield _launch(problem, tiles_on(device, problem, MAX_TILE_ROWS), ALL_REQUESTS)
    else:
        for served, rows in passes(problem):
            yield from serve(problem, device, served, rows, for_even_decode, multiplies_fp8)


IMPLEMENTATION = Implementation("mma.sync", launches)


def serve(
    problem: Problem,
    device: Device,
    served: range,
    likely_rows: int,
    for_even_decode: Retile | None = None,
    multiplies_fp8: bool = False,
) -> Iterator[Launch]:
    """The launches for those requests whose number of queries is in `served`."""
    tiles = tiles_on(device, problem, likely_rows)
    tiles = dataclasses.replace(tiles, multiplies_fp8=multiplies_fp8)
    workers = max(tiles.blocks_per_sm * device.multiprocessors // problem.kv_heads, 1)
    request_tiles = ceil_div(likely_rows, tiles.rows)
    key_tiles = ceil_div(problem.likely_max_keys, tiles.keys)
    if request_tiles > 1:
        is_even = problem.total_tokens * problem.group >= workers * tiles.rows
    else:
        is_even = problem.num_requests > workers and key_tiles <= MAX_UNSPLIT_KEY_TILES
        if is_even and for_even_decode:
            tiles = for_even_decode(problem, tiles, device)
    if is_even or key_tiles <= 1 or most_steps(problem, tiles.rows, tiles.keys) >= MAX_STEPS:
        yield _launch(problem, tiles, served)
        return
    workers = min(workers, problem.num_requests * request_tiles * (key_tiles + 1))
    splits = Splits(problem, records=workers, slots=2 * workers, tile_rows=tiles.rows)
    yield _launch(problem, tiles, served, splits, workers)
    yield splits.merge()


def most_steps(problem: Problem, tile_rows: int, tile_keys: int) -> int:
    """A bound on the length of schedule.cuh's line, whatever the hints say."""
    key_tiles = ceil_div(problem.keys.max_entries * problem.page_size, tile_keys)
    return count_tile_numbers(problem, tile_rows) * (key_tiles + 1)


def tiles_for(problem: Problem, rows: int) -> Tiles:
    """With full stages, unless the queries and the tables leave room only for half."""
    sizes = rows, problem.head_dim, problem.value_dim, _bits(problem)
    tiles = choose_tiles(*sizes, STAGE_BYTES)
    fits = input_bytes(problem, tiles) <= PORTABLE_SHARED_BYTES
    return tiles if fits else choose_tiles(*sizes, STAGE_BYTES // 2)


def tiles_on(device: Device, problem: Problem, rows: int) -> Tiles:
    """`tiles_for`, but on an SM of 100 KB with eight warps, unless the heads are too wide for that.

    A long prefill takes one block of twice the rows, and all else two blocks with half the stages.
    Wide heads then write their results in two passes, or take one block of twice the key warps.
    """
    tiles = tiles_for(problem, rows)
    if not device.has_small_sms:
        return tiles
    sizes = rows, problem.head_dim, problem.value_dim, _bits(problem)
    halved, quartered = (choose_tiles(*sizes, STAGE_BYTES // parts) for parts in (2, 4))
    wide = *_tall(tiles, rows), *_tall(halved, rows), halved, _deep(halved), _deep(quartered)
    in_two_passes = (dataclasses.replace(each, result_passes=2) for each in wide)
    for each in tiles, *_tall(tiles, rows), halved, *in_two_passes:
        if device.holds_enough_warps(each.warps, shared_bytes(problem, each)):
            return each
    return tiles


def _tall(tiles: Tiles, rows: int) -> list[Tiles]:
    """With twice the rows, if a request has them and each warp still has keys to copy."""
    tall = dataclasses.replace(tiles, query_warps=2 * WARPS, blocks_per_sm=1)
    is_possible = rows >= tall.rows and tiles.query_warps == WARPS and tiles.keys > FRAGMENT
    return [tall] if is_possible else []


def _deep(tiles: Tiles) -> Tiles:
    """With twice the keys, for twice the warps."""
    return dataclasses.replace(tiles, key_warps=2 * tiles.key_warps, blocks_per_sm=1)


def shared_bytes(problem: Problem, tiles: Tiles) -> int:
    """A bound on `Buffers` in layout.cuh and what lies beside it."""
    columns = round_up(problem.value_dim, 2 * FRAGMENT * tiles.value_warps) + RESULT_PADDING
    results = 4 * tiles.key_warps * tiles.rows // tiles.result_passes * columns + SMALL_SHARED_BYTES
    return max(input_bytes(problem, tiles), results)


def input_bytes(problem: Problem, tiles: Tiles) -> int:
    """A bound on `Inputs` in layout.cuh and what lies beside it. `Results` always fits."""
    bits = _bits(problem)
    step = 2 * FRAGMENT if bits == 4 else FRAGMENT
    has_rope = problem.options.rope_inv_freq is not None
    keys = round_up(problem.head_dim, 2 * FRAGMENT if has_rope else step)
    values = round_up(problem.value_dim, step * tiles.value_warps)
    queries = _row_bytes(keys, 16) + (_row_bytes(values, 16) if problem.latent_q else 0)
    key = _row_bytes(keys, bits) + _row_bytes(values, bits) + 8 * problem.has_key_scales
    key += (keys + values) // GROUP_CHANNELS if problem.k_groups.scales else 0
    k_by_channel, v_by_channel = problem.by_channel
    tables = 8 * (keys * k_by_channel + values * v_by_channel) + 2 * keys * has_rope
    return tiles.rows * queries + tiles.stages * tiles.keys * key + tables + SMALL_SHARED_BYTES


def _bits(problem: Problem) -> int:
    return 4 if four_bit_element(problem.keys.k) else 8 * problem.k.dtype.itemsize


def _row_bytes(columns: int, bits: int) -> int:
    return round_up(max(columns * bits // 8, 1), LINE_BYTES)


def kernel(file: str, problem: Problem, tiles: Tiles, **constants: int) -> Kernel:
    """A kernel that is built on attend.cuh."""
    options = problem.options
    has_halves = options.rope_inv_freq is not None and not options.rope_interleaved
    part = problem.head_dim // 2 if has_halves else problem.head_dim  # see RowInTile
    q_width = math.gcd(part, problem.value_dim) if problem.latent_q else part
    kv_width = math.gcd(part if has_halves else problem.k.shape[-1], problem.v.shape[-1])
    return Kernel(
        file,
        THREADS=tiles.warps * WARP_SIZE,
        headers=problem.headers,
        QUERY_WARPS=tiles.query_warps,
        KEY_WARPS=tiles.key_warps,
        VALUE_WARPS=tiles.value_warps,
        WARP_KEYS=tiles.warp_keys,
        STAGES=tiles.stages,
        MIN_BLOCKS=tiles.blocks_per_sm,
        RESULT_PASSES=tiles.result_passes,
        USES_TMA=tiles.uses_tma,
        MULTIPLIES_FP8=tiles.multiplies_fp8,
        Q_VECTOR=vector_size(q_width, problem.q, problem.latent_q),
        KV_VECTOR=vector_size(kv_width, problem.k, problem.v),
        GROUP_VECTOR=problem.group_vector,
        **problem.constants(),
        **constants,
    )


def params(problem: Problem, served: range = ALL_REQUESTS) -> dict[str, object]:
    """The fields of `Params` that every kernel on attend.cuh has."""
    return dict(problem=problem.params(served), groups=problem.group_params())


def _launch(
    problem: Problem, tiles: Tiles, served: range, splits: Splits | None = None, workers: int = 0
) -> Launch:
    """With `splits`, stream-K on `workers` blocks a KV head; without, a block a query tile."""
    return Launch(
        kernel("attention/attention.cu", problem, tiles, SPLITS_KEYS=splits is not None),
        grid=max(workers or count_tile_numbers(problem, tiles.rows), 1) * problem.kv_heads,
        params=dict(params(problem, served), splits=splits.params if splits else NO_SPLITS),
    )


def count_tile_numbers(problem: Problem, tile_rows: int) -> int:
    """As `visit_whole_tile` in schedule.cuh numbers them."""
    rows = problem.max_tokens * problem.group
    if problem.is_packed:
        return rows // tile_rows + problem.num_requests
    return ceil_div(rows, tile_rows) * problem.num_requests
