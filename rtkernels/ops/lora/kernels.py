"""The launches of `add_lora`: a shrink and an expand, each with a kernel for few rows and many."""

import math
from typing import Any, NamedTuple

from rtkernels.ops.common.run_product import (
    RUN,
    RUN_ROWS,
    RUN_STEP,
    STAGE_PADDING,
    room_for_stages,
)
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.runtime import Device, Kernel, Launch, Spec

TILE_ROWS = WARP_SIZE  # as in lora/adapters.cuh
TILE_RUNS = TILE_ROWS // RUN_ROWS
MAX_PARTS = 8  # as in lora/expand.cuh
SHORT_RANK = RUN_STEP // 2  # up to which the expand takes half a step

# On an H200, 512 rows take the kernels for few 31 to 34 us. Those for many take 17 us if the rows
# are two prompts, but 68 us if their adapter changes at every row.
FEW_ROWS = 512
SHRINK_WARPS, EXPAND_WARPS = 8, 4
MAX_STAGES = 4
EXPAND_TILES = 8  # of 8 columns, that a warp takes
ROW_WARPS = 2  # of an expand of many rows; 4 took 19% longer on an H200


class Problem(NamedTuple):
    """`a` and `b` have an axis of experts. `adapters` are the fields of `Adapters`."""

    y: Spec
    x: Spec
    a: Spec
    b: Spec
    low: Spec
    scales: Spec | float
    widths: tuple[int, ...]
    adapters: dict[str, object]

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.x.shape[0], TILE_ROWS)

    @property
    def max_rank(self) -> int:
        return self.b.shape[-1]

    def launches(self, device: Device) -> tuple[Launch, Launch]:
        if self.x.shape[0] > FEW_ROWS:
            return self._shrink_tiles(device), self._expand_tiles()
        return self._shrink_few(), self._expand_few()

    def _turns(self, most: int, least: int = 1) -> int:
        """Among how many blocks a tile's groups are shared out."""
        return min(next_power_of_2(max(math.prod(self.b.shape[:2]), least)), most)

    def _few_turns(self) -> int:
        """A group has one run there, so even one matrix may need several."""
        rows = self.x.shape[0]
        return self._turns(RUN_ROWS if rows <= RUN_ROWS else TILE_ROWS, least=TILE_RUNS)

    def _shrink_few(self) -> Launch:
        return self._shrink("lora_shrink", 1, self._few_turns(), ROW_RUNS=1)

    def _shrink_tiles(self, device: Device) -> Launch:
        """As wide as still fills half of the card, and leaves room for two stages."""

        def count_stages(tiles: int) -> int:
            x_bytes, a_bytes = (
                SHRINK_WARPS * RUN_STEP * each.dtype.itemsize + STAGE_PADDING
                for each in (self.x, self.a)
            )
            return room_for_stages(device) // (TILE_ROWS * x_bytes + tiles * RUN_ROWS * a_bytes)

        def count_blocks(tiles: int) -> int:
            return self.row_tiles * len(self.widths) * ceil_div(self.max_rank, tiles * RUN_ROWS)

        sms = device.multiprocessors
        tiles = min(next_power_of_2(ceil_div(self.max_rank, RUN_ROWS)), SHRINK_WARPS)
        while tiles > 2 and (count_stages(tiles) < 2 or 2 * count_blocks(tiles) < sms):
            tiles //= 2
        stages = min(count_stages(tiles), MAX_STAGES)
        turns = self._turns(4 if count_blocks(tiles) <= sms // 2 else 2)  # most find no group
        return self._shrink("lora_shrink_tiles", tiles, turns, ROW_RUNS=TILE_RUNS, STAGES=stages)

    def _shrink(self, name: str, tiles: int, turns: int, **constants: int) -> Launch:
        depth, part_blocks = self.x.shape[1], ceil_div(self.max_rank, tiles * RUN_ROWS)
        piece = vector_size(depth, self.x, self.a)
        kernel = self._kernel(name, SHRINK_WARPS, tiles, PIECE=piece, DEPTH_RUN=RUN, **constants)
        params = dict(x=self.x, a=self.a, low=self.low, depth=depth, part_blocks=part_blocks)
        grid = self.row_tiles, len(self.widths) * part_blocks, turns
        return Launch(kernel, grid=grid, params=dict(params, adapters=self.adapters))

    def _expand_few(self) -> Launch:
        tiles = 2 * EXPAND_TILES if self.max_rank <= SHORT_RANK else EXPAND_TILES
        constants = dict(self._expand_constants(), ROW_RUNS=1, B_STRIDE=self.b.strides[2])
        params = self._expand_params(tiles * RUN_ROWS)
        return Launch(
            self._kernel("lora_expand", EXPAND_WARPS, tiles, **constants),
            grid=(self.row_tiles, ceil_div(params["stretches"], EXPAND_WARPS), self._few_turns()),
            params=params,
        )

    def _expand_tiles(self) -> Launch:
        constants = dict(self._expand_constants(), ROW_RUNS=TILE_RUNS, ROW_WARPS=ROW_WARPS)
        params = self._expand_params(EXPAND_WARPS // ROW_WARPS * EXPAND_TILES * RUN_ROWS)
        blocks = ceil_div(self.row_tiles, ROW_WARPS) * params["stretches"]
        return Launch(
            self._kernel("lora_expand_tiles", EXPAND_WARPS, EXPAND_TILES, **constants),
            grid=blocks,
            params=params,
        )

    def _expand_constants(self) -> dict[str, Any]:
        return dict(
            PIECE=vector_size(self.max_rank, self.low, self.b),
            Y_PIECE=vector_size(math.gcd(*self.widths), self.y),
            DEPTH_RUN=RUN // 2 if self.max_rank <= SHORT_RANK else RUN,
            HAS_RANKS=isinstance(self.adapters["ranks"], Spec),
        )

    def _expand_params(self, stretch: int) -> dict[str, Any]:
        return dict(
            adapters=self.adapters,
            low=self.low,
            b=self.b,
            scales=self.scales,
            y=self.y,
            widths=[*self.widths, *[0] * (MAX_PARTS - len(self.widths))],
            stretches=sum(ceil_div(width, stretch) for width in self.widths),
        )

    def _kernel(self, name: str, warps: int, tiles: int, **constants: Any) -> Kernel:
        return Kernel(
            f"lora/{name}.cu",
            THREADS=warps * WARP_SIZE,
            T=self.x.dtype,
            Weight=self.b.dtype,
            FEATURE_TILES=tiles,
            HAS_EXPERTS=self.adapters["offsets"] is not None,
            **constants,
        )
