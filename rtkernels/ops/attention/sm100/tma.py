"""Prefill by the portable kernel's warps, fed by TMA (attention/sm100/attention_tma.cu)."""

from collections.abc import Iterator

from rtkernels.ops.attention import fp8_scores, portable
from rtkernels.ops.attention.portable import FRAGMENT, LINE_BYTES, MAX_WARP_KEYS, Tiles
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.common.tma import has_map
from rtkernels.runtime import Device, Feature, Implementation, Launch, Spec, TensorMap

WARPS = 8
BOX_KEYS = MAX_WARP_KEYS // WARPS
STAGES = 4, 3, 2
ALIGNMENT_BYTES = 2048  # ahead of the stages, and for the barriers


def _tiles(problem: Problem, device: Device) -> Tiles | None:
    """With the most stages that fit."""
    fp8 = Feature.fp8_mma in device.features and not fp8_scores.refusal(problem, device)
    for stages in STAGES:
        tiles = Tiles(WARPS, 1, 1, MAX_WARP_KEYS, stages, 1, multiplies_fp8=fp8, uses_tma=True)
        if portable.shared_bytes(problem, tiles) + ALIGNMENT_BYTES <= device.shared_bytes:
            return tiles
    return None


def refusal(problem: Problem, device: Device) -> str | None:
    if Feature.wgmma in device.features:
        return "Hopper has a core of its own"
    if not problem.is_plain or problem.has_key_scales or problem.options.batch_invariant:
        return "it has no rotation, 4-bit codes, scales per key or channel, or batch_invariant"
    if problem.keys.run_starts or (problem.is_paged and problem.page_size % BOX_KEYS):
        return "a page is no multiple of 8 keys"
    if not (has_map(problem.k) and has_map(problem.v)):
        return "TMA needs rows that are aligned to 16 bytes"
    rows, all_rows = (
        problem.likely_max_queries * problem.group,
        problem.total_tokens * problem.heads,
    )
    if rows < WARPS * FRAGMENT or all_rows < WARPS * FRAGMENT * device.multiprocessors:
        return "tiles of 128 rows would not fill the GPU"
    if problem.value_dim > portable.MAX_WARP_COLUMNS or _tiles(problem, device) is None:
        return "the heads are too large for two stages"
    return None


def _boxes(array: Spec) -> TensorMap:
    return TensorMap(array, (1, 1, BOX_KEYS, 1, LINE_BYTES // array.dtype.itemsize))


def launches(problem: Problem, device: Device) -> Iterator[Launch]:
    """The short requests of a mixed batch go to the portable kernel."""
    *short, (long, _) = portable.passes(problem)
    for served, rows in short:
        yield from portable.serve(problem, device, served, rows)
    tiles = _tiles(problem, device)
    assert tiles is not None
    yield Launch(
        portable.kernel("attention/sm100/attention_tma.cu", problem, tiles),
        grid=portable.count_tile_numbers(problem, tiles.rows) * problem.kv_heads,
        params=dict(portable.params(problem, long), k=_boxes(problem.k), v=_boxes(problem.v)),
    )


IMPLEMENTATION = Implementation(
    "mma.sync fed by TMA", launches, Feature.tma, refusal, trial=fp8_scores.kind
)
