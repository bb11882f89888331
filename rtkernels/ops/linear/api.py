"""The public matrix products (GEMM and GEMV), and their checks."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Protocol

from rtkernels.ops.activation import Activation, check_gate
from rtkernels.ops.common.cache_layout import layer_range
from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.quantized_argument import values_of
from rtkernels.ops.common.rows import row_grid
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.ops.linear import choice, operands
from rtkernels.ops.linear.problem import Config, Problem
from rtkernels.ops.norm import Rmsnorm
from rtkernels.ops.quant import ReorderedWeight, permute_launch
from rtkernels.runtime import FLOATS, A, Array, Device, DType, Launch, Op, Spec
from rtkernels.runtime.choosing import PLANNED_OP, setting


def linear(
    x: A | Quantized[A],
    weight: Array | Quantized,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    gated: bool = False,
    gate_limit: float | None = None,
    norm_weight: Array | None = None,
    norm_eps: float = 1e-6,
    residual: Array | None = None,
    out_dtype: object = None,
    batch_invariant: bool = False,
    constant_weight: bool = False,
    layer: Array | int | None = None,
    out: Array | None = None,
) -> A:
    """`activation(x @ weight.T + bias)`, summed in float32 and rounded once.

    Any sizes up to 2**29 and any alignment work; rows that are aligned to 16 bytes are fast.
    docs/linear.md lists the pairs of formats.

    Args:
        x: `[..., in_features]`; float16, bfloat16, or a `Quantized` with FP8, int8 or e2m1 codes.
        weight: `[out_features, in_features]`; in the dtype of `x`, or a `Quantized`.
        bias: `[out_features]`; float16, bfloat16 or float32.
        activation: None, one of those of `activation`, or if gated "clamped_swiglu".
        gated: The weight's rows are `[gate | up]`, and the result is `activation(gate) * up`,
            half as wide.
        gate_limit: First clamp `gate` to at most this, and `up` to within it on both sides, as
            DeepSeek V4 does. It takes the place of the 7 of "clamped_swiglu".
        norm_weight: `[in_features]`: multiply `rmsnorm(x, norm_weight, eps=norm_eps)` in place of
            `x`, which is then not a `Quantized`. With few rows that takes no kernel of its own.
        norm_eps: For that norm.
        residual: Takes the place of `out`, but the rounded result is added to what it holds.
        out_dtype: float16, bfloat16 or float32. By default that of `out`, or else that of `x`, or
            bfloat16 if `x` is quantized.
        batch_invariant: A row's bits do not depend on the other rows or on how many there are.
        constant_weight: A promise that no work still queued on the GPU writes the weight. It may
            then be read while earlier kernels run (PDL), which is quicker.
        layer: An int, or a device scalar that is clamped into range. It indexes one more leading
            axis of `weight` and `bias`, so that a loop over stacked layers copies none.

    Returns:
        `[..., out_features]`; or `residual`, which is updated in place.

    Example:
        >>> x, weight = xp.asarray([[1, 2]], "float16"), xp.asarray([[3, 4], [5, 6]], "float16")
        >>> rk.linear(x, weight)
        array([[11., 17.]], dtype=float16)
    """
    options = activation, gated, out_dtype, batch_invariant
    fused = residual, norm_weight, norm_eps, gate_limit
    return Linear.call(x, weight, bias, *options, out, constant_weight, *fused, layer)


def batched_linear(
    x: A | Quantized[A],
    weight: Array | Quantized,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    gated: bool = False,
    out_dtype: object = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> A:
    """`linear` with a matrix of its own for each head, of which there may be 65,535.

    Args:
        x: `[tokens, heads, in_features]`. For batch-major data, pass a transposed view.
        weight: `[heads, out_features, in_features]`.
        bias: `[heads, out_features]`.
        activation, gated, out_dtype, batch_invariant: As for `linear`.

    Returns:
        `[tokens, heads, out_features]`.

    Example:
        >>> weight = xp.asarray([[[1, 2]], [[3, 4]]], "float16")
        >>> rk.batched_linear(xp.ones((1, 2, 2), "float16"), weight)[0].T
        array([[3., 7.]], dtype=float16)
    """
    return BatchedLinear.call(x, weight, bias, activation, gated, out_dtype, batch_invariant, out)


class ProductOp(Protocol):
    """The arguments that all the products have."""

    @property
    def x(self) -> Spec | Quantized: ...
    @property
    def bias(self) -> Spec | None: ...
    @property
    def activation(self) -> Activation | None: ...
    @property
    def gated(self) -> bool: ...
    @property
    def gate_limit(self) -> float | None: ...
    @property
    def out_dtype(self) -> DType | None: ...
    @property
    def out(self) -> Spec | None: ...


def check_product(
    op: ProductOp,
    leading: Sequence[int],
    weight: Spec | Quantized,
    weight_shape: Sequence[int | str],
    name: str = "weight",
) -> Spec:
    """Check all but x, whose leading axes are given, and describe the result."""
    operands.check_pair(op.x, weight, name)
    *heads, features, _ = operands.check_weight(weight, weight_shape, name)
    if op.bias is not None:
        op.bias.require(FLOATS, (*heads, features))
    check_gate(op.activation, op.gated, op.gate_limit)
    if op.gated and features % 2:
        raise ValueError(f"{name} has {features} rows; [gate | up] needs an even number")
    outputs = features // 2 if op.gated else features
    return Spec.result((*leading, outputs), _result_dtype(op), op.out)


def _result_dtype(op: ProductOp) -> DType:
    if op.out_dtype not in (None, *FLOATS):
        raise TypeError(f"out_dtype is {op.out_dtype}; expected float16, bfloat16 or float32")
    default = op.x.dtype if isinstance(op.x, Spec) else DType.bfloat16
    return op.out_dtype or (op.out.require(FLOATS).dtype if op.out else default)


class Linear(Op):
    x: Spec | Quantized
    weight: Spec | Quantized
    bias: Spec | None
    activation: Activation | None
    gated: bool
    out_dtype: DType | None
    batch_invariant: bool
    out: Spec | None
    constant_weight: bool = False
    residual: Spec | None = None
    norm_weight: Spec | None = None
    norm_eps: float = 1e-6
    gate_limit: float | None = None
    layer: Spec | int | None = None

    def check(self) -> Spec:
        if self.residual is not None and self.out is not None:
            raise ValueError("residual and out are both given; expected at most one")
        *leading, depth = operands.check_x(self.x, (..., "in_features"))
        if norm := self._norm():
            norm.check()
        op = self if self.residual is None else dataclasses.replace(self, out=self.residual)
        layers = () if self.layer is None else ("layers",)
        result = check_product(op, leading, self.weight, (*layers, "out_features", depth))
        operands.checked_layer(self.layer, self.weight, "weight")
        return result

    def index_ranges(self) -> list[tuple[Spec, int, int]]:
        return layer_range(values_of(self.weight), self.layer)

    def _norm(self) -> Rmsnorm | None:
        if self.norm_weight is None:
            return None
        if not isinstance(self.x, Spec):
            raise TypeError("norm_weight is given, but x is a Quantized; expected an array")
        if not self.norm_eps >= 0:
            raise ValueError(f"norm_eps is {self.norm_eps}; expected a number that is not negative")
        return Rmsnorm(self.x, self.norm_weight, self.norm_eps, 0.0, None, None, None)

    def _as_batches(self, arrays: Sequence[Spec | None]) -> list[Spec | None]:
        """Arrays with the leading axes of x as `[batch, token, last axis]`."""
        _, views = row_grid(*arrays)
        sizes = next(view.shape for view in views if view)
        spare, batch, token = sorted(range(3), key=sizes.__getitem__)
        if sizes[spare] > 1:
            raise ValueError("x and out have 3 leading axes that do not merge; the limit is 2")
        return [view and view.permute(batch, token, -1) for view in views]

    def _problem(self, x: Spec | Quantized, y: Spec) -> Problem:
        *x_arrays, out = self._as_batches([*operands.x_arrays(x), y])
        assert out is not None
        if out.shape[1] > operands.MAX_SIZE:
            raise ValueError(f"x has {out.shape[1]} rows; the limit is {operands.MAX_SIZE}")
        return Problem(
            operands.x_operand(x, x_arrays),
            operands.weight_operand(self.weight),
            out,
            self.bias and with_leading_axes(self.bias, 2),
            self.activation,
            self.gated,
            self.batch_invariant,
            constant_weight=self.constant_weight and self.layer is None,
            accumulates=self.residual is not None,
            gate_limit=self.gate_limit,
            layer=operands.checked_layer(self.layer, self.weight, "weight"),
        )

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        earlier, problem, config = self.product(y, device)
        yield from earlier
        yield from config.launches(problem, device)

    def product(self, y: Spec, device: Device) -> tuple[list[Launch], Problem, Config]:
        """The launches that prepare x, what is then left to compute, and how."""
        x, norm, earlier = self.x, self._norm(), list[Launch]()
        problem = given = self._problem(x, y)
        if norm and choice.takes_norm(fused := self._with_norm(given), device):
            return [], fused, self._chosen(fused, device)
        if norm and problem.depth:
            x = norm.check()
            earlier += norm.plan(x, device)
            problem = self._problem(x, y)
        if isinstance(self.weight, ReorderedWeight) and isinstance(x, Spec):
            reordered = Spec((*x.shape[:-1], self.weight.order.shape[-1]), x.dtype)
            earlier.append(permute_launch(x, self.weight.order, reordered))
            problem = self._problem(reordered, y)
            return earlier, problem, self._chosen(problem, device)
        config = self._chosen(problem, device)
        if norm and choice.takes_norm_ahead(config, fused := self._with_norm(given, True), device):
            return [], fused, config
        return earlier, problem, config

    def _with_norm(self, problem: Problem, is_ahead: bool = False) -> Problem:
        return dataclasses.replace(
            problem, norm_weight=self.norm_weight, norm_eps=self.norm_eps, normalizes_ahead=is_ahead
        )

    def _chosen(self, problem: Problem, device: Device) -> Config:
        """Tuned under this op's name, also where it is a part of another."""
        with setting(PLANNED_OP, self._name):
            return choice.chosen(problem, device)


class BatchedLinear(Linear):
    def check(self) -> Spec:
        tokens, heads, depth = operands.check_x(self.x, ("tokens", "heads", "in_features"))
        return check_product(self, (tokens, heads), self.weight, (heads, "out_features", depth))

    def _as_batches(self, arrays: Sequence[Spec | None]) -> list[Spec | None]:
        return [array and array.permute(1, 0, 2) for array in arrays]
