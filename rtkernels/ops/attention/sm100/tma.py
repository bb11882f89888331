"""Prefill by the portable kernel's warps, fed by TMA (attention/sm100/attention_tma.cu)."""

import dataclasses
import math
from collections.abc import Iterator

from rtkernels.ops.attention import fp8_scores, portable
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.attention.tiles import (
    LINE_BYTES,
    MAX_WARP_COLUMNS,
    MAX_WARP_KEYS,
    TALL_TILE_ROWS,
    WARPS,
    Tiles,
    fills_an_sm,
    with_two_slabs,
)
from rtkernels.ops.common.tma import has_map
from rtkernels.runtime import Device, Feature, Implementation, Launch, Spec, TensorMap

MOST_STAGES = 4
MIN_BOX_KEYS = 8  # the rows of the swizzle


def _candidates(problem: Problem, device: Device) -> Iterator[Tiles]:
    """With the most stages first. A single one is slow (H200, 1 x 8192: 1666 us against 1421)."""
    for tiles in with_two_slabs(problem, TALL_TILE_ROWS, MOST_STAGES):
        if tiles.stages == 1 and _fill_the_gpu(2 * tiles.rows, problem, device):
            yield dataclasses.replace(tiles, query_warps=2 * WARPS, stages=2, blocks_per_sm=1)
        yield tiles
    for stages in range(MOST_STAGES, 1, -1):
        yield Tiles(2 * WARPS, 1, 1, MAX_WARP_KEYS, stages, 1)


def _fill_the_gpu(tile_rows: int, problem: Problem, device: Device) -> bool:
    rows, all_rows = (
        problem.likely_max_queries * problem.group,
        problem.total_tokens * problem.heads,
    )
    return rows >= tile_rows and all_rows >= tile_rows * device.multiprocessors


def _tiles(problem: Problem, device: Device) -> Tiles | None:
    fp8 = Feature.fp8_mma in device.features and not fp8_scores.refusal(problem, device)
    for each in _candidates(problem, device):
        tiles = dataclasses.replace(each, multiplies_fp8=fp8, uses_tma=True, refills_late=False)
        if tiles.has_runs_in(problem) and fills_an_sm(device, problem, tiles):
            return tiles
    return None


def refusal(problem: Problem, device: Device) -> str | None:
    if Feature.wgmma in device.features:
        return "Hopper has a core of its own"
    if not problem.is_plain or problem.has_key_scales or problem.options.batch_invariant:
        return "it has no rotation, 4-bit codes, scales per key or channel, or batch_invariant"
    if problem.keys.run_starts or (problem.is_paged and problem.page_size % MIN_BOX_KEYS):
        return "a page is no multiple of 8 keys"
    if not (has_map(problem.k) and has_map(problem.v)):
        return "TMA needs rows that are aligned to 16 bytes"
    if not _fill_the_gpu(TALL_TILE_ROWS, problem, device):
        return "tiles of 128 rows would not fill the GPU"
    if problem.value_dim > MAX_WARP_COLUMNS or _tiles(problem, device) is None:
        return "the heads are too large for its tiles"
    return None


def _boxes(array: Spec, keys: int) -> TensorMap:
    return TensorMap(array, (1, 1, keys, 1, LINE_BYTES // array.dtype.itemsize))


def launches(problem: Problem, device: Device) -> Iterator[Launch]:
    """The short requests of a mixed batch go to the portable kernel."""
    *short, (long, _) = portable.passes(problem)
    for served, rows in short:
        yield from portable.serve(problem, device, served, rows)
    tiles = _tiles(problem, device)
    assert tiles is not None
    keys = math.gcd(tiles.keys, problem.page_size) if problem.is_paged else tiles.keys
    yield Launch(
        portable.kernel("attention/sm100/attention_tma.cu", problem, tiles, BOX_KEYS=keys),
        grid=portable.count_tile_numbers(problem, tiles.rows) * problem.kv_heads,
        params=dict(
            portable.params(problem, long), k=_boxes(problem.k, keys), v=_boxes(problem.v, keys)
        ),
    )


IMPLEMENTATION = Implementation(
    "mma.sync fed by TMA", launches, Feature.tma, refusal, trial=fp8_scores.kind
)
