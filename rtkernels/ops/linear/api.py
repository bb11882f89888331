"""The public products, and their checks."""

from collections.abc import Iterator

from rtkernels.ops.activation import Activation
from rtkernels.ops.linear import choice
from rtkernels.ops.linear.problem import Operand, Problem
from rtkernels.ops.rows import row_grid
from rtkernels.runtime import FLOATS, HALVES, Array, Device, DType, Launch, Op, Spec

MAX_SIZE = 2**30


def linear(
    x: Array,
    weight: Array,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    gated: bool = False,
    out_dtype: object = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """`activation(x @ weight.T + bias)`, summed in float32 and rounded once.

    Any sizes up to 2**30 and any alignment work; rows that are aligned to 16 bytes are fast.

    Args:
        x: `[..., in_features]`; float16 or bfloat16.
        weight: `[out_features, in_features]`, in the dtype of `x`.
        bias: `[out_features]`; float16, bfloat16 or float32.
        activation: "silu", "gelu", "gelu_tanh" or None.
        gated: The weight's rows are `[gate | up]`, and the result is `activation(gate) * up`,
            half as wide.
        out_dtype: float16, bfloat16 or float32. By default that of `out`, or else of `x`.
        batch_invariant: A row's bits do not depend on the other rows or on how many there are.
        out: Where to write the result.

    Returns:
        `[..., out_features]`.

    Example:
        >>> x, weight = xp.asarray([[1, 2]], "float16"), xp.asarray([[3, 4], [5, 6]], "float16")
        >>> rk.linear(x, weight)
        array([[11., 17.]], dtype=float16)
    """
    return Linear.call(x, weight, bias, activation, gated, out_dtype, batch_invariant, out)


class Linear(Op):
    x: Spec
    weight: Spec
    bias: Spec | None
    activation: Activation | None
    gated: bool
    out_dtype: DType | None
    batch_invariant: bool
    out: Spec | None

    def check(self) -> Spec:
        *leading, depth = self.x.require(HALVES, (..., "in_features")).shape
        features = self.weight.require(self.x.dtype, ("out_features", depth)).shape[0]
        if max(features, depth) > MAX_SIZE:
            raise ValueError(f"weight has shape {[features, depth]}; the limit is {MAX_SIZE} each")
        if self.bias is not None:
            self.bias.require(FLOATS, (features,))
        if self.gated and self.activation is None:
            raise ValueError("gated is True, but there is no activation for the gate")
        if self.gated and features % 2:
            raise ValueError(f"weight has {features} rows; [gate | up] needs an even number")
        if self.out_dtype not in (None, *FLOATS):
            raise TypeError(f"out_dtype is {self.out_dtype}; expected float16, bfloat16 or float32")
        dtype = self.out_dtype or (self.out or self.x).require(FLOATS).dtype
        return Spec.result((*leading, features // 2 if self.gated else features), dtype, self.out)

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        x, out = _as_batches(self.x, y)
        problem = Problem(
            Operand(x),
            Operand(_shared_by_batches(self.weight)),
            out,
            self.bias and _shared_by_batches(self.bias),
            self.activation,
            self.gated,
            self.batch_invariant,
        )
        return choice.configs(problem, device)[0].launches(problem, device)


def _shared_by_batches(array: Spec) -> Spec:
    return array.view((1, *array.shape), (0, *array.strides))


def _as_batches(*arrays: Spec) -> list[Spec]:
    """Arrays with the same leading axes as `[batch, token, last axis]`, with most in `token`."""
    views = [view for view in row_grid(*arrays)[1] if view]
    spare, batch, token = sorted(range(3), key=views[0].shape.__getitem__)
    if views[0].shape[spare] > 1:
        raise ValueError("x and out have 3 leading axes whose strides do not merge; the limit is 2")
    axes = batch, token, -1
    return [v.view([v.shape[a] for a in axes], [v.strides[a] for a in axes]) for v in views]
