"""Lets a kernel that works row by row take arrays with any leading axes (common/row_grid.cuh)."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rtkernels.ops.common.ranges import MAX_INT32
from rtkernels.runtime import Spec
from rtkernels.runtime.spec import dense_strides

GRID_AXES = 3
MAX_ROWS = MAX_INT32


def row_grid(*arrays: Spec | None) -> tuple[dict[str, int], list[Spec | None]]:
    """A `RowGrid`, and each array as a view for it. The arrays share their leading axes."""
    given = [array for array in arrays if array is not None]
    axes = _merged_axes(given)
    if len(axes) > GRID_AXES:
        raise ValueError(
            f"{given[0].name} has {len(axes)} leading axes whose strides do not merge;"
            f" the limit is {GRID_AXES}"
        )
    axes += [(1, [0] * len(given))] * (GRID_AXES - len(axes))
    sizes = [size for size, _ in axes]
    if math.prod(sizes) > MAX_ROWS:
        raise ValueError(f"{given[0].name} has {math.prod(sizes)} rows; the limit is {MAX_ROWS}")
    views = (
        array.view([*sizes, array.shape[-1]], [*(s[i] for _, s in axes), array.strides[-1]])
        for i, array in enumerate(given)
    )
    grid = {"num_rows": math.prod(sizes), "middle_size": sizes[1], "inner_size": sizes[2]}
    return grid, [array and next(views) for array in arrays]


class ByRow(NamedTuple):
    """In params: an array with the leading axes of a kernel's rows, for a `Rows` field.

    With `counts`, it holds no data, and its strides fill a `RowCounter`.
    """

    array: Spec
    counts: bool = False


def row_counter(shape: Sequence[int], axes: Collection[int]) -> ByRow:
    """For a `RowCounter` that numbers the rows of an array of `shape` along these axes alone."""
    steps = dense_strides([size if axis in axes else 1 for axis, size in enumerate(shape)])
    strides = [step if axis in axes else 0 for axis, step in enumerate(steps)]
    return ByRow(Spec(shape, "int32", strides=strides), counts=True)


def lay_on_row_grid(params: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, Any]]:
    """A `RowGrid` that suits every `ByRow` among nested params, and the params to go with it."""
    arrays: list[Spec] = []
    _map_by_row(lambda leaf: arrays.append(leaf.array), params)
    grid, views = row_grid(*arrays)
    remaining = filter(None, views)

    def resolve(leaf: ByRow) -> object:
        view = next(remaining)
        return {"strides": view.strides[:GRID_AXES]} if leaf.counts else view

    return grid, _map_by_row(resolve, params)


def _map_by_row(function: Callable[[ByRow], object], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_by_row(function, field) for name, field in value.items()}
    return function(value) if isinstance(value, ByRow) else value


def _merged_axes(arrays: list[Spec]) -> list[tuple[int, list[int]]]:
    """The leading axes as (size, each array's stride), joined wherever all arrays allow it."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(arrays[0].shape[:-1]):
        if size == 1:
            continue
        strides = [array.strides[axis] for array in arrays]
        if axes and axes[-1][1] == [stride * size for stride in strides]:
            axes[-1] = axes[-1][0] * size, strides
        else:
            axes.append((size, strides))
    return axes
