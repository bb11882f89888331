"""Tells quant/blocks.cuh where the scale of each element lies."""

from collections.abc import Sequence
from typing import Any, Self

from rtkernels.ops.common.formats import WHOLE, Format, ScaleLayout
from rtkernels.ops.common.quantized_argument import STRIDED_LAYOUTS, block_grid, block_of
from rtkernels.ops.common.rows import ByRow, row_counter
from rtkernels.ops.common.views import by_first_axes
from rtkernels.runtime import Spec


def check_block(format: Format, shape: Sequence[int], name: str) -> None:
    """Of the leading axes, the kernels can divide only one; in a tiled layout, the rows."""
    *leading, _ = block_of(format, len(shape), name)
    free = 1 if format.scale_layout in STRIDED_LAYOUTS else 0
    if sum(size not in (1, WHOLE) for size in (leading if free else leading[:-1])) > free:
        raise ValueError(
            f"block is {format.block}; besides the last, only one size may be other than 1 or -1"
            + ("" if free else f", and in the {format.scale_layout} layout only the second last")
        )


class Blocks:
    """The blocks of an array of `shape`; `block` has an entry for each of its axes."""

    def __init__(self, shape: Sequence[int], block: Sequence[int], *, tiled: bool = False) -> None:
        self.shape = tuple(shape)
        *leading, width = block
        self.width = WHOLE if width >= shape[-1] else width
        self.is_row_local = all(size == 1 for size in leading)
        self._spanned = [axis for axis, size in enumerate(leading) if size == WHOLE]
        self._counted = [
            axis
            for axis, size in enumerate(leading)
            if size > 1 or (size == 1 and tiled and axis == len(leading) - 1)
        ]
        self._height = leading[self._counted[0]] if self._counted else 1

    @classmethod
    def of(cls, format: Format, shape: Sequence[int]) -> Self:
        tiled = format.scale_layout not in STRIDED_LAYOUTS
        return cls(shape, block_of(format, len(shape)), tiled=tiled)

    def constants(self) -> dict[str, Any]:
        return dict(BLOCK_WIDTH=max(self.width, 0), BLOCK_HEIGHT=self._height)

    def params(self) -> dict[str, Any]:
        return dict(
            counted=row_counter(self.shape, self._counted),
            spanned=row_counter(self.shape, self._spanned),
        )

    def per_block(self, grid: Spec | float | None) -> dict[str, Any]:
        """A `PerBlock`, from a number or from a view as `block_grid` gives."""
        if not isinstance(grid, Spec):
            return dict(rows=None, row_stride=0, column_stride=0, number=grid or 0.0)
        return self._strided(grid, grid.strides)

    def stored(self, array: Spec | None, format: Format, shape: Sequence[int]) -> dict[str, Any]:
        """A `PerBlock` for the scales or zeros of an array of `shape`, in the format's layout."""
        layout = format.scale_layout
        if array is None or layout in STRIDED_LAYOUTS:
            return self.per_block(array and block_grid(array, format, shape))
        if not array.is_dense:
            raise ValueError(f"{array.name} has strides {list(array.strides)}; it must be dense")
        leading = zip(array.shape, array.strides[: len(shape) - 2], strict=False)
        matrices = [stride if size > 1 else 0 for size, stride in leading]
        if layout == ScaleLayout.transposed_x4:
            return self._strided(array, [*matrices, 8 * 4, array.shape[-2] * 4])
        tile_rows = 128 if layout == ScaleLayout.swizzled_128x4 else 8
        return self._strided(array, [*matrices, tile_rows * array.shape[-1], tile_rows * 4])

    def _strided(self, array: Spec, strides: Sequence[int]) -> dict[str, Any]:
        direct = self._counted + self._spanned
        by_row = [0 if axis in direct else stride for axis, stride in enumerate(strides[:-1])]
        return dict(
            rows=ByRow(array.view((*self.shape[:-1], 1), (*by_row, 1))),
            row_stride=sum(strides[axis] for axis in self._counted),
            column_stride=strides[-1],
            number=0.0,
        )

    def per_leading_index(self, scale: Spec | float | None) -> dict[str, Any]:
        """A `PerBlock` that ignores the block, for a value per index of the first axes, if any."""
        if not isinstance(scale, Spec):
            return self.per_block(scale)
        return {**self.per_block(None), "rows": ByRow(by_first_axes(scale, self.shape))}
