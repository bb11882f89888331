"""From the experts' rows back to one row per token: unpermute and reduce."""

from collections.abc import Iterator

from rtkernels.ops.common.row_tiles import check_width
from rtkernels.ops.common.tiling import ceil_div, divisor, vector_size
from rtkernels.ops.moe.choices import (
    Choices,
    check_choices,
    check_rows,
    choices_constants,
    choices_params,
)
from rtkernels.runtime import FLOATS, A, Array, Device, DType, Kernel, Launch, Op, Spec

THREADS = 128


def moe_combine(
    y: A,
    weights: Array | None,
    rows: Array,
    *,
    residual: Array | None = None,
    out: Array | None = None,
) -> A:
    """`residual[t] + sum(weights[t, j] * y[rows[t, j]] for j)`, added in that order in float32.

    Args:
        y: `[rows, width]`; float16, bfloat16 or float32.
        weights: `[tokens, top_k]`, in any of those dtypes, or None for ones.
        rows: `[tokens, top_k]`, int32 or int64. One that is negative or past the end adds nothing.
        residual: `[tokens, width]` in any of them, such as a shared expert's result.
        out: Where to write the result, in any of them; it may be `residual`.

    Returns:
        `[tokens, width]`, in the dtype of `out` or else of `y`.

    Example:
        >>> y, weights = xp.asarray([[4], [8]], "float32"), xp.asarray([[0.5, 2, 9]], "float32")
        >>> rk.moe_combine(y, weights, xp.asarray([[1, 0, -1]])).tolist()
        [[12.0]]
    """
    return MoeCombine.call(y, weights, rows, residual, out)


class MoeCombine(Op):
    y: Spec
    weights: Spec | None
    rows: Spec
    residual: Spec | None
    out: Spec | None

    in_place = {"out": "residual"}

    def check(self) -> Spec:
        _, width = self.y.require(FLOATS, ("rows", "width")).shape
        check_width("y", width)
        tokens, top_k = check_choices(self.rows)
        if self.weights is not None:
            self.weights.require(FLOATS, (tokens, top_k))
        if self.residual is not None:
            self.residual.require(FLOATS, (tokens, width))
        return Spec.result((tokens, width), (self.out or self.y).require(FLOATS).dtype, self.out)

    def index_ranges(self) -> Iterator[tuple[Spec, None, int]]:
        yield self.rows, None, self.y.shape[0] - 1

    def plan(self, out: Spec, device: Device) -> Iterator[Launch]:
        check_rows(self.rows.size, "rows")
        check_rows(self.y.shape[0], "y")
        rows = Choices(self.rows, self.y.shape[0])
        yield combine_launch(self.y, self.weights, rows, out, residual=self.residual)


def combine_launch(
    y: Spec,
    weights: Spec | None,
    choices: Choices,
    out: Spec,
    *,
    residual: Spec | None = None,
    is_sorted: bool = True,
    overflow: Spec | None = None,
) -> Launch:
    """Unless `is_sorted`, `choices` are the experts, and y has a row for each choice."""
    tokens, width = out.shape
    vector = vector_size(width, y, out, residual)
    row_blocks = ceil_div(width, THREADS * vector)
    kernel = Kernel(
        "moe/moe_combine.cu",
        THREADS=THREADS,
        T=y.dtype,
        Weight=weights.dtype if weights else DType.float32,
        Residual=(residual or y).dtype,
        Out=out.dtype,
        HAS_OVERFLOW=overflow is not None,
        VECTOR=vector,
        IS_SORTED=is_sorted,
        **choices_constants(choices),
    )
    params = dict(
        y=y,
        choices=choices_params(choices),
        weights=weights,
        residual=residual,
        out=out,
        row_blocks=divisor(row_blocks),
        width=width,
        overflow=overflow,
    )
    return Launch(kernel, grid=tokens * row_blocks, params=params)
