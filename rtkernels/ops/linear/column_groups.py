"""Which columns of a checkpoint's weight share a scale, and where act-order ones are stored."""

from typing import NamedTuple

from rtkernels.ops.common.formats import WHOLE
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div
from rtkernels.ops.common.views import broadcast_to, elements_as_rows, with_leading_axes
from rtkernels.ops.linear.operands import MIN_GROUP, RUN
from rtkernels.runtime import Kernel, Launch, Spec

MAX_SORTED_GROUPS = 8192


def guess_group_size(columns: int, groups: int) -> int | None:
    """Equal groups, or a power of two with a partial last one. None if both fit, or neither.

    960 columns in 8 groups may be groups of 120 or of 128.
    """
    if groups <= 1:
        return columns if groups else None
    power = 1
    while power * groups < columns:
        power *= 2
    if columns % groups:
        return power if ceil_div(columns, power) == groups else None
    is_clear = power * groups == columns or ceil_div(columns, power) != groups
    return columns // groups if is_clear else None


def check_group_size(columns: int, groups: int, given: int | None, *, may_be_shard: bool) -> None:
    """A shard of an act-order weight has the scales of more groups than its columns would fill."""
    if given is None:
        if not (groups and may_be_shard) and guess_group_size(columns, groups) is None:
            raise ValueError(f"{groups} groups in {columns} in_features need a group_size")
        return
    if given != WHOLE and given < 1:
        raise ValueError(f"group_size is {given}; expected a positive size, or -1")
    filled = 1 if given == WHOLE else ceil_div(columns, given)
    if groups < filled or (groups > filled and (given == WHOLE or not may_be_shard)):
        raise ValueError(
            f"group_size is {given}, but there are scales for {groups} groups in {columns}"
            " in_features"
        )


class Runs(NamedTuple):
    """Stored columns: so many `runs` of `size`, each of which has one scale."""

    runs: int
    size: int

    @staticmethod
    def holding(columns: int, groups: int, largest_group: int | None) -> "Runs":
        """The fewest columns that hold any such groups, each padded to whole runs."""
        if groups == 1:
            return Runs(1, columns)
        short_runs = (columns + min(groups, columns) * (RUN - 1)) // RUN
        if largest_group is None or largest_group % MIN_GROUP:
            return Runs(short_runs, RUN)
        is_shorter = groups * largest_group <= short_runs * RUN
        return Runs(groups, largest_group) if is_shorter else Runs(short_runs, RUN)


def sort_launch(
    g_idx: Spec, groups: int, order: Spec, places: Spec, run_groups: Spec, unset_group_size: int
) -> Launch:
    """Fills `order`, `places` and `run_groups`, as linear/import/sort_columns.cu describes."""
    order, places, run_groups = (with_leading_axes(a, 2) for a in (order, places, run_groups))
    kernel = Kernel(
        "linear/import/sort_columns.cu",
        THREADS=WARP_SIZE,
        Index=g_idx.dtype,
        MAX_GROUPS=MAX_SORTED_GROUPS,
    )
    params = dict(
        g_idx=elements_as_rows(broadcast_to(g_idx, places.shape)),
        order=order,
        places=places,
        run_groups=run_groups,
        columns=places.shape[1],
        groups=groups,
        runs=run_groups.shape[1],
        run_size=order.shape[1] // run_groups.shape[1],
        unset_group_size=unset_group_size,
    )
    return Launch(kernel, grid=places.shape[0], params=params)
