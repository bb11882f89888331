"""How a kernel learns the rows of a grouped GEMM (linear/groups.cuh)."""

import copy
import dataclasses

from rtkernels.runtime import DType, Spec

TILE_FIELDS = 4


@dataclasses.dataclass
class Groups:
    """Scratch for a list of tiles, and how the rows of x are found.

    Attributes:
        capacity: The most tiles that the list can have.
        tile_tokens: The most rows in a tile.
        group_tiles: The most tiles that all but a few groups have.
        band_tiles: How many tiles go along the features side by side, to share their matrix.
        sources: The row of x behind each row of the result, or None if it is the same row.
    """

    capacity: int
    tile_tokens: int
    group_tiles: int
    band_tiles: int
    sources: Spec | None

    def __post_init__(self) -> None:
        self.scratch = Spec(((self.capacity + 1) * TILE_FIELDS,), DType.int32)

    @property
    def gathers(self) -> bool:
        return self.sources is not None

    def in_order(self) -> "Groups":
        """The same list, for an x that has been gathered already."""
        groups = copy.copy(self)
        groups.sources = None
        return groups


def _list_params(groups: Groups | None) -> dict[str, object]:
    starts = dict(num_tiles=0, num_drawn=1, tiles=TILE_FIELDS)
    return {name: groups and groups.scratch.view((), (), start) for name, start in starts.items()}


def groups_params(groups: Groups | None) -> dict[str, object]:
    """A `Groups`, which a GEMM kernel reads."""
    return dict(_list_params(groups), sources=groups and groups.sources)


def tile_list_params(groups: Groups | None) -> dict[str, object]:
    """A `TileList` (moe/tile_list.cuh), which a kernel before the product writes."""
    capacity, tile_tokens = (groups.capacity, groups.tile_tokens) if groups else (0, 1)
    return dict(_list_params(groups), capacity=capacity, tile_tokens=tile_tokens)
