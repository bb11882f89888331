"""A grouped GEMM on the kernels of `linear`: which tiles, and their launch."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.tiling import ceil_div, divisor, round_up
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.ops.linear import (
    Groups,
    Operand,
    Problem,
    code_mma,
    groups_params,
    occupancy,
    operands,
    portable,
    portable_choice,
    sm90,
)
from rtkernels.ops.moe.batched import Batched
from rtkernels.ops.moe.choices import Choices, choices_constants, choices_params
from rtkernels.ops.moe.sm90 import tiles as sm90_tiles
from rtkernels.runtime import Device, Implementation, Kernel, Launch, Ranking, Spec, of_sizes

REORDER_THREADS = 256
FEW_ROWS = 16
LONG_DEPTH = 2048
TALL_TILE = 128
MAX_BAND_TILES = 16


class Load(NamedTuple):
    """How many rows there are in all, in how many groups, and how many a group can have.

    The rows also fall into `other_groups`, which are not computed here.
    """

    rows: int
    groups: int
    most_rows: int
    other_groups: int = 0

    @property
    def all_groups(self) -> int:
        return max(self.groups + self.other_groups, 1)

    @property
    def is_routed(self) -> bool:
        """Whether a router has set the groups' sizes, so that few are whole tiles."""
        return self.most_rows < self.rows

    @property
    def full_group(self) -> int:
        return _full_group(self)

    def most_tiles(self, tile_tokens: int) -> int:
        """However the rows are dealt out: each group may end in a partial tile."""
        return max((self.rows + min(self.groups, self.rows) * (tile_tokens - 1)) // tile_tokens, 1)


@of_sizes
def _full_group(load: Load) -> int:
    """A size that few groups exceed if rows fall at random: two deviations above the mean."""
    mean = load.rows / load.all_groups
    return max(min(math.ceil(mean + 2 * math.sqrt(mean)), load.most_rows), 1)


@of_sizes
def _band_tiles(load: Load, tile_tokens: int) -> int:
    """A band that spans groups was 1% slower on an H100, with 128 groups of 256 rows."""
    return max(round(load.rows / load.all_groups / tile_tokens), 1)


def stacked_x(x: Spec | Quantized) -> Operand:
    """A checked x of two axes as one batch, or of three as it is."""
    arrays = [array and with_leading_axes(array, 3) for array in operands.x_arrays(x)]
    return operands.x_operand(x, arrays)


def _as_batched(problem: Problem, load: Load) -> Problem:
    """A product with a full group in each batch, for which `linear` can choose tiles."""
    out, tokens = problem.out, load.full_group
    if tokens > TALL_TILE:  # a few rows more then cost a short tile, and are not worth planning for
        tokens = round_up(ceil_div(load.rows, load.all_groups), TALL_TILE)
    shape = (max(min(load.groups, load.rows), 1), tokens, problem.outputs)
    return dataclasses.replace(problem, out=out.view(shape, out.strides))


def portable_tiles(batched: Batched, device: Device) -> portable.Tiles:
    """Unlike `linear` with few rows, a grouped product has many blocks, and often a short depth.

    On an H100 these were within 1% of the best of five to seven, in each product of Qwen3-30B-A3B
    (bfloat16 and int4) and of DeepSeek-V3 (FP8) at 64 tokens. In int4, `linear`'s were 8% slower.
    """
    problem = batched.problem
    if problem.tokens > FEW_ROWS or problem.batch_invariant:
        return portable_choice.configs(problem, device, may_split=False)[0]
    bits, depth_warps = problem.weight.plain_bits, 2 if problem.depth >= LONG_DEPTH else 1
    tiles = portable.Tiles(
        feature_warps=4 // depth_warps,
        token_warps=1,
        depth_warps=depth_warps,
        warp_features=16 if bits == 16 else 32,
        warp_tokens=round_up(problem.tokens, 8),
        warp_depth=128 if bits >= 8 else 256,
        stages=3 if bits == 16 else 2,
    )
    if tiles.count(problem) * problem.batches < device.multiprocessors and depth_warps > 1:
        # H200, one token of DeepSeek-V3 in FP8: 22 us for the layer, against 33 with those above.
        narrow = dict(feature_warps=1, depth_warps=4, warp_features=16, stages=4)
        tiles = dataclasses.replace(tiles, **narrow)
    tiles = portable_choice.fitted(tiles, problem)
    return occupancy.filling(tiles, problem, device) or tiles


RANKING: Ranking[Batched, portable.Tiles | sm90.Tiles] = Ranking(
    "grouped product",
    sm90_tiles.IMPLEMENTATION,
    *code_mma.implementations(
        lambda batched: batched.problem,
        lambda problem, device: [portable_tiles(Batched(problem, False), device)],
        lambda usable: usable[0],
    ),
    Implementation("mma.sync", portable_tiles),
)


def choose_tiles(
    problem: Problem, load: Load, device: Device, gathers: bool
) -> portable.Tiles | sm90.Tiles:
    return RANKING.plan(Batched(_as_batched(problem, load), gathers, load.is_routed), device)


class Product:
    """`problem.out` has all the groups' rows, and `problem.weight` a batch for each matrix.

    Attributes:
        groups: The list of tiles that an earlier kernel must write.
    """

    def __init__(
        self, problem: Problem, load: Load, device: Device, sources: Spec | None = None
    ) -> None:
        self.problem, self.load, self._device = problem, load, device
        tiles = self._tiles = choose_tiles(problem, load, device, sources is not None)
        tile_tokens = (
            tiles.tokens * tiles.token_peers
            if isinstance(tiles, sm90.Tiles)
            else tiles.block_tokens
        )
        self.groups = Groups(
            capacity=load.most_tiles(tile_tokens),
            tile_tokens=tile_tokens,
            group_tiles=ceil_div(load.full_group, tile_tokens),
            band_tiles=_band_tiles(load, tile_tokens),
            sources=sources,
        )

    def launches(self) -> Iterator[Launch]:
        problem, tiles, groups = self.problem, self._tiles, self.groups
        if not isinstance(tiles, sm90.Tiles):
            yield _portable_launch(problem, tiles, groups, groups.gathers)
            return
        if groups.gathers and sm90_tiles.gathers_ahead(tiles, problem):
            x = problem.x.values
            copy = Spec((1, problem.tokens, x.shape[-1]), x.dtype)
            yield sm90_tiles.gather_launch(x, copy, groups)
            problem, groups = dataclasses.replace(problem, x=Operand(copy)), groups.in_order()
        yield from tiles.launches(problem, self._device, groups)


def reorder_launch(
    x: Spec, order: Spec, y: Spec, groups: Groups, sources: Spec | None = None
) -> Launch:
    """Fills the listed rows of y from x, each in the `order` of its own matrix's columns."""
    arrays = dict(x=with_leading_axes(x, 3), order=order, y=with_leading_axes(y, 3))
    permutation = dict(arrays, x_width=x.shape[-1], y_width=y.shape[-1])
    return Launch(
        Kernel("moe/reorder_groups.cu", THREADS=REORDER_THREADS, T=x.dtype),
        grid=(groups.capacity, groups.tile_tokens),
        params=dict(permutation=permutation, groups=dict(groups_params(groups), sources=sources)),
    )


def launch_by_choice(
    problem: Problem, experts: Choices, device: Device, *, gathers: bool
) -> Launch:
    """A product without a list: row i is choice i. If it `gathers`, x has a row per token."""
    batched = Batched(_as_batched(problem, Load(problem.tokens, problem.tokens, 1)), gathers)
    tiles = portable_tiles(batched, device)
    return _portable_launch(problem, tiles, experts, gathers)


def _portable_launch(
    problem: Problem, tiles: portable.Tiles, rows: Groups | Choices, gathers: bool
) -> Launch:
    problem = tiles.as_taken(problem)
    groups, experts = (rows, None) if isinstance(rows, Groups) else (None, rows)
    row_tiles = groups.capacity if groups else problem.tokens
    band_height = min(groups.band_tiles, MAX_BAND_TILES) if groups else 1
    band_blocks = band_height * ceil_div(problem.features, tiles.block_features)
    kernel = Kernel(
        "moe/grouped_linear.cu",
        IS_SORTED=experts is None,
        GATHERS=gathers,
        **problem.constants() | tiles.constants(problem) | choices_constants(experts),
    )
    params = dict(
        problem=problem.params(),
        groups=groups_params(groups),
        experts=choices_params(experts),
        row_tiles=row_tiles,
        band_height=divisor(band_height),
        band_blocks=divisor(max(band_blocks, 1)),
    )
    return Launch(kernel, grid=ceil_div(row_tiles, band_height) * band_blocks, params=params)
