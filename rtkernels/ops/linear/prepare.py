"""Repacks a weight for speed."""

from collections.abc import Iterator

from rtkernels.ops.common.formats import Quantized
from rtkernels.ops.common.quantized_argument import grid_shape, zero_dtype
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.linear import operands
from rtkernels.ops.linear.operands import RUN, PreparedWeight, has_transposed_scales
from rtkernels.ops.quant import ReorderedWeight
from rtkernels.runtime import A, Device, DType, Kernel, Launch, Op, Spec

THREADS = 256


def prepare_weight(w: Quantized[A]) -> Quantized[A]:
    """`w` in the layout that the products read fastest.

    The result is for those products alone, in this version of the package: save the plain weight.
    Only int4 and e2m1 codes gain, in rows of a multiple of 32. Any other weight is returned as it
    is. The result may share scales with `w`.

    Args:
        w: `[out_features, in_features]`, or a stack of such matrices, or layers of such stacks.

    Returns:
        A `Quantized` of the same shape and format.

    Example:
        >>> codes, scales = xp.full((1, 64), 0x11, "uint8"), xp.ones((1, 1), "float16")
        >>> weight = rk.prepare_weight(rk.Quantized(codes, scales, rk.INT4_GROUP))
        >>> rk.linear(xp.ones((1, 128), "float16"), weight)
        array([[128.]], dtype=float16)
    """
    if isinstance(w, ReorderedWeight):
        return ReorderedWeight.of(prepare_weight(w.stored()), w.order, w.places)
    if isinstance(w, PreparedWeight):
        return w
    values, scales, zeros = PrepareWeight.call(w)
    if values is None:
        return w
    if scales is None:
        scales, zeros = w.scales, w.zeros
    return PreparedWeight(values, scales, w.format, zeros=zeros, global_scale=w.global_scale)


Results = tuple[Spec | None, Spec | None, Spec | None]


class PrepareWeight(Op):
    w: Quantized

    _makes_constants = True

    def check(self) -> Results:
        w = self.w
        shape = operands.check_weight(w, (..., "out_features", "in_features"), "w")
        if len(shape) > 4:
            raise ValueError(f"w has shape {list(shape)}; expected at most 4 axes")
        if w.format.element not in ("int4", "e2m1") or shape[-1] % RUN or 0 in shape:
            return None, None, None
        values = Spec(w.values.shape, DType.uint8)
        if not has_transposed_scales(w.format):
            return values, None, None
        *leading, blocks, groups = grid_shape(w.format, shape)
        grid = (*leading, groups, blocks)
        return values, Spec(grid, w.scales.dtype), w.zeros and Spec(grid, w.zeros.dtype)

    def plan(self, results: Results, device: Device) -> Iterator[Launch]:
        values, scales, zeros = results
        w = self.w
        old = operands.weight_operand(w)
        if scales is None:
            scales, zeros = w.scales, w.zeros
        new = operands.weight_operand(PreparedWeight(values, scales, w.format, zeros=zeros))
        batches, rows, _ = old.values.shape
        row_runs = w.shape[-1] // RUN
        kernel = Kernel(
            "linear/prepare_weight.cu",
            THREADS=THREADS,
            Scale=old.scale_dtype,
            Zero=zero_dtype(old.zeros),
            ALIGNMENT=old.alignment,
            MOVES_SCALES=has_transposed_scales(w.format),
            HAS_ZEROS=old.zeros is not None,
        )
        params = dict(
            values=old.values,
            scales=old.scales,
            zeros=old.zeros,
            new_values=new.values,
            new_scales=new.scales,
            new_zeros=new.zeros,
            rows=rows,
            row_runs=row_runs,
            block_rows=old.block_rows,
            group_size=old.group or w.shape[-1],
        )
        yield Launch(kernel, grid=(ceil_div(rows * row_runs, THREADS), batches), params=params)
