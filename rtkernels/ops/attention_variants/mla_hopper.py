"""The launches of latent attention on Hopper (mla_hopper.cu)."""

from collections.abc import Iterator

from rtkernels.ops import wgmma
from rtkernels.ops.attention import hopper, portable
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.attention.splits import NO_SPLITS, Splits
from rtkernels.ops.tiling import VECTOR_BYTES, ceil_div
from rtkernels.runtime import Device, Kernel, Launch, TensorMap

LATENT_DIM, PE_DIM = 512, 64
TILE = 64  # rows, keys, and columns of a panel
BOX_KEYS = 16  # a producer warp's share of a tile
THREADS = 384

# Of the SMs, that must stay busy. Batch 64, 4096 keys, 128 heads on an H100: 131 us on 128 SMs, and
# 152 us on all 132, which splits every request.
MIN_SHARE = 0.95


def suits(problem: Problem) -> bool:
    arrays = problem.q, problem.latent_q, problem.k, problem.v, problem.out
    return (
        (problem.value_dim, problem.head_dim) == (LATENT_DIM, PE_DIM)
        and problem.k_scales is None
        and all(array.row_alignment == VECTOR_BYTES for array in filter(None, arrays))
    )


def choose_workers(query_tiles: int, key_tiles: int, available: int) -> int:
    """All that are available, or slightly fewer if requests of one length then need no splits."""
    even = ceil_div(query_tiles, ceil_div(query_tiles, available))
    return even if even >= MIN_SHARE * available else min(available, query_tiles * key_tiles)


def launches(problem: Problem, device: Device) -> Iterator[Launch]:
    """Equal shares of all the keys and a merge, or else a cluster for each query tile."""
    rows = problem.likely_max_queries * problem.group
    cluster = 2 if rows > TILE and _has_boxes(problem) else 1
    tile_rows = cluster * TILE
    tile_numbers = portable.count_tile_numbers(problem, tile_rows)
    most_steps = tile_numbers * (ceil_div(problem.keys.max_entries * problem.page_size, TILE) + 1)
    key_tiles = ceil_div(problem.likely_max_keys, TILE)
    if problem.options.batch_invariant or key_tiles <= 1 or most_steps >= portable.MAX_STEPS:
        yield _launch(problem, cluster, tile_numbers, None)
        return
    query_tiles = max(
        ceil_div(problem.total_tokens * problem.group, tile_rows), problem.num_requests
    )
    workers = choose_workers(query_tiles, key_tiles, device.multiprocessors // cluster)
    splits = Splits(problem, records=workers, slots=2 * workers, tile_rows=tile_rows)
    yield _launch(problem, cluster, workers, splits)
    yield splits.merge()


def _has_boxes(problem: Problem) -> bool:
    return problem.page_size % BOX_KEYS == 0 and all(map(hopper.has_map, (problem.k, problem.v)))


def _launch(problem: Problem, cluster: int, workers: int, splits: Splits | None) -> Launch:
    has_boxes = _has_boxes(problem)
    k_map, v_map = (
        TensorMap(array, (1, 1, BOX_KEYS, 1, TILE)) if has_boxes else None
        for array in (problem.k, problem.v)
    )
    dtype = problem.q.dtype
    kernel = Kernel(
        "attention_variants/mla_hopper.cu",
        THREADS=THREADS,
        headers=problem.headers
        | wgmma.headers(*(wgmma.Form(n, dtype, dtype) for n in (TILE, LATENT_DIM // 2))),
        SPLITS_KEYS=splits is not None,
        HAS_BOXES=has_boxes,
        CLUSTER=cluster,
        **problem.constants(),
    )
    params = dict(
        k_map=k_map,
        v_map=v_map,
        problem=problem.params(),
        splits=splits.params if splits else NO_SPLITS,
    )
    return Launch(kernel, grid=workers * cluster, params=params, cluster=cluster)
