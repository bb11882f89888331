"""Gated activations."""

import enum
from collections.abc import Iterator

from rtkernels.ops.formats import Format, Quantized
from rtkernels.ops.quant.fusion import check_result, plan_result
from rtkernels.ops.quant.request import Results, as_quantized
from rtkernels.ops.row_output import RowOutput, check_valid_tokens, valid_tokens_params
from rtkernels.ops.row_tiles import TileKernel, check_width, spread_tiles, whole_row_tiles
from rtkernels.ops.rows import ByRow
from rtkernels.runtime import FLOATS, Array, Device, Launch, Op, Spec

THREAD_VECTORS = 1  # two were slower from 1 to 8,192 tokens on an H200


class Activation(enum.StrEnum):
    """What `activate<KIND>` of common/activation.cuh computes."""

    silu = "silu"
    gelu = "gelu"
    gelu_tanh = "gelu_tanh"
    clamped_swiglu = "clamped_swiglu"


def check_ungated(activation: Activation | None) -> None:
    if activation is Activation.clamped_swiglu:
        raise ValueError("activation is 'clamped_swiglu', which only a [gate | up] pair can take")


def gated_activation(
    x: Array,
    *,
    activation: str = "silu",
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    valid_tokens: Array | int | None = None,
    out: Array | Quantized | None = None,
) -> Array:
    """`activation(gate) * up`, where the last axis of `x` is `[gate | up]`.

    Args:
        x: `[..., 2 * width]`; float16, bfloat16 or float32.
        activation: "silu", "gelu" (exact, by erf), "gelu_tanh", or gpt-oss's "clamped_swiglu":
            `g * sigmoid(1.702 * g) * (clip(up, -7, 7) + 1)`, where `g = min(gate, 7)`.
        quant: A format to quantize the result to, as `quantize` would.
        quant_scale: The `scale` of `quantize`.
        valid_tokens: As for `quantize`. Rows of padding give zeros, or in `out` are left alone.
        out: Where to write the result.

    Returns:
        `[..., width]`, in the dtype of `x`, or with `quant` a `Quantized`.

    Example:
        >>> rk.gated_activation(xp.asarray([[0.0, 20.0, 5.0, 3.0]], "float32")).round(3)
        array([[ 0., 60.]], dtype=float32)
    """
    y = GatedActivation.call(x, activation, quant, quant_scale, valid_tokens, out)
    return y if quant is None else as_quantized(y, quant, out)


class GatedActivation(Op):
    x: Spec
    activation: Activation
    quant: Format | None
    quant_scale: Spec | float | None
    valid_tokens: Spec | int | None
    out: Spec | Quantized | None

    def check(self) -> Spec | Results:
        both = self.x.require(FLOATS, (..., "2 * width")).shape[-1]
        check_width("x", both)
        if both % 2:
            raise ValueError(f"x has rows of {both} elements; expected an even number")
        check_valid_tokens(self.valid_tokens, self.x)
        return check_result(self, self._shape())

    def _shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.x.shape[-1] // 2)

    def plan(self, result: Spec | Results, device: Device) -> Iterator[Launch]:
        return plan_result(self, self._shape(), result, self._kernel, self.valid_tokens)

    def _kernel(self, output: RowOutput) -> TileKernel:
        shape, vector = output.shape, output.vector_size(self.x)
        if output.needs_whole_rows:
            tiles = whole_row_tiles(shape[-1], vector)
        else:
            tiles = spread_tiles(shape[-1], vector, THREAD_VECTORS)
        constants = dict(
            T=self.x.dtype,
            ACTIVATION=self.activation,
            HAS_VALID_TOKENS=self.valid_tokens is not None,
        )
        valid = valid_tokens_params(self.valid_tokens, shape, keeps_padding=self.out is not None)
        params = dict(x=ByRow(self.x), valid=valid)
        return TileKernel("activation/gated_activation.cu", tiles, constants, params)
