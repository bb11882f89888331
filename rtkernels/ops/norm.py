"""RMS normalization."""

import functools
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.formats import Format, Quantized
from rtkernels.ops.quant.fusion import check_result, plan_result
from rtkernels.ops.quant.request import Results, as_quantized
from rtkernels.ops.row_output import RowOutput
from rtkernels.ops.row_tiles import TileKernel, check_width, whole_row_tiles
from rtkernels.ops.rows import ByRow
from rtkernels.runtime import FLOATS, Array, Device, Launch, Op, Spec


def rmsnorm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset)` along the last axis.

    A row's bits do not depend on the other rows or on how many there are.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        weight: `[width]`, in any of those dtypes. None leaves the whole factor out.
        eps: Added to the mean square.
        weight_offset: Added to the weight in float32. Gemma uses 1.
        quant: A format to quantize the result to, as `quantize` would.
        quant_scale: The `scale` of `quantize`.
        out: Where to write the result; may be `x`.

    Returns:
        An array like `x`, or with `quant` a `Quantized`.

    Example:
        >>> rk.rmsnorm(xp.asarray([[3.0, -3.0]], "float32"), eps=0.0).round(3)
        array([[ 1., -1.]], dtype=float32)
    """
    y = Rmsnorm.call(x, weight, eps, weight_offset, quant, quant_scale, out)
    return y if quant is None else as_quantized(y, quant, out)


def add_rmsnorm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> tuple[Array, Array]:
    """`residual += x` in place, then `rmsnorm(residual)`, in one pass over memory.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        residual: Like `x`. The sum is rounded to its dtype before it is normalized.
        weight: As for `rmsnorm`.
        eps: As for `rmsnorm`.
        weight_offset: As for `rmsnorm`.
        quant: As for `rmsnorm`.
        quant_scale: As for `rmsnorm`.
        out: Where to write the normalized rows; may be `x`.

    Returns:
        The normalized rows, and the updated residual.

    Example:
        >>> x, residual = xp.ones((1, 2), "float32"), xp.ones((1, 2), "float32")
        >>> y, residual = rk.add_rmsnorm(x, residual)
        >>> residual
        array([[2., 2.]], dtype=float32)
    """
    results = AddRmsnorm.call(x, weight, eps, weight_offset, quant, quant_scale, out, residual)
    return results if quant is None else (as_quantized(results, quant, out), results[-1])


class Rmsnorm(Op):
    x: Spec
    weight: Spec | None
    eps: float
    weight_offset: float
    quant: Format | None
    quant_scale: Spec | float | None
    out: Spec | Quantized | None

    in_place = {"out": "x"}

    def check(self) -> Spec | Results:
        return _check(self)

    def plan(self, y: Spec | Results, device: Device) -> Iterator[Launch]:
        return plan_result(self, self.x.shape, y, functools.partial(rmsnorm_kernel, self, None))


class AddRmsnorm(Op):
    x: Spec
    weight: Spec | None
    eps: float
    weight_offset: float
    quant: Format | None
    quant_scale: Spec | float | None
    out: Spec | Quantized | None
    residual: Spec

    in_place = {"out": "x", "residual": "x"}

    def check(self) -> tuple[Spec | None, ...]:
        y, residual = _check(self), self.residual.require(self.x.dtype, self.x.shape)
        return (y, residual) if isinstance(y, Spec) else (*y, residual)

    def plan(self, results: tuple[Any, ...], device: Device) -> Iterator[Launch]:
        y = results[0] if self.quant is None else results[:-1]
        return plan_result(
            self, self.x.shape, y, functools.partial(rmsnorm_kernel, self, self.residual)
        )


def check_factors(width: int, eps: float, weight_offset: float, *weights: Spec | None) -> None:
    """The weights that are given must share a dtype."""
    given = [weight for weight in weights if weight is not None]
    for weight in given:
        weight.require(FLOATS, (width,)).require(given[0].dtype)
    if weight_offset and not given:
        raise ValueError(f"weight_offset is {weight_offset}, but there is no weight to add it to")
    if not eps >= 0:
        raise ValueError(f"eps is {eps}; expected a number that is not negative")


def _check(op: Rmsnorm | AddRmsnorm) -> Spec | Results:
    width = op.x.require(FLOATS, (..., "width")).shape[-1]
    check_width("x", width)
    check_factors(width, op.eps, op.weight_offset, op.weight)
    return check_result(op, op.x.shape)


def rmsnorm_kernel(
    op: Rmsnorm | AddRmsnorm, residual: Spec | None, output: RowOutput
) -> TileKernel:
    """The tiles do not depend on the number of rows, so neither does the order of a row's sum."""
    width = op.x.shape[-1]
    tiles = whole_row_tiles(width, output.vector_size(op.x, residual, op.weight))
    constants = dict(
        T=op.x.dtype,
        Weight=(op.weight or op.x).dtype,
        HAS_WEIGHT=op.weight is not None,
        ADD_RESIDUAL=residual is not None,
        HAS_MANY_TILES=width > tiles.width,
    )
    params = dict(
        input=dict(rows=ByRow(op.x)),
        residual=residual and ByRow(residual),
        weight=op.weight,
        eps=op.eps,
        weight_offset=op.weight_offset,
    )
    return TileKernel("norm/rmsnorm.cu", tiles, constants, params, loops=True)
