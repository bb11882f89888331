"""Launches of the attention kernel that runs on every GPU (attention.cu)."""

import dataclasses
import math
from collections.abc import Callable, Iterator

from rtkernels.ops.attention.problem import ALL_REQUESTS, Problem
from rtkernels.ops.attention.splits import NO_SPLITS, Splits
from rtkernels.ops.attention.tiles import FRAGMENT, MAX_TILE_ROWS, Tiles, tiles_for, tiles_on
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, vector_size
from rtkernels.runtime import Device, Implementation, Kernel, Launch

# A batch that fills the GPU with requests this short is even enough without stream-K (H100, 256 x
# 1024 keys: 358 us against 364).
MAX_UNSPLIT_KEY_TILES = 16
MAX_STEPS = 2**30
MAX_SHORT_ROWS = 32  # in a mixed batch, requests of so few rows go with the decodes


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
    # With two slabs, FP8 products would spill.
    tiles = tiles_on(device, problem, likely_rows, may_have_two_slabs=not multiplies_fp8)
    if multiplies_fp8:
        tiles = dataclasses.replace(tiles, multiplies_fp8=True, score_warps=1)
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
        SLABS=tiles.slabs,
        REFILLS_LATE=tiles.refills_late,
        SCORE_WARPS=tiles.score_warps,
        KEYS_ADJOIN=tiles.has_runs_in(problem),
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
