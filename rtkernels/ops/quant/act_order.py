"""Weights whose columns are stored in another order, as GPTQ's act-order needs."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.rows import row_grid
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.common.views import broadcast_to
from rtkernels.runtime import FLOATS, Array, Bundle, Device, DType, Kernel, Launch, Op, Spec

THREADS = 256
MAX_ROW_BLOCKS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class ReorderedWeight(Quantized):
    """A weight with its columns sorted by group. The products give the columns of x the same order.

    Attributes:
        order: int32, a row for each matrix; the true column of each stored one, or -1 for padding.
        places: Its inverse.
        kind: The name of the class that the other fields belong to.
    """

    order: Array = dataclasses.field(kw_only=True)
    places: Array = dataclasses.field(kw_only=True)
    kind: str = dataclasses.field(kw_only=True)

    _static = ("format", "kind")  # type: ignore[assignment]

    @staticmethod
    def of(stored: Quantized, order: Array, places: Array) -> "ReorderedWeight":
        return ReorderedWeight(
            **_plain_fields(stored), order=order, places=places, kind=type(stored).__name__
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.places.shape[-1])

    def stored(self) -> Any:
        return Bundle._classes[self.kind](**_plain_fields(self))


def _plain_fields(q: Quantized) -> dict[str, Any]:
    names = "values", "scales", "format", "zeros", "global_scale"
    return {name: getattr(q, name) for name in names}


class PermuteColumns(Op):
    """`order` is one row, or a row for each matrix of x."""

    x: Spec
    order: Spec
    out: Spec | None

    _makes_constants = True

    def check(self) -> Spec:
        *leading, _ = self.x.require(FLOATS, (..., "width")).shape
        stack = leading[:-1] if self.order.ndim > 1 else ()
        width = self.order.require(DType.int32, (*stack, "in_features")).shape[-1]
        return Spec.result((*leading, width), self.x.dtype, self.out)

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        (*stack, width), (*strides, stride) = self.order.shape, self.order.strides
        order = self.order.view((*stack, 1, width), (*strides, 0, stride)) if stack else self.order
        yield permute_launch(self.x, order, y)


def permute_launch(x: Spec, order: Spec, y: Spec) -> Launch:
    """`order` is broadcast to the shape of y."""
    rows, (x_rows, orders, y_rows) = row_grid(x, broadcast_to(order, y.shape), y)
    kernel = Kernel("quant/permute_columns.cu", THREADS=THREADS, T=y.dtype)
    permutation = dict(x=x_rows, order=orders, y=y_rows, x_width=x.shape[-1], y_width=y.shape[-1])
    row_blocks = min(ceil_div(y.shape[-1], THREADS), MAX_ROW_BLOCKS)
    params = dict(permutation=permutation, rows=rows)
    return Launch(kernel, grid=(rows["num_rows"], row_blocks), params=params)
