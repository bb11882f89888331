"""Weights whose columns are stored in another order, as GPTQ's act-order needs."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.rows import row_grid
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import FLOATS, Array, Device, DType, Kernel, Launch, Op, Spec

THREADS = 256
MAX_ROW_BLOCKS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class ReorderedWeight(Quantized):
    """A weight with its columns sorted by group. `linear` gives the columns of x the same order.

    Attributes:
        order: int32; the true column of each stored one.
        places: Its inverse.
        kind: The class that the other fields belong to.
    """

    order: Array = dataclasses.field(kw_only=True)
    places: Array = dataclasses.field(kw_only=True)
    kind: type[Quantized] = dataclasses.field(kw_only=True)

    _static = ("format", "kind")  # type: ignore[assignment]

    @staticmethod
    def of(stored: Quantized, order: Array, places: Array) -> "ReorderedWeight":
        return ReorderedWeight(
            **_plain_fields(stored), order=order, places=places, kind=type(stored)
        )

    def stored(self) -> Quantized:
        return self.kind(**_plain_fields(self))


def _plain_fields(q: Quantized) -> dict[str, Any]:
    names = "values", "scales", "format", "zeros", "global_scale"
    return {name: getattr(q, name) for name in names}


class PermuteColumns(Op):
    x: Spec
    order: Spec
    out: Spec | None

    _makes_constants = True

    def check(self) -> Spec:
        (width,) = self.order.require(DType.int32, ("in_features",)).shape
        self.x.require(FLOATS, (..., width))
        return Spec.result(self.x.shape, self.x.dtype, self.out)

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        rows, (x_rows, y_rows) = row_grid(self.x, y)
        width = y.shape[-1]
        kernel = Kernel("quant/permute_columns.cu", THREADS=THREADS, T=y.dtype)
        params = dict(x=x_rows, order=self.order, y=y_rows, rows=rows, width=width)
        row_blocks = min(ceil_div(width, THREADS), MAX_ROW_BLOCKS)
        yield Launch(kernel, grid=(rows["num_rows"], row_blocks), params=params)
