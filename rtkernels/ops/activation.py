"""Gated activations."""

import enum
from collections.abc import Iterator

from rtkernels.ops.rows import row_grid
from rtkernels.ops.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.runtime import FLOATS, Array, Device, Kernel, Launch, Op, Spec

MAX_WIDTH = 2**30
THREADS = 256


class Activation(enum.StrEnum):
    """What `activate<KIND>` of common/activation.cuh computes."""

    silu = "silu"
    gelu = "gelu"
    gelu_tanh = "gelu_tanh"


def gated_activation(x: Array, *, activation: str = "silu", out: Array | None = None) -> Array:
    """`activation(gate) * up`, where the last axis of `x` is `[gate | up]`.

    Args:
        x: `[..., 2 * width]`; float16, bfloat16 or float32.
        activation: "silu", "gelu" (exact, by erf) or "gelu_tanh".
        out: Where to write the result.

    Returns:
        `[..., width]`, in the dtype of `x`.

    Example:
        >>> rk.gated_activation(xp.asarray([[0.0, 20.0, 5.0, 3.0]], "float32")).round(3)
        array([[ 0., 60.]], dtype=float32)
    """
    return GatedActivation.call(x, activation, out)


class GatedActivation(Op):
    x: Spec
    activation: Activation
    out: Spec | None

    def check(self) -> Spec:
        *leading, both = self.x.require(FLOATS, (..., "2 * width")).shape
        if both % 2 or both > MAX_WIDTH:
            raise ValueError(
                f"x has rows of {both} elements; expected an even number, at most {MAX_WIDTH}"
            )
        return Spec.result((*leading, both // 2), self.x.dtype, self.out)

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        width = y.shape[-1]
        vector = vector_size(width, self.x, y)
        row_threads = min(next_power_of_2(width // vector), THREADS)
        threads = THREADS if row_threads <= WARP_SIZE else row_threads
        kernel = Kernel(
            "activation/gated_activation.cu",
            THREADS=threads,
            T=y.dtype,
            ACTIVATION=self.activation,
            ROW_THREADS=row_threads,
            VECTOR=vector,
            THREAD_VECTORS=1,
        )
        rows, (x_rows, y_rows) = row_grid(self.x, y)
        row_tiles = ceil_div(width, row_threads * vector)
        params = dict(x=x_rows, y=y_rows, rows=rows, width=width, row_tiles=row_tiles)
        blocks = ceil_div(rows["num_rows"], threads // row_threads) * row_tiles
        yield Launch(kernel, grid=blocks, params=params)
