"""The weighted sum of two arrays."""

from collections.abc import Iterator

from rtkernels.ops.common.row_tiles import TileKernel, check_width, spread_tiles
from rtkernels.ops.common.rows import ByRow
from rtkernels.ops.common.tiling import vector_size
from rtkernels.runtime import ALL_FLOATS, FLOATS, A, Array, Device, Launch, Op, Spec


def scaled_add(
    x: A,
    y: Array,
    *,
    x_scale: Array | float = 1.0,
    y_scale: Array | float = 1.0,
    out: Array | None = None,
) -> A:
    """`x * x_scale + y * y_scale`, in float32 and rounded once.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        y: Of the same shape, in any of those dtypes.
        x_scale: A number, or a float array of shape `[]` or `[width]`.
        y_scale: Likewise.
        out: Where to write the result; may be `x` or `y`.

    Returns:
        An array like `x`.

    Example:
        >>> rk.scaled_add(xp.ones(2, "float32"), xp.ones(2, "float32"), x_scale=3.0)
        array([4., 4.], dtype=float32)
    """
    return ScaledAdd.call(x, y, x_scale, y_scale, out)


class ScaledAdd(Op):
    x: Spec
    y: Spec
    x_scale: Spec | float
    y_scale: Spec | float
    out: Spec | None

    in_place = {"x": "out", "y": "out"}

    def check(self) -> Spec:
        width = self.x.require(FLOATS, (..., "width")).shape[-1]
        check_width("x", width)
        self.y.require(FLOATS, self.x.shape)
        for scale in (self.x_scale, self.y_scale):
            if isinstance(scale, Spec):
                scale.require(ALL_FLOATS, (width,) if scale.ndim else ())
        return Spec.result(self.x.shape, self.x.dtype, self.out)

    def plan(self, total: Spec, device: Device) -> Iterator[Launch]:
        width = total.shape[-1]
        tiles = spread_tiles(width, vector_size(width, self.x, self.y, total), thread_vectors=1)
        arrays = dict(x=ByRow(self.x), y=ByRow(self.y), sum=ByRow(total))
        params = dict(arrays, x_scale=self.x_scale, y_scale=self.y_scale)
        by_column = any(isinstance(s, Spec) and s.ndim for s in (self.x_scale, self.y_scale))
        constants = dict(T=total.dtype, Y=self.y.dtype, SCALES_BY_COLUMN=by_column)
        yield TileKernel("activation/scaled_add.cu", tiles, constants, params).launch(total.shape)
