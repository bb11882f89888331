"""The Walsh-Hadamard transform, which spreads outliers over a row before it is quantized."""

from collections.abc import Iterator
from typing import Any, TypedDict, Unpack, overload

from rtkernels.ops.common.formats import Format, Quantized
from rtkernels.ops.common.row_output import RowOutput
from rtkernels.ops.common.row_tiles import MAX_BLOCK_THREADS, RowTiles, TileKernel, check_width
from rtkernels.ops.common.rows import ByRow
from rtkernels.ops.common.tiling import WARP_SIZE, next_power_of_2
from rtkernels.ops.quant.fusion import check_result, plan_result
from rtkernels.ops.quant.request import Results, as_quantized
from rtkernels.runtime import FLOATS, A, Array, Device, Launch, Op, Spec

MAX_THREAD_ELEMENTS = 64
MAX_SIZE = MAX_BLOCK_THREADS * MAX_THREAD_ELEMENTS


class _Keywords(TypedDict, total=False):
    size: int | None
    scale: float | None
    quant_scale: Array | float | None
    out: Array | Quantized | None


# fmt: off
@overload
def hadamard_transform(x: A, *, quant: None = None, **options: Unpack[_Keywords]) -> A: ...
@overload
def hadamard_transform(x: A, *, quant: Format, **options: Unpack[_Keywords]) -> Quantized[A]: ...
# fmt: on
def hadamard_transform(
    x: Array,
    *,
    size: int | None = None,
    scale: float | None = None,
    quant: Format | None = None,
    quant_scale: Array | float | None = None,
    out: Array | Quantized | None = None,
) -> Any:
    """Multiply each run of `size` elements of the last axis by Sylvester's Hadamard matrix.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32. Sums are in float32.
        size: A power of two, at most 32,768, that divides `width`. By default it is `width`.
        scale: Multiplies the matrix of ones and minus ones. The default, `size ** -0.5`, makes the
            transform a rotation and its own inverse.
        quant: A format to quantize the result to, as `quantize` would.
        quant_scale: The `scale` of `quantize`.
        out: Where to write the result; may be `x`.

    Returns:
        An array like `x`, or with `quant` a `Quantized`.

    Example:
        >>> rk.hadamard_transform(xp.asarray([1.0, 2.0, 3.0, 4.0], "float32")).tolist()
        [5.0, -1.0, -2.0, 0.0]
    """
    y = HadamardTransform.call(x, size, scale, quant, quant_scale, out)
    return y if quant is None else as_quantized(y, quant, out)


class HadamardTransform(Op):
    x: Spec
    size: int | None
    scale: float | None
    quant: Format | None
    quant_scale: Spec | float | None
    out: Spec | Quantized | None

    in_place = {"out": "x"}

    _makes_constants = True

    def check(self) -> Spec | Results:
        width = self.x.require(FLOATS, (..., "width")).shape[-1]
        check_width("x", width)
        size = width if self.size is None else self.size
        if not any(size == 2**power for power in range(MAX_SIZE.bit_length())) or width % size:
            raise ValueError(
                f"size is {size}; expected a power of two, at most {MAX_SIZE}, that divides the"
                f" width of x, {width}"
            )
        return check_result(self, self.x.shape)

    def plan(self, result: Spec | Results, device: Device) -> Iterator[Launch]:
        return plan_result(self, self.x.shape, result, self._kernel)

    def _kernel(self, output: RowOutput) -> TileKernel:
        width = self.x.shape[-1]
        size = self.size or width
        held = width if output.needs_whole_rows and width <= MAX_SIZE else size
        tiles = choose_tiles(width, held, output.vector_size(self.x))
        params = dict(x=ByRow(self.x), scale=size**-0.5 if self.scale is None else self.scale)
        return TileKernel(
            "quant/hadamard_transform.cu", tiles, dict(T=self.x.dtype, SIZE=size), params
        )


def choose_tiles(width: int, held: int, vector: int) -> RowTiles:
    """A tile of at least `held` columns, on few threads: registers mix faster than threads do.

    On an H200, 32 elements a thread beat 64 by 11% at a size of 2048, and lost by 8% at 8192.
    """
    tile = next_power_of_2(max(held, min(width, 2 * WARP_SIZE * vector)))
    thread_elements = MAX_THREAD_ELEMENTS if tile > 4096 else MAX_THREAD_ELEMENTS // 2
    row_threads = max(min(tile // vector, WARP_SIZE), tile // thread_elements)
    return RowTiles(row_threads, tile // (row_threads * vector), vector)
