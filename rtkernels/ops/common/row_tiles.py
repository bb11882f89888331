"""Tiles and launches of the kernels that are built on common/row_tile.cuh."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rtkernels.ops.common.rows import lay_on_row_grid
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2, round_up
from rtkernels.runtime import Kernel, Launch

MAX_WIDTH = 2**30

NARROW_BLOCK_THREADS = 128
SPREAD_BLOCK_THREADS = 256  # an H200 starts smaller blocks barely as fast as they finish
MAX_BLOCK_THREADS = 512
MAX_THREAD_VECTORS = 8


@dataclasses.dataclass(frozen=True)
class RowTiles:
    """How threads cover a row: each loads `thread_vectors` times `vector` elements of a tile."""

    row_threads: int
    thread_vectors: int
    vector: int

    @property
    def threads(self) -> int:
        return NARROW_BLOCK_THREADS if self.row_threads <= WARP_SIZE else self.row_threads

    @property
    def width(self) -> int:
        return self.row_threads * self.thread_vectors * self.vector


def whole_row_tiles(width: int, vector: int, thread_vectors: int = 2) -> RowTiles:
    """For a block to a row: so many loads a thread while threads last, then more."""
    row_vectors = width // vector
    row_threads = min(_threads_for(ceil_div(row_vectors, thread_vectors)), MAX_BLOCK_THREADS)
    return RowTiles(
        row_threads, min(ceil_div(row_vectors, row_threads), MAX_THREAD_VECTORS), vector
    )


def spread_tiles(width: int, vector: int, thread_vectors: int) -> RowTiles:
    """For a block to a tile: the fewest tiles that cover a row, of about equal size."""
    row_vectors = width // vector
    num_tiles = ceil_div(row_vectors, SPREAD_BLOCK_THREADS * thread_vectors)
    row_threads = _threads_for(ceil_div(row_vectors, num_tiles * thread_vectors))
    return RowTiles(row_threads, min(ceil_div(row_vectors, row_threads), thread_vectors), vector)


def _threads_for(wanted: int) -> int:
    return next_power_of_2(wanted) if wanted <= WARP_SIZE else round_up(wanted, WARP_SIZE)


@dataclasses.dataclass(frozen=True)
class TileKernel:
    """A kernel whose `Params` has a `TileGrid grid`. Any of its params may be `ByRow`.

    Attributes:
        loops: Whether a block goes through all tiles of its rows, instead of taking one.
        headers: As for `Kernel`.
    """

    file: str
    tiles: RowTiles
    constants: Mapping[str, Any]
    params: Mapping[str, Any]
    loops: bool = False
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def launch(self, shape: Sequence[int], headers: Mapping[str, str] | None = None) -> Launch:
        tiles, width = self.tiles, shape[-1]
        kernel = Kernel(
            self.file,
            THREADS=tiles.threads,
            headers={**self.headers, **(headers or {})},
            ROW_THREADS=tiles.row_threads,
            VECTOR=tiles.vector,
            THREAD_VECTORS=tiles.thread_vectors,
            IS_MATRIX=len(shape) <= 2,
            **self.constants,
        )
        rows, params = lay_on_row_grid(self.params)
        row_tiles = 1 if self.loops else ceil_div(width, tiles.width)
        params["grid"] = dict(rows=rows, width=width, row_tiles=row_tiles)
        row_blocks = ceil_div(rows["num_rows"], tiles.threads // tiles.row_threads)
        return Launch(kernel, grid=row_blocks * row_tiles, params=params)


def check_width(name: str, width: int) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"{name} has rows of {width} elements; the limit is {MAX_WIDTH}")
