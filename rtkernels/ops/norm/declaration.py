"""The declaration that all norms along a row share (norm/rmsnorm.cu)."""

import enum
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.activation import Activation, check_ungated
from rtkernels.ops.common.formats import Format, Quantized
from rtkernels.ops.common.row_output import RowOutput
from rtkernels.ops.common.row_tiles import TileKernel, check_width, whole_row_tiles
from rtkernels.ops.common.rows import ByRow
from rtkernels.ops.common.views import elements_as_rows
from rtkernels.ops.quant import check_result, plan_result
from rtkernels.runtime import FLOATS, Device, DType, Launch, Op, Spec

# A wider layer norm takes four loads a thread, so that more rows wait out its two sums at once. On
# an H100, 16384 x 8192 then took 10% less, and one such row 17% more.
NARROW_LAYER_WIDTH = 4096


class NormKind(enum.StrEnum):
    rms = "rms"
    layer = "layer"
    l2 = "l2"


class Gating(enum.Enum):
    """What the gate's activation multiplies."""

    none = enum.auto()
    input = enum.auto()
    output = enum.auto()


def check_factors(width: int, eps: float, weight_offset: float, *weights: Spec | None) -> None:
    """The weights that are given must share a dtype."""
    given = [weight for weight in weights if weight is not None]
    for weight in given:
        weight.require(FLOATS, (width,)).require(given[0].dtype)
    if weight_offset and not given:
        raise ValueError(f"weight_offset is {weight_offset}, but there is no weight to add it to")
    if not eps >= 0:
        raise ValueError(f"eps is {eps}; expected a number that is not negative")


class Normalize(Op):
    """Gives the result, or a quantized one's arrays, then the residual and the rows' rstd."""

    x: Spec
    weight: Spec | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    quant: Format | None = None
    quant_scale: Spec | float | None = None
    out: Spec | Quantized | None = None
    residual: Spec | None = None
    kind: NormKind = NormKind.rms
    bias: Spec | None = None
    input_bias: Spec | None = None
    return_rstd: bool = False
    gate: Spec | None = None
    activation: Activation = Activation.silu
    norm_before_gate: bool = True
    group_size: int | None = None

    in_place = {"out": "x", "residual": "x", "gate": "out"}

    def check(self) -> tuple[Spec | None, ...]:
        x = self.x
        width = x.require(FLOATS, (..., "width")).shape[-1]
        check_width("x", width)
        check_factors(width, self.eps, self.weight_offset, self.weight)
        check_ungated(self.activation)
        if self.bias is not None:
            self.bias.require(self.weight.dtype if self.weight else FLOATS, (width,))
        if self.input_bias is not None:
            self.input_bias.require(x.dtype, (width,))
        if self.residual is not None:
            self.residual.require(FLOATS, x.shape)
        if self.gate is not None:
            self.gate.require(x.dtype, x.shape)
        if self.group_size is not None and (self.group_size <= 0 or width % self.group_size):
            raise ValueError(f"group_size is {self.group_size}; expected a divisor of {width}")
        if self.group_size is not None and (self.quant or self.return_rstd or self.input_bias):
            raise ValueError("group_size is given; expected no quant, return_rstd or input_bias")
        if self.return_rstd and width == 0:
            raise ValueError("return_rstd is True, but the rows of x are empty")
        y = check_result(self, x.shape)
        rstd = Spec(x.shape[:-1], DType.float32) if self.return_rstd else None
        return *([y] if isinstance(y, Spec) else y), self.residual, rstd

    def plan(self, results: tuple[Any, ...], device: Device) -> Iterator[Launch]:
        y = self._in_groups(results[0]) if self.quant is None else results[:-2]
        shape = self._in_groups(self.x).shape
        return plan_result(self, shape, y, lambda output: self.kernel(output, results[-1]))

    def _in_groups(self, array: Spec) -> Spec:
        """With each group as a row of its own."""
        (*leading, width), (*strides, step) = array.shape, array.strides
        size = self.group_size or width
        if size == width:
            return array
        return array.view((*leading, width // size, size), (*strides, size * step, step))

    def _per_row(self, array: Spec | None) -> ByRow | Spec | None:
        if array is None:
            return None
        if array.ndim == self.x.ndim:
            return ByRow(self._in_groups(array))
        if self.group_size is None:
            return array
        repeated = array.view(self.x.shape, (*[0] * (self.x.ndim - 1), *array.strides))
        return ByRow(self._in_groups(repeated))

    def kernel(self, output: RowOutput, rstd: Spec | None = None) -> TileKernel:
        """The tiles do not depend on the number of rows, so neither does the order of a sum."""
        width = output.shape[-1]
        arrays = {name: getattr(self, name) for name in ("residual", "weight", "bias", "gate")}
        vector = output.vector_size(self.x, *arrays.values(), self.input_bias)
        is_wide_layer = self.kind is NormKind.layer and width > NARROW_LAYER_WIDTH
        tiles = whole_row_tiles(width, vector, 4 if is_wide_layer else 2)
        gating = Gating.output if self.norm_before_gate else Gating.input
        constants = dict(
            T=self.x.dtype,
            Residual=(self.residual or self.x).dtype,
            Weight=(self.weight or self.bias or self.x).dtype,
            CENTERS=self.kind is NormKind.layer,
            GATING=Gating.none if self.gate is None else gating,
            ACTIVATION=self.activation,
            ADD_RESIDUAL=self.residual is not None,
            HAS_INPUT_BIAS=self.input_bias is not None,
            HAS_WEIGHT=self.weight is not None,
            HAS_BIAS=self.bias is not None,
            HAS_MANY_TILES=width > tiles.width,
            KEEPS_RSTD=rstd is not None,
        )
        params = dict(
            {name: self._per_row(array) for name, array in arrays.items()},
            input=dict(rows=self._per_row(self.x)),
            input_bias=self.input_bias,
            rstd=rstd and ByRow(elements_as_rows(rstd)),
            count=1 if self.kind is NormKind.l2 else width,
            eps=self.eps,
            weight_offset=self.weight_offset,
        )
        return TileKernel("norm/rmsnorm.cu", tiles, constants, params, loops=True)
