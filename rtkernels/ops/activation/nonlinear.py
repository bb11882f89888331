"""Activations, plain and gated (SwiGLU, GeGLU)."""

import enum
from collections.abc import Iterator
from typing import Any, ClassVar, TypedDict, Unpack, overload

from rtkernels.ops.common.formats import Format, Quantized
from rtkernels.ops.common.row_output import RowOutput, check_valid_tokens, valid_tokens_params
from rtkernels.ops.common.row_tiles import TileKernel, check_width, spread_tiles, whole_row_tiles
from rtkernels.ops.common.rows import ByRow
from rtkernels.ops.quant import Results, as_quantized, check_result, plan_result
from rtkernels.runtime import ALL_FLOATS, FLOATS, INDICES, A, Array, Device, Launch, Op, Spec

THREAD_VECTORS = 1  # two were slower from 1 to 8,192 tokens on an H200
MASKED_THREAD_VECTORS = 4  # padding costs less; with half of the rows, two took 8% longer there


class Activation(enum.StrEnum):
    """What `activate<KIND>` of common/activation.cuh computes."""

    silu = "silu"
    gelu = "gelu"
    gelu_tanh = "gelu_tanh"
    clamped_swiglu = "clamped_swiglu"
    quick_gelu = "quick_gelu"
    sigmoid = "sigmoid"
    relu = "relu"
    leaky_relu = "leaky_relu"
    tanh = "tanh"
    relu2 = "relu2"


def check_ungated(activation: Activation | None) -> None:
    if activation is Activation.clamped_swiglu:
        raise ValueError("activation is 'clamped_swiglu', which only a [gate | up] pair can take")


def check_gate(activation: Activation | None, gated: bool, gate_limit: float | None) -> None:
    """The options of a product's epilogue."""
    if gated and activation is None:
        raise ValueError("gated is True, but there is no activation for the gate")
    if activation is Activation.clamped_swiglu and not gated:
        raise ValueError("activation is 'clamped_swiglu', which needs gated=True")
    if gate_limit is not None and not (gated and gate_limit > 0):
        raise ValueError(f"gate_limit is {gate_limit}; expected a positive number, and gated=True")


class _Keywords(TypedDict, total=False):
    activation: str
    bias: Array | None
    offsets: Array | None
    quant_scale: Array | float | None
    valid_tokens: Array | int | None
    out: Array | Quantized | None


class _GatedKeywords(_Keywords, total=False):
    swiglu: tuple[Array | float, Array | float, Array | float] | None


# fmt: off
@overload
def gated_activation(x: A, *, quant: None = None, **options: Unpack[_GatedKeywords]) -> A: ...
@overload
def gated_activation(x: A, *, quant: Format, **options: Unpack[_GatedKeywords]) -> Quantized[A]: ...
# fmt: on
def gated_activation(
    x: Array,
    *,
    activation: str = "silu",
    bias: Array | None = None,
    offsets: Array | None = None,
    swiglu: tuple[Array | float, Array | float, Array | float] | None = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    valid_tokens: Array | int | None = None,
    out: Array | Quantized | None = None,
) -> Any:
    """`activation(gate) * up`, where the last axis of `x` is `[gate | up]`.

    Args:
        x: `[..., 2 * width]`; float16, bfloat16 or float32.
        activation: As for `activation`, or gpt-oss's "clamped_swiglu":
            `g * sigmoid(1.702 * g) * (clip(up, -7, 7) + 1)`, where `g = min(gate, 7)`.
        bias: As for `activation`, with the width of `x`.
        offsets: As for `activation`.
        swiglu: `(alpha, beta, limit)` in place of that formula's 1.702, 1 and 7. Each is a number,
            or for a 2-D `x` an array of a float for each token.
        quant: A format to quantize the result to, as `quantize` would.
        quant_scale: The `scale` of `quantize`.
        valid_tokens: As for `quantize`. Rows of padding give zeros, or in `out` are left alone.

    Returns:
        `[..., width]`, in the dtype of `x`, or with `quant` a `Quantized`.

    Example:
        >>> rk.gated_activation(xp.asarray([[0.0, 20.0, 5.0, 3.0]], "float32")).round(3)
        array([[ 0., 60.]], dtype=float32)
    """
    y = GatedActivation.call(
        x, activation, bias, offsets, swiglu, quant, quant_scale, valid_tokens, out
    )
    return y if quant is None else as_quantized(y, quant, out)


# fmt: off
@overload
def activation(x: A, *, quant: None = None, **options: Unpack[_Keywords]) -> A: ...
@overload
def activation(x: A, *, quant: Format, **options: Unpack[_Keywords]) -> Quantized[A]: ...
# fmt: on
def activation(
    x: Array,
    *,
    activation: str = "silu",
    bias: Array | None = None,
    offsets: Array | None = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    valid_tokens: Array | int | None = None,
    out: Array | Quantized | None = None,
) -> Any:
    """`activation(x + bias)`, element by element.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        activation: "silu", "gelu" (exact, by erf), "gelu_tanh", "relu", "relu2" (its square),
            "leaky_relu" (whose slope below 0 is 0.01), "sigmoid", "tanh", or "quick_gelu", which is
            `x * sigmoid(1.702 * x)`.
        bias: `[width]` in the dtype of `x`, or with `offsets` `[experts, width]`.
        offsets: `[experts + 1]`, int32 or int64, for an `x` of `[rows, width]` that is sorted by
            expert: where each expert's rows start. Rows past the last entry take the last bias.
        quant, quant_scale, valid_tokens: As for `gated_activation`.
        out: Where to write the result; may be `x`.

    Returns:
        An array like `x`, or with `quant` a `Quantized`.

    Example:
        >>> rk.activation(xp.asarray([0.0, 20.0], "float32"), activation="quick_gelu").round(3)
        array([ 0., 20.], dtype=float32)
    """
    y = PlainActivation.call(
        x, activation, bias, offsets, None, quant, quant_scale, valid_tokens, out
    )
    return y if quant is None else as_quantized(y, quant, out)


class GatedActivation(Op):
    x: Spec
    activation: Activation
    bias: Spec | None
    offsets: Spec | None
    swiglu: tuple[Spec | float, Spec | float, Spec | float] | None
    quant: Format | None
    quant_scale: Spec | float | None
    valid_tokens: Spec | int | None
    out: Spec | Quantized | None

    is_gated: ClassVar[bool] = True

    def check(self) -> Spec | Results:
        width = self.x.require(FLOATS, (..., "2 * width" if self.is_gated else "width")).shape[-1]
        check_width("x", width)
        if not self.is_gated:
            check_ungated(self.activation)
        elif width % 2:
            raise ValueError(f"x has rows of {width} elements; expected an even number")
        self._check_bias(width)
        if self.swiglu is not None and self.activation != Activation.clamped_swiglu:
            raise ValueError(f"swiglu is given with {self.activation}; expected clamped_swiglu")
        for constant in self.swiglu or ():
            if isinstance(constant, Spec):
                tokens, _ = self.x.require(shape=("tokens", "2 * width")).shape
                constant.require(ALL_FLOATS, (tokens,))
        check_valid_tokens(self.valid_tokens, self.x)
        return check_result(self, self._shape())

    def _check_bias(self, width: int) -> None:
        if self.offsets is None:
            if self.bias is not None:
                self.bias.require(self.x.dtype, (width,))
            return
        if self.bias is None or self.bias.shape[:1] == (0,):
            raise ValueError(f"offsets is given, but bias is {self.bias}; expected one per expert")
        experts = self.bias.require(self.x.dtype, ("experts", width)).shape[0]
        self.offsets.require(INDICES, (experts + 1,))
        self.x.require(shape=("rows", width))

    def _shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.x.shape[-1] // 2) if self.is_gated else self.x.shape

    def plan(self, result: Spec | Results, device: Device) -> Iterator[Launch]:
        return plan_result(self, self._shape(), result, self._kernel, self.valid_tokens)

    def _kernel(self, output: RowOutput) -> TileKernel:
        shape, vector = output.shape, output.vector_size(self.x, self.bias)
        if output.needs_whole_rows:
            tiles = whole_row_tiles(shape[-1], vector)
        elif self.valid_tokens is not None:
            tiles = spread_tiles(shape[-1], vector, MASKED_THREAD_VECTORS)
        else:
            tiles = spread_tiles(shape[-1], vector, THREAD_VECTORS)
        constants = dict(
            T=self.x.dtype,
            ACTIVATION=self.activation,
            HAS_SWIGLU=self.swiglu is not None,
            IS_GATED=self.is_gated,
            HAS_BIAS=self.bias is not None,
            HAS_VALID_TOKENS=self.valid_tokens is not None,
        )
        valid = valid_tokens_params(self.valid_tokens, shape, keeps_padding=self.out is not None)
        experts = self.offsets.size - 1 if self.offsets else 1
        alpha, beta, limit = self.swiglu or (0.0, 0.0, 0.0)
        params = dict(
            x=ByRow(self.x),
            valid=valid,
            alpha=alpha,
            beta=beta,
            limit=limit,
            bias=self.bias,
            offsets=self.offsets,
            experts=experts,
        )
        return TileKernel("activation/gated_activation.cu", tiles, constants, params)


class PlainActivation(GatedActivation):
    in_place = {"out": "x"}
    is_gated = False
