"""The launches of latent attention on Hopper (mla_sm90.cu and mla_fp8_sm90.cu)."""

import dataclasses
from collections.abc import Iterator

from rtkernels.ops.attention import NO_SPLITS, Problem, Splits, portable
from rtkernels.ops.common import wgmma
from rtkernels.ops.common.tiling import VECTOR_BYTES, ceil_div, count_clusters
from rtkernels.ops.common.tma import has_map
from rtkernels.runtime import (
    HOPPER,
    Device,
    DType,
    Implementation,
    Kernel,
    Launch,
    Spec,
    TensorMap,
    of_sizes,
)

LATENT_DIMS, PE_DIMS = (256, 512), (0, 64)
TILE = 64  # rows, keys, and columns of a panel
BOX_KEYS = 16  # a producer warp's share of a tile

# What stream-K costs on an H100, in tiles of keys that a block could have done instead.
SECOND_PIECE_STEPS = 1.5
MERGE_LAUNCH_STEPS = 3  # with the search for shares
MERGE_STEPS = 1  # on top of a launch that finds nothing to merge
MERGE_ROW_STEPS = 1 / 8
# So many of the SMs use all of memory's bandwidth, with a 16-bit cache.
SATURATING_SHARE = 0.55
# Of a block with a whole tile or a fixed part of one. Past that, one long request among short ones
# would cost too much.
MAX_FIXED_STEPS = 32


@dataclasses.dataclass(frozen=True)
class Division:
    """How blocks divide the work, in the terms of block.cuh and schedule.cuh.

    Attributes:
        workers: How many share the keys by stream-K, or 0 if each takes a whole query tile.
    """

    row_peers: int = 1
    key_peers: int = 1
    workers: int = 0
    tile_parts: int = 1


def refusal(problem: Problem, device: Device) -> str | None:
    if not problem.is_plain:
        return "it has no scales per channel"
    if problem.value_dim not in LATENT_DIMS or problem.head_dim not in PE_DIMS:
        return "the latents are not 256 or 512 wide, with a rotary part of 64 or none"
    arrays = problem.q, problem.latent_q, problem.k, problem.v, problem.out
    if any(array.row_alignment != VECTOR_BYTES for array in filter(None, arrays)):
        return "rows are not aligned to 16 bytes"
    return None


@of_sizes
def choose_key_peers(query_tiles: int, key_tiles: int, itemsize: int, sms: int) -> int:
    """Blocks for each query tile, if that is likely to beat stream-K and its merge; or 0."""
    fitting = (n for n in (8, 4, 2, 1) if query_tiles <= count_clusters(n, sms))
    peers = next((n for n in fitting if n <= key_tiles), None)
    useful_sms = sms if itemsize == 1 else SATURATING_SHARE * sms
    shared_steps = query_tiles * key_tiles / useful_sms + MERGE_LAUNCH_STEPS
    if peers and ceil_div(key_tiles, peers) <= min(shared_steps, MAX_FIXED_STEPS):
        return peers
    return 0


def _uneven_steps(query_tiles: int, key_tiles: int, workers: int) -> float:
    return query_tiles * (key_tiles + 1) / workers + SECOND_PIECE_STEPS


@of_sizes
def favours_whole_tiles(query_tiles: int, key_tiles: int, rows: int, available: int) -> bool:
    """Whether idle workers in the last wave cost less than split tiles and their merge."""
    merge_steps = MERGE_STEPS + rows * MERGE_ROW_STEPS
    whole_steps = ceil_div(query_tiles, available) * (key_tiles + 1)
    return whole_steps <= _uneven_steps(query_tiles, key_tiles, available) + merge_steps


@of_sizes
def _count_tile_parts(query_tiles: int, key_tiles: int, rows: int, available: int) -> int:
    """How many workers each query tile is likely to have, with requests of one length."""
    parts = max(min(available // query_tiles, key_tiles), 1)
    is_even = ceil_div(key_tiles, parts) + 1 <= _uneven_steps(query_tiles, key_tiles, available)
    return parts if is_even else 1


@of_sizes
def _count_workers(query_tiles: int, key_tiles: int, rows: int, available: int) -> int:
    """Some stay idle if the work then divides evenly, and that saves more than it costs."""
    if min(available // query_tiles, key_tiles) > 1:
        parts = _count_tile_parts(query_tiles, key_tiles, rows, available)
        return query_tiles * parts if parts > 1 else available
    if favours_whole_tiles(query_tiles, key_tiles, rows, available):
        return ceil_div(query_tiles, ceil_div(query_tiles, available))
    return available


def choose_division(problem: Problem, sms: int) -> Division:
    def count_query_tiles(tile_rows: int) -> int:
        return max(ceil_div(problem.total_tokens * problem.group, tile_rows), problem.num_requests)

    rows = problem.likely_max_queries * problem.group
    row_peers = 2 if rows > TILE and _has_boxes(problem) else 1
    key_tiles = ceil_div(problem.likely_max_keys, TILE)
    is_too_long = portable.most_steps(problem, row_peers * TILE, TILE) >= portable.MAX_STEPS
    if problem.options.batch_invariant or key_tiles <= 1 or is_too_long:
        return Division(row_peers)
    itemsize = 1 if _has_codes(problem) else 2
    if key_peers := int(choose_key_peers(count_query_tiles(TILE), key_tiles, itemsize, sms)):
        return Division(key_peers=key_peers) if key_peers > 1 else Division(row_peers)
    work = count_query_tiles(row_peers * TILE), key_tiles, min(rows, TILE), sms // row_peers
    # Where codes widen, a block for each tile is 3 to 8% faster on an H100 than even shares.
    if _widens(problem) and key_tiles <= MAX_FIXED_STEPS and favours_whole_tiles(*work):
        return Division(row_peers)
    return Division(row_peers, workers=_count_workers(*work), tile_parts=_count_tile_parts(*work))


def launches(problem: Problem, device: Device) -> Iterator[Launch]:
    """Stream-K over all the keys and a merge, or else a cluster for each query tile."""
    division = choose_division(problem, device.multiprocessors)
    tile_rows, cluster = division.row_peers * TILE, division.row_peers * division.key_peers
    clusters = division.workers or portable.count_tile_numbers(problem, tile_rows)
    splits = Splits(problem, records=clusters, slots=2 * clusters, tile_rows=tile_rows)
    k_map, v_map = (
        _map_of(array) if _has_boxes(problem) else None for array in (problem.k, problem.v)
    )
    params = dict(
        k_map=k_map,
        v_map=v_map,
        problem=problem.params(),
        splits=splits.params if division.workers else NO_SPLITS,
        tile_parts=division.tile_parts,
    )
    yield Launch(
        _kernel(problem, division), grid=clusters * cluster, params=params, cluster=cluster
    )
    if division.workers:
        yield splits.merge()


def _map_of(array: Spec) -> TensorMap | None:
    box = 1, 1, BOX_KEYS, 1, TILE
    return TensorMap(array, box, swizzle_bytes=TILE * array.dtype.itemsize) if array.size else None


def _has_codes(problem: Problem) -> bool:
    return problem.v_scales is not None or problem.keys.has_packed_rows


def _keeps_codes(problem: Problem) -> bool:
    """Whether mla_fp8_sm90.cu takes it."""
    constants = problem.constants()
    is_e4m3 = constants["Query"] == constants["Cached"] == DType.float8_e4m3fn
    return is_e4m3 and not problem.has_key_scales


def _widens(problem: Problem) -> bool:
    return _has_codes(problem) and not _keeps_codes(problem)


def _has_boxes(problem: Problem) -> bool:
    is_direct = not _widens(problem) and problem.page_size % BOX_KEYS == 0
    return is_direct and has_map(problem.v) and (problem.head_dim == 0 or has_map(problem.k))


def _kernel(problem: Problem, division: Division) -> Kernel:
    keeps_codes, dtype = _keeps_codes(problem), problem.options.result_dtype
    if keeps_codes:
        file, warpgroups = "mla/sm90/mla_fp8_sm90.cu", 4
        forms = [wgmma.Form(TILE, each, each) for each in (DType.float8_e4m3fn, DType.float16)]
    else:
        file, warpgroups = "mla/sm90/mla_sm90.cu", 3
        forms = [wgmma.Form(n, dtype, dtype) for n in (TILE, problem.value_dim // 2)]
    return Kernel(
        file,
        THREADS=warpgroups * wgmma.WARPGROUP_SIZE,
        KEEPS_CODES=keeps_codes,
        headers=problem.headers | wgmma.headers(*forms),
        HAS_BOXES=_has_boxes(problem),
        SPLITS_KEYS=division.workers > 0,
        ROW_PEERS=division.row_peers,
        KEY_PEERS=division.key_peers,
        **problem.constants(),
    )


IMPLEMENTATION = Implementation("wgmma", launches, HOPPER, refusal)
