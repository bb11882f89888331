"""RMS normalization."""

import dataclasses
from collections.abc import Iterator

from rtkernels.ops.rows import row_grid
from rtkernels.ops.tiling import WARP_SIZE, ceil_div, next_power_of_2, round_up, vector_size
from rtkernels.runtime import FLOATS, Array, Device, Kernel, Launch, Op, Spec

MAX_WIDTH = 2**30


def rmsnorm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Array | None = None,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset)` along the last axis.

    A row's bits do not depend on the other rows or on how many there are.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        weight: `[width]`, in any of those dtypes. None leaves the whole factor out.
        eps: Added to the mean square.
        weight_offset: Added to the weight in float32. Gemma uses 1.
        out: Where to write the result; may be `x`.

    Returns:
        An array like `x`.

    Example:
        >>> rk.rmsnorm(xp.asarray([[3.0, -3.0]], "float32"), eps=0.0).round(3)
        array([[ 1., -1.]], dtype=float32)
    """
    return Rmsnorm.call(x, weight, eps, weight_offset, out)


def add_rmsnorm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """`residual += x` in place, then `rmsnorm(residual)`, in one pass over memory.

    Args:
        x: `[..., width]`; float16, bfloat16 or float32.
        residual: Like `x`. The sum is rounded to its dtype before it is normalized.
        weight: As for `rmsnorm`.
        eps: As for `rmsnorm`.
        weight_offset: As for `rmsnorm`.
        out: Where to write the normalized rows; may be `x`.

    Returns:
        The normalized rows, and the updated residual.

    Example:
        >>> x, residual = xp.ones((1, 2), "float32"), xp.ones((1, 2), "float32")
        >>> y, residual = rk.add_rmsnorm(x, residual)
        >>> residual
        array([[2., 2.]], dtype=float32)
    """
    return AddRmsnorm.call(x, weight, eps, weight_offset, out, residual)


class Rmsnorm(Op):
    x: Spec
    weight: Spec | None
    eps: float
    weight_offset: float
    out: Spec | None

    in_place = {"out": "x"}

    def check(self) -> Spec:
        return _check(self)

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        yield _launch(self, y, residual=None)


class AddRmsnorm(Op):
    x: Spec
    weight: Spec | None
    eps: float
    weight_offset: float
    out: Spec | None
    residual: Spec

    in_place = {"out": "x", "residual": "x"}

    def check(self) -> tuple[Spec, Spec]:
        return _check(self), self.residual.require(self.x.dtype, self.x.shape)

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        yield _launch(self, *results)


def _check(op: Rmsnorm | AddRmsnorm) -> Spec:
    width = op.x.require(FLOATS, (..., "width")).shape[-1]
    if width > MAX_WIDTH:
        raise ValueError(f"x has rows of {width} elements; the limit is {MAX_WIDTH}")
    if op.weight is not None:
        op.weight.require(FLOATS, (width,))
    elif op.weight_offset:
        raise ValueError(
            f"weight_offset is {op.weight_offset}, but there is no weight to add it to"
        )
    if not op.eps >= 0:
        raise ValueError(f"eps is {op.eps}; expected a number that is not negative")
    return Spec.result(op.x.shape, op.x.dtype, op.out)


@dataclasses.dataclass(frozen=True)
class RowTiles:
    """How threads cover a row. It depends on the width alone, and so does the order of the sum."""

    threads: int
    row_threads: int
    thread_vectors: int


NARROW_BLOCK_THREADS = 128
MAX_BLOCK_THREADS = 512
MAX_THREAD_VECTORS = 8


def choose_tiles(row_vectors: int) -> RowTiles:
    """Two loads a thread while threads last, then more."""
    wanted_threads = ceil_div(row_vectors, 2)
    if wanted_threads <= WARP_SIZE:
        threads, row_threads = NARROW_BLOCK_THREADS, next_power_of_2(wanted_threads)
    else:
        threads = row_threads = min(round_up(wanted_threads, WARP_SIZE), MAX_BLOCK_THREADS)
    return RowTiles(
        threads, row_threads, min(ceil_div(row_vectors, row_threads), MAX_THREAD_VECTORS)
    )


def _launch(op: Rmsnorm | AddRmsnorm, y: Spec, residual: Spec | None) -> Launch:
    width = y.shape[-1]
    vector = vector_size(width, op.x, y, residual, op.weight)
    tiles = choose_tiles(width // vector)
    kernel = Kernel(
        "norm/rmsnorm.cu",
        THREADS=tiles.threads,
        T=y.dtype,
        Weight=(op.weight or y).dtype,
        HAS_WEIGHT=op.weight is not None,
        ADD_RESIDUAL=residual is not None,
        HAS_MANY_TILES=width > tiles.row_threads * tiles.thread_vectors * vector,
        ROW_THREADS=tiles.row_threads,
        VECTOR=vector,
        THREAD_VECTORS=tiles.thread_vectors,
    )
    rows, (x_rows, residual_rows, y_rows) = row_grid(op.x, residual, y)
    params = dict(
        x=x_rows,
        residual=residual_rows,
        y=y_rows,
        weight=op.weight,
        rows=rows,
        width=width,
        eps=op.eps,
        weight_offset=op.weight_offset,
    )
    block_rows = tiles.threads // tiles.row_threads
    return Launch(kernel, grid=ceil_div(rows["num_rows"], block_rows), params=params)
