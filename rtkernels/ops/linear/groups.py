"""How a core learns the rows of a grouped product (linear/groups.cuh)."""

import dataclasses

from rtkernels.runtime import Spec


@dataclasses.dataclass(frozen=True)
class Groups:
    """Scratch for a list of tiles, and how the rows of x are found.

    Attributes:
        tile_tokens: The most rows in a tile.
        group_tiles: How many tiles a typical group has.
        sources: The row of x behind each row of the result, or None if it is the same row.
    """

    tiles: Spec
    num_tiles: Spec
    tile_tokens: int
    group_tiles: int
    sources: Spec | None = None

    @property
    def capacity(self) -> int:
        return self.tiles.shape[0]


def groups_params(groups: Groups | None) -> dict[str, object]:
    """A `Groups`, which a core reads."""
    fields = ("tiles", "num_tiles", "sources")
    return {field: groups and getattr(groups, field) for field in fields}


def tile_list_params(groups: Groups | None) -> dict[str, object]:
    """A `TileList` (moe/tile_list.cuh), which the kernel before the product writes."""
    if groups is None:
        return dict(tiles=None, num_tiles=None, capacity=0, tile_tokens=1)
    fields = ("tiles", "num_tiles", "capacity", "tile_tokens")
    return {field: getattr(groups, field) for field in fields}
