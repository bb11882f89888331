"""Tiles and launches of Hopper's persistent, warp-specialized attention (attention_sm90.cu)."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.attention.operands import element_of, has_zeros
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.attention.splits import NO_SPLITS, Splits, in_one_array
from rtkernels.ops.common import wgmma
from rtkernels.ops.common.cache_groups import GROUP_CHANNELS
from rtkernels.ops.common.tiling import ceil_div, round_up
from rtkernels.ops.common.tma import has_map, has_whole_vectors
from rtkernels.runtime import (
    HALVES,
    HOPPER,
    Device,
    DType,
    Implementation,
    Kernel,
    Launch,
    Spec,
    TensorMap,
)

THREADS = 3 * wgmma.WARPGROUP_SIZE
TILE_ROWS = 128
TILE_KEYS = 128, 96, 64, 48
MAX_HEAD_DIM = 256
MAX_FP8_VALUE_DIM = 128
MAX_TINY_TOKENS = 64  # portable, and here, on an H100: 32 tokens 5.5 and 10 us, 128 18 and 10.5

# As in layout.cuh.
VALUE_WARPS = 2
KV_STAGES = 2
PANEL_BYTES = 128
ROWS_OF_ONES = 8
NOTE_STAGES = 4
GROUP_STAGES = 2
BUFFER_BYTES = 224 * 1024  # of shared memory; barriers and pieces take the rest

MAX_TILE_REGISTERS = 176  # of a consumer's thread, for scores, weights and their product
MIN_BOX_KEYS = 8  # the period of the swizzle

# As in queues.cuh and plan_pieces.cu.
PLAN_THREADS = 256
NUM_QUEUES, QUEUE_WORDS, ENTRY_WORDS = 2, 3, 11
L2_SECTIONS = 3  # the keys and values of a section of heads take at most one such part of L2

# A shorter part costs more to merge than it saves. Only dense keys that are too few for two such
# parts take the second size (H100, 700 tokens, 8 heads of 128: 16.3 us whole and 15.7 split).
MIN_PART_KEY_TILES, SHORT_PART_KEY_TILES = 4, 2

# Once whole tiles keep half the SMs busy, splits of fewer keys cost more than they save (H100, 1000
# tokens, 16 heads of 256: 30 us whole and 45 split).
MIN_BUSY_SPLIT_KEYS = 2048


@dataclasses.dataclass(frozen=True)
class Tiles:
    keys: int
    q_stages: int
    q_in_registers: bool = False


def refusal(problem: Problem, device: Device) -> str | None:
    if problem.needs_portable:
        return "it has no rotation of keys or tables per head"
    query, cached = element_of(problem.options.q), element_of(problem.keys.k)
    is_fp8 = query == cached == DType.float8_e4m3fn and problem.value_dim <= MAX_FP8_VALUE_DIM
    if not (query in HALVES or (is_fp8 and problem.is_plain and not problem.has_key_scales)):
        return "an 8-bit q needs e4m3 throughout, values of up to 128, and one scale a head"
    if max(problem.head_dim, problem.value_dim) > MAX_HEAD_DIM:
        return "heads are larger than 256"
    if not all(map(has_whole_vectors, (problem.q, problem.k, problem.v, problem.out))):
        return "rows are not aligned to 16 bytes"
    if problem.options.batch_invariant:
        return None if cached in HALVES else "it is batch invariant only with a 16-bit cache"
    if problem.likely_max_queries * problem.group <= TILE_ROWS // 2:
        return "no request has more than 64 rows for a KV head"
    if max(problem.likely_max_keys, problem.total_tokens) <= MAX_TINY_TOKENS:
        return "with so few tokens, one launch is faster"
    return None


def _widens(problem: Problem) -> bool:
    return problem.k.dtype.itemsize < problem.q.dtype.itemsize


def _staged_bytes(problem: Problem, widened_bytes: int) -> int:
    """Of shared memory that a key and its value take beside the stages: codes, notes and ones."""
    if not _widens(problem):
        return 0
    codes = sum(round_up(array.shape[-1], PANEL_BYTES) for array in (problem.k, problem.v))
    scales = 2 * DType.float32.itemsize if problem.has_key_scales else 0
    groups = widened_bytes // 2 // GROUP_CHANNELS if problem.k_groups.scales else 0
    ones = 2 * ROWS_OF_ONES if has_zeros(problem.keys.v) else 0
    return codes + NOTE_STAGES * scales + GROUP_STAGES * groups + ones


def choose_tiles(problem: Problem) -> Tiles:
    """As many keys as registers and shared memory allow, then a second buffer for queries.

    Where 32 registers are left for them, queries there are 4% faster (H200, heads of 128).
    """
    options, dims = problem.options, (problem.head_dim, problem.value_dim)
    if problem.q.dtype.itemsize == 1:
        return Tiles(keys=PANEL_BYTES, q_stages=2)
    modifies_scores = any((options.softcap, options.alibi_slopes, options.mask, problem.headers))
    if max(dims) <= 128 and not modifies_scores:
        return Tiles(keys=128, q_stages=1, q_in_registers=True)
    key_bytes, value_bytes = (round_up(2 * dim, PANEL_BYTES) for dim in dims)
    staged_bytes = _staged_bytes(problem, key_bytes + value_bytes)

    def fits(tiles: Tiles) -> bool:
        queries = tiles.q_stages * TILE_ROWS * key_bytes
        keys = tiles.keys * (KV_STAGES * (key_bytes + value_bytes) + staged_bytes)
        results = TILE_ROWS // 2 * value_bytes
        registers = tiles.keys // 2 + tiles.keys // 4 + value_bytes // 4
        return queries + keys + results <= BUFFER_BYTES and registers <= MAX_TILE_REGISTERS

    return next(filter(fits, (Tiles(keys, stages) for keys in TILE_KEYS for stages in (2, 1))))


def launches(problem: Problem, device: Device) -> Iterator[Launch]:
    """One block lists the work, a block on each SM does it, and split tiles are merged."""
    tiles = choose_tiles(problem)
    part_tiles = _min_part_tiles(problem, tiles)
    slots = _count_slots(problem, part_tiles * tiles.keys, device.multiprocessors)
    splits = Splits(problem, records=slots // 2, slots=slots, tile_rows=TILE_ROWS)
    split_params: dict[str, Any] = splits.params if slots else NO_SPLITS
    work = in_one_array(
        queues=(NUM_QUEUES, QUEUE_WORDS), entries=(NUM_QUEUES, problem.num_requests, ENTRY_WORDS)
    )
    params = dict(problem=problem.params(), work=work)
    constants = dict(problem.constants(), TILE_ROWS=TILE_ROWS, TILE_KEYS=tiles.keys)

    plan = Kernel(
        "attention/sm90/plan_pieces.cu",
        THREADS=PLAN_THREADS,
        headers=problem.headers,
        MIN_PART_KEY_TILES=part_tiles if slots else MIN_PART_KEY_TILES,
        **constants,
    )
    key_bytes = (problem.k.shape[-1] + problem.v.shape[-1]) * problem.k.dtype.itemsize
    limits = dict(num_slots=slots, section_keys=device.l2_bytes // L2_SECTIONS // key_bytes)
    yield Launch(plan, grid=1, params=dict(params, records=split_params["records"], **limits))

    box_keys = _box_keys(problem, tiles)
    maps = dict(k_map=_tensor_map(problem.k, box_keys), v_map=_tensor_map(problem.v, box_keys))
    yield Launch(
        _kernel(problem, tiles, dict(constants, BOX_KEYS=box_keys)),
        grid=device.multiprocessors,
        params=dict(params, splits=split_params, groups=problem.group_params(), **maps),
    )
    if slots:
        yield splits.merge()


IMPLEMENTATION = Implementation("persistent wgmma", launches, HOPPER, refusal)


def _kernel(problem: Problem, tiles: Tiles, constants: dict[str, Any]) -> Kernel:
    dtype = element_of(problem.options.q)
    value_columns = round_up(problem.value_dim, PANEL_BYTES // dtype.itemsize)
    if dtype not in HALVES:
        value_columns += ROWS_OF_ONES
    key = DType.float16 if _widens(problem) else dtype
    weight = dtype if problem.has_key_scales and not problem.by_channel[1] else key
    forms = [wgmma.Form(tiles.keys, key, key), wgmma.Form(value_columns, weight, weight)]
    if has_zeros(problem.keys.v):
        forms.append(wgmma.Form(ROWS_OF_ONES, weight, weight))
    return Kernel(
        "attention/sm90/attention_sm90.cu",
        THREADS=THREADS,
        headers=problem.headers | wgmma.headers(*forms),
        Q_IN_REGISTERS=tiles.q_in_registers,
        Q_STAGES=tiles.q_stages,
        K_HAS_ZEROS=has_zeros(problem.keys.k),
        V_HAS_ZEROS=has_zeros(problem.keys.v),
        GROUP_VECTOR=problem.group_vector,
        **constants,
    )


def _is_dense(problem: Problem) -> bool:
    """Whether the shapes tell every request's length."""
    return not problem.is_packed and not problem.is_paged


def _min_part_tiles(problem: Problem, tiles: Tiles) -> int:
    is_short = problem.likely_max_keys < 2 * MIN_PART_KEY_TILES * tiles.keys
    return SHORT_PART_KEY_TILES if is_short and _is_dense(problem) else MIN_PART_KEY_TILES


def _count_slots(problem: Problem, part_keys: int, blocks: int) -> int:
    """For the parts of split tiles: two for each block, unless the shapes show no need."""
    query_tiles = problem.num_requests * ceil_div(problem.max_tokens * problem.group, TILE_ROWS)
    is_busy = 2 * problem.total_tokens * problem.heads >= blocks * TILE_ROWS
    min_keys = MIN_BUSY_SPLIT_KEYS if is_busy else 2 * part_keys
    if (
        problem.options.batch_invariant
        or problem.likely_max_keys < min_keys
        or (_is_dense(problem) and query_tiles * problem.kv_heads >= blocks)
    ):
        return 0
    return max(2 * blocks // problem.kv_heads, 2)


def _box_keys(problem: Problem, tiles: Tiles) -> int:
    """How many of a producer warp's keys TMA can move at once, or 0."""
    warp_keys = tiles.keys if _widens(problem) else tiles.keys // VALUE_WARPS
    keys = math.gcd(warp_keys, problem.page_size) if problem.is_paged else warp_keys
    return keys if keys >= MIN_BOX_KEYS and has_map(problem.k) and has_map(problem.v) else 0


def _tensor_map(array: Spec, box_keys: int) -> TensorMap | None:
    box = (1, 1, box_keys, 1, PANEL_BYTES // array.dtype.itemsize)
    return TensorMap(array, box) if box_keys else None
