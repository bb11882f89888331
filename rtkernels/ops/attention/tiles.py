"""Chooses the tiles of the attention kernel that runs on every GPU (attention/layout.cuh)."""

import dataclasses
from collections.abc import Iterator

from rtkernels.ops.attention.operands import four_bit_element
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.common.cache_groups import GROUP_CHANNELS
from rtkernels.ops.common.tiling import ceil_div, next_power_of_2, round_up
from rtkernels.runtime import Device
from rtkernels.runtime.device import PORTABLE_SHARED_BYTES

WARPS = 4
FRAGMENT = 16  # rows of a slab, and the fewest keys
MAX_TILE_ROWS = WARPS * FRAGMENT
MAX_WARP_COLUMNS = 256  # of v: 128 registers
MAX_WARP_KEYS = 64
TALL_TILE_ROWS = 2 * MAX_TILE_ROWS
# Of a row and a key. With fewer for each SM, latency decides (H200, 1 x 256: 18.4 us against 19.3).
MIN_TALL_SM_PAIRS = 256 * TALL_TILE_ROWS
LINE_BYTES = 128
STAGE_BYTES = 32 * 1024
SMALL_SHARED_BYTES = 1024  # holes, units, the search for a share, and alignment
RESULT_PADDING = 10  # floats in a row of results, with its mass
STAGES = 2  # On an H100 and an H200, neither more stages nor more blocks decode 16 bits faster.
BLOCKS_PER_SM = 2


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How a block's warps divide the rows, the keys and v's columns. See attend.cuh."""

    query_warps: int
    key_warps: int
    value_warps: int
    warp_keys: int
    stages: int
    blocks_per_sm: int
    multiplies_fp8: bool = False
    uses_tma: bool = False
    result_passes: int = 1
    slabs: int = 1
    refills_late: bool = False
    score_warps: int = 1

    @property
    def warps(self) -> int:
        return self.query_warps * self.key_warps * self.value_warps

    @property
    def rows(self) -> int:
        return self.query_warps * self.slabs * FRAGMENT

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys

    def has_runs_in(self, problem: Problem) -> bool:
        """Whether each run of keys that loader.cuh copies lies in one page."""
        run_keys = min(self.keys // self.warps, FRAGMENT)
        return not problem.is_paged or problem.page_size % run_keys == 0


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


def tiles_for(problem: Problem, rows: int) -> Tiles:
    """With full stages, unless the queries and the tables leave room only for half."""
    sizes = rows, problem.head_dim, problem.value_dim, _bits(problem)
    tiles = choose_tiles(*sizes, STAGE_BYTES)
    fits = input_bytes(problem, tiles) <= PORTABLE_SHARED_BYTES
    return tiles if fits else choose_tiles(*sizes, STAGE_BYTES // 2)


def tiles_on(device: Device, problem: Problem, rows: int, may_have_two_slabs: bool = True) -> Tiles:
    """The best tiles of which an SM holds eight warps, or for the widest heads four."""
    pairs = problem.total_tokens * problem.heads * problem.likely_max_keys
    is_long = pairs >= MIN_TALL_SM_PAIRS * device.multiprocessors
    tall = with_two_slabs(problem, rows) if is_long and may_have_two_slabs else ()
    for tiles in *tall, *_for_wide_rows(problem, rows):
        if fills_an_sm(device, problem, tiles):
            return tiles
    is_small = device.has_small_sms
    tiles = _for_small_sms(device, problem, rows) if is_small else tiles_for(problem, rows)
    for each in _sharing_scores(problem, tiles), *_for_codes(problem, tiles):
        keeps_warps = fills_an_sm(device, problem, each) >= fills_an_sm(device, problem, tiles)
        if keeps_warps and shared_bytes(problem, each) <= PORTABLE_SHARED_BYTES:
            tiles = each
    return tiles


def fills_an_sm(device: Device, problem: Problem, tiles: Tiles) -> bool:
    return device.holds_enough_warps(tiles.warps, shared_bytes(problem, tiles))


def with_two_slabs(problem: Problem, rows: int, most_stages: int = STAGES) -> Iterator[Tiles]:
    """For a prefill, with fewer and fewer stages. Two blocks overlap softmax with products.

    On an H200 as sm_80, a causal 1 x 8192 takes 1399 us, 1445 with one stage, 1551 in blocks of
    eight warps, and 1808 with one slab.
    """
    has_registers = problem.value_dim <= MAX_WARP_COLUMNS // 2
    if rows < TALL_TILE_ROWS or not has_registers or problem.options.rope_inv_freq is not None:
        return
    keys = MAX_WARP_KEYS if problem.value_dim <= MAX_WARP_COLUMNS // 4 else MAX_WARP_KEYS // 2
    has_sides = not (problem.latent_q or problem.has_key_scales or problem.k_groups.scales)
    for stages in range(most_stages, 0 if has_sides else 1, -1):
        yield Tiles(WARPS, 1, 1, keys, stages, BLOCKS_PER_SM, slabs=2, refills_late=True)


def _for_wide_rows(problem: Problem, rows: int) -> Iterator[Tiles]:
    """One block of eight warps, which reads MLA's keys half as often as two of four."""
    if problem.value_dim > MAX_WARP_COLUMNS and rows >= MAX_TILE_ROWS:
        tiles = Tiles(WARPS, 1, 2, 2 * FRAGMENT, STAGES, 1, refills_late=True)
        yield _sharing_scores(problem, tiles)


def _for_codes(problem: Problem, tiles: Tiles) -> Iterator[Tiles]:
    """A third stage for a decode's small ones (H200, e4m3, 64 x 4096: 133 us against 137)."""
    if tiles.key_warps == WARPS and _bits(problem) == 8:
        yield dataclasses.replace(tiles, stages=STAGES + 1)


def _sharing_scores(problem: Problem, tiles: Tiles) -> Tiles:
    """With value warps that each multiply a share of q's columns, if those divide evenly."""
    step = _column_step(problem)
    divides = problem.head_dim > 0 and ceil_div(problem.head_dim, step) % tiles.value_warps == 0
    if not divides or problem.options.rope_inv_freq is not None:
        return tiles
    return dataclasses.replace(tiles, score_warps=tiles.value_warps)


def _for_small_sms(device: Device, problem: Problem, rows: int) -> Tiles:
    """`tiles_for`, but with eight warps in 100 KB, unless the heads are too wide for that.

    A long prefill takes one block of twice the rows, and all else two blocks with half the stages.
    Wide heads then write their results in two passes, or take one block of twice the key warps.
    """
    tiles = tiles_for(problem, rows)
    sizes = rows, problem.head_dim, problem.value_dim, _bits(problem)
    halved, quartered = (choose_tiles(*sizes, STAGE_BYTES // parts) for parts in (2, 4))
    wide = *_tall(tiles, rows), *_tall(halved, rows), halved, _deep(halved), _deep(quartered)
    in_two_passes = (dataclasses.replace(each, result_passes=2) for each in wide)
    for each in tiles, *_tall(tiles, rows), halved, *in_two_passes:
        if fills_an_sm(device, problem, each):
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
    staged_rows = tiles.rows // tiles.result_passes if tiles.key_warps > 1 else FRAGMENT
    results = 4 * tiles.key_warps * staged_rows * columns + SMALL_SHARED_BYTES
    return max(input_bytes(problem, tiles), results)


def input_bytes(problem: Problem, tiles: Tiles) -> int:
    """A bound on `Inputs` in layout.cuh and what lies beside it. `Results` always fits."""
    bits = _bits(problem)
    step = _column_step(problem)
    has_rope = problem.options.rope_inv_freq is not None
    keys = round_up(problem.head_dim, 2 * FRAGMENT if has_rope else step)
    values = round_up(problem.value_dim, step * tiles.value_warps)
    queries = _row_bytes(keys, 16) + (_row_bytes(values, 16) if problem.latent_q else 0)
    key = _row_bytes(keys, bits) + _row_bytes(values, bits) + 8 * problem.has_key_scales
    key += (keys + values) // GROUP_CHANNELS if problem.k_groups.scales else 0
    k_by_channel, v_by_channel = problem.by_channel
    tables = 8 * (keys * k_by_channel + values * v_by_channel) + 2 * keys * has_rope
    tables += 4 * tiles.rows * tiles.keys * tiles.score_warps if tiles.score_warps > 1 else 0
    return tiles.rows * queries + tiles.stages * tiles.keys * key + tables + SMALL_SHARED_BYTES


def _column_step(problem: Problem) -> int:
    return 2 * FRAGMENT if _bits(problem) == 4 else FRAGMENT


def _bits(problem: Problem) -> int:
    return 4 if four_bit_element(problem.keys.k) else 8 * problem.k.dtype.itemsize


def _row_bytes(columns: int, bits: int) -> int:
    return round_up(max(columns * bits // 8, 1), LINE_BYTES)
