"""Norms along the last axis."""

from collections.abc import Iterator
from typing import Any, Literal, TypedDict, Unpack, overload

from rtkernels.ops.common.formats import Format, Quantized
from rtkernels.ops.common.row_output import RowOutput
from rtkernels.ops.common.row_tiles import TileKernel
from rtkernels.ops.norm.declaration import Normalize
from rtkernels.ops.quant import as_quantized
from rtkernels.runtime import A, Array, Device, Launch, Op, Spec


class _Keywords(TypedDict, total=False):
    eps: float
    weight_offset: float
    input_bias: Array | None
    quant_scale: Array | float | None
    out: Array | Quantized | None


class _RmsKeywords(_Keywords, total=False):
    bias: Array | None


class _GroupKeywords(_RmsKeywords, total=False):
    group_size: int | None


# fmt: off
@overload
def rmsnorm(x: A, weight: Array = None, *, quant: None = None, return_rstd: Literal[False] = False,
    **options: Unpack[_GroupKeywords]) -> A: ...
@overload
def rmsnorm(x: A, weight: Array = None, *, quant: None = None, return_rstd: Literal[True],
    **options: Unpack[_GroupKeywords]) -> tuple[A, A]: ...
@overload
def rmsnorm(x: A, weight: Array = None, *, quant: Format, return_rstd: Literal[False] = False,
    **options: Unpack[_GroupKeywords]) -> Quantized[A]: ...
@overload
def rmsnorm(x: A, weight: Array = None, *, quant: Format, return_rstd: Literal[True],
    **options: Unpack[_GroupKeywords]) -> tuple[Quantized[A], A]: ...
@overload
def rmsnorm(x: Array, weight: Array = None, *, quant: Format | None = None, return_rstd: bool,
    **options: Unpack[_GroupKeywords]) -> Any: ...
# fmt: on
def rmsnorm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    bias: Array | None = None,
    input_bias: Array | None = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    return_rstd: bool = False,
    group_size: int | None = None,
    out: Array | Quantized | None = None,
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset)` along the last axis.

    A row's bits do not depend on the other rows or on how many there are.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        weight: `[width]`, in any of those dtypes. None leaves the whole factor out.
        eps: Added to the mean square.
        weight_offset: Added to the weight in float32. Gemma uses 1.
        bias: `[width]`, in the dtype of `weight`; added to the result.
        input_bias: `[width]`, in the dtype of `x`; added to it first.
        quant: A format to quantize the result to, as `quantize` would.
        quant_scale: The `scale` of `quantize`.
        return_rstd: Also give each row's `1 / sqrt(mean(x**2) + eps)`, as float32 `[...]`.
        group_size: As for `gated_norm`. Not with `input_bias`, `quant` or `return_rstd`.
        out: Where to write the result; may be `x`.

    Returns:
        An array like `x`, or with `quant` a `Quantized`. With `return_rstd`, a pair.

    Example:
        >>> rk.rmsnorm(xp.asarray([[3.0, -3.0]], "float32"), eps=0.0).round(3)
        array([[ 1., -1.]], dtype=float32)
    """
    if bias is None and input_bias is None and not return_rstd and group_size is None:
        y = Rmsnorm.call(x, weight, eps, weight_offset, quant, quant_scale, out)
        return y if quant is None else as_quantized(y, quant, out)
    shared = (x, weight, eps, weight_offset, quant, quant_scale, out)
    results = Normalize.call(
        *shared, bias=bias, input_bias=input_bias, return_rstd=return_rstd, group_size=group_size
    )
    y = _result(results, quant, out)
    return (y, results[-1]) if return_rstd else y


# fmt: off
@overload
def add_rmsnorm(x: A, residual: Array, weight: Array = None, *, quant: None = None,
    **options: Unpack[_RmsKeywords]) -> tuple[A, A]: ...
@overload
def add_rmsnorm(x: A, residual: Array, weight: Array = None, *, quant: Format,
    **options: Unpack[_RmsKeywords]) -> tuple[Quantized[A], A]: ...
# fmt: on
def add_rmsnorm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    bias: Array | None = None,
    input_bias: Array | None = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> tuple[Array, Array]:
    """`residual += x` in place, then `rmsnorm(residual)`, in one pass over memory.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        residual: Of the same shape, in any of those dtypes. The sum is rounded to that dtype before
            it is normalized.
        weight, eps, weight_offset, bias, quant, quant_scale: As for `rmsnorm`.
        input_bias: As for `rmsnorm`; the residual gets it too.
        out: Where to write the normalized rows; may be `x`.

    Returns:
        The normalized rows, and the updated residual.

    Example:
        >>> x, residual = xp.ones((1, 2), "float32"), xp.ones((1, 2), "float32")
        >>> y, residual = rk.add_rmsnorm(x, residual)
        >>> residual
        array([[2., 2.]], dtype=float32)
    """
    shared = (x, weight, eps, weight_offset, quant, quant_scale, out)
    if bias is None and input_bias is None:
        results = AddRmsnorm.call(*shared, residual)
        return results if quant is None else (as_quantized(results, quant, out), results[-1])
    results = Normalize.call(*shared, _required(residual, "residual"), "rms", bias, input_bias)
    return _result(results, quant, out), results[-2]


# fmt: off
@overload
def layernorm(x: A, weight: Array = None, bias: Array = None, *, quant: None = None,
    **options: Unpack[_Keywords]) -> A: ...
@overload
def layernorm(x: A, weight: Array = None, bias: Array = None, *, quant: Format,
    **options: Unpack[_Keywords]) -> Quantized[A]: ...
# fmt: on
def layernorm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    input_bias: Array | None = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * (weight + weight_offset) + bias` along the last axis.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        weight, bias, weight_offset, input_bias, quant, quant_scale: As for `rmsnorm`.
        eps: Added to the variance.
        out: Where to write the result; may be `x`.

    Returns:
        An array like `x`, or with `quant` a `Quantized`.

    Example:
        >>> rk.layernorm(xp.asarray([[2.0, 6.0]], "float32")).round(3)
        array([[-1.,  1.]], dtype=float32)
    """
    shared = (x, weight, eps, weight_offset, quant, quant_scale, out)
    results = Normalize.call(*shared, kind="layer", bias=bias, input_bias=input_bias)
    return _result(results, quant, out)


# fmt: off
@overload
def add_layernorm(x: A, residual: Array, weight: Array = None, bias: Array = None, *,
    quant: None = None, **options: Unpack[_Keywords]) -> tuple[A, A]: ...
@overload
def add_layernorm(x: A, residual: Array, weight: Array = None, bias: Array = None, *, quant: Format,
    **options: Unpack[_Keywords]) -> tuple[Quantized[A], A]: ...
# fmt: on
def add_layernorm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    input_bias: Array | None = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> tuple[Array, Array]:
    """`residual += x` in place, then `layernorm(residual)`, in one pass over memory.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        residual: Of the same shape, in any of those dtypes. The sum is rounded to that dtype before
            it is normalized.
        weight, bias, weight_offset, quant, quant_scale: As for `rmsnorm`.
        eps: Added to the variance.
        input_bias: As for `add_rmsnorm`.
        out: Where to write the normalized rows; may be `x`.

    Returns:
        The normalized rows, and the updated residual.

    Example:
        >>> x, residual = xp.asarray([[1.0, 5.0]], "float32"), xp.ones((1, 2), "float32")
        >>> y, residual = rk.add_layernorm(x, residual)
        >>> y.round(3).tolist(), residual.tolist()
        ([[-1.0, 1.0]], [[2.0, 6.0]])
    """
    shared = (x, weight, eps, weight_offset, quant, quant_scale, out)
    results = Normalize.call(*shared, _required(residual, "residual"), "layer", bias, input_bias)
    return _result(results, quant, out), results[-2]


def gated_norm(
    x: A,
    gate: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    kind: str = "rms",
    eps: float = 1e-6,
    group_size: int | None = None,
    activation: str = "silu",
    norm_before_gate: bool = True,
    out: Array | None = None,
) -> A:
    """`(norm(x) * weight + bias) * activation(gate)`, which ends a linear-attention layer.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        gate: Like `x`.
        weight, bias: As for `rmsnorm`.
        kind: The norm of `rmsnorm` ("rms"), `layernorm` ("layer") or `l2_normalize` ("l2").
        eps: As for that op.
        group_size: Normalize each run of so many channels by itself. It must divide `width`.
        activation: As for `activation`; models use "silu" and "sigmoid".
        norm_before_gate: If False, `norm(x * activation(gate)) * weight + bias`, as in Mamba-2.
        out: Where to write the result; may be `x` or `gate`.

    Returns:
        An array like `x`.

    Example:
        >>> x, gate = xp.asarray([[3.0, -3.0, 8.0, 8.0]], "float32"), xp.zeros((1, 4), "float32")
        >>> rk.gated_norm(x, gate, group_size=2, activation="sigmoid").round(3)
        array([[ 0.5, -0.5,  0.5,  0.5]], dtype=float32)
    """
    return Normalize.call(
        x,
        weight,
        eps,
        out=out,
        kind=kind,
        bias=bias,
        gate=_required(gate, "gate"),
        activation=activation,
        norm_before_gate=norm_before_gate,
        group_size=group_size,
    )[0]


def l2_normalize(x: A, *, eps: float = 1e-6, out: Array | None = None) -> A:
    """`x / sqrt(sum(x**2) + eps)` along the last axis.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        eps: Added to the sum of squares.
        out: Where to write the result; may be `x`.

    Returns:
        An array like `x`.

    Example:
        >>> rk.l2_normalize(xp.asarray([[3.0, 4.0]], "float32")).round(3)
        array([[0.6, 0.8]], dtype=float32)
    """
    return Normalize.call(x, eps=eps, out=out, kind="l2")[0]


def _required(array: Array, name: str) -> Array:
    if array is None:
        raise TypeError(f"{name} is None; expected an array")
    return array


def _result(results: tuple[Any, ...], quant: Format | None, out: Array) -> Array:
    return results[0] if quant is None else as_quantized(results, quant, out)


class Rmsnorm(Op):
    """A common case of `Normalize`. Each argument that it spares a call saves host time."""

    x: Spec
    weight: Spec | None
    eps: float
    weight_offset: float
    quant: Format | None
    quant_scale: Spec | float | None
    out: Spec | Quantized | None

    in_place = {"out": "x"}

    def check(self) -> Any:
        results = _in_full(self, None).check()
        return results[0] if self.quant is None else results[:-2]

    def plan(self, y: Any, device: Device) -> Iterator[Launch]:
        return _in_full(self, None).plan((*([y] if self.quant is None else y), None, None), device)


class AddRmsnorm(Op):
    """Likewise."""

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
        return _in_full(self, self.residual).check()[:-1]

    def plan(self, results: tuple[Any, ...], device: Device) -> Iterator[Launch]:
        return _in_full(self, self.residual).plan((*results, None), device)


def _in_full(op: Rmsnorm | AddRmsnorm, residual: Spec | None) -> Normalize:
    quantizing = (op.quant, op.quant_scale, op.out)
    return Normalize(op.x, op.weight, op.eps, op.weight_offset, *quantizing, residual)


def rmsnorm_kernel(
    op: Rmsnorm | AddRmsnorm, residual: Spec | None, output: RowOutput
) -> TileKernel:
    """For an op that launches the norm with another source of rows."""
    return _in_full(op, residual).kernel(output)
