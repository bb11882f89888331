"""The portable kernel, with the stages that suit Hopper's shared memory."""

import dataclasses
import functools

from rtkernels.ops.attention import portable
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.attention.tiles import STAGE_BYTES, WARPS, Tiles
from rtkernels.ops.common.tiling import round_up
from rtkernels.runtime import HOPPER, Device, Implementation


def _for_full_waves(problem: Problem, tiles: Tiles, device: Device) -> Tiles:
    """An SM holds three decoding blocks of two full stages, or two of three.

    This takes whichever leaves fewer places idle in the last wave. That saves 2 us on an H100, with
    64 requests of 1024 keys between two products.
    """
    stage_bytes = tiles.keys * (problem.head_dim + problem.value_dim) * problem.k.dtype.itemsize
    if tiles.key_warps < WARPS or stage_bytes != STAGE_BYTES:
        return tiles
    blocks = problem.num_requests * problem.kv_heads
    two, three = (round_up(blocks, count * device.multiprocessors) for count in (2, 3))
    return dataclasses.replace(tiles, stages=3) if two < three else tiles


IMPLEMENTATION = Implementation(
    "mma.sync, staged for Hopper",
    functools.partial(portable.launches, for_even_decode=_for_full_waves),
    HOPPER,
)
