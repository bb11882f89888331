"""Gathering and scattering rows."""

from collections.abc import Iterator

from rtkernels.ops.common.row_tiles import TileKernel, check_width, spread_tiles
from rtkernels.ops.common.rows import ByRow
from rtkernels.ops.common.tiling import vector_size
from rtkernels.runtime import INDICES, A, Array, Device, Launch, Op, Spec

COPY_THREAD_VECTORS = 2


def gather_rows(x: A, rows: A, *, out: Array | None = None) -> A:
    """`x[rows]`: the embeddings of tokens, or the rows of a batch that need logits.

    Args:
        x: `[sources, width]`, in any dtype.
        rows: `[tokens]`, int32 or int64. An entry that is negative, or past the end, gives zeros.

    Returns:
        `[tokens, width]`.

    Example:
        >>> rk.gather_rows(xp.asarray([[1, 2], [3, 4]]), xp.asarray([1, -1, 1])).tolist()
        [[3, 4], [0, 0], [3, 4]]
    """
    return GatherRows.call(x, rows, out)


def scatter_rows(x: Array, rows: Array, destination: A) -> A:
    """`destination[rows] = x`, in place: an image's embeddings among those of the text.

    Args:
        x: `[tokens, width]`, in any dtype.
        rows: `[tokens]`, int32 or int64. An entry that is negative, or past the end, is skipped.
            A row that is named twice gets any mix of the two.
        destination: `[targets, width]`, in the dtype of `x`.

    Returns:
        `destination`.

    Example:
        >>> x = xp.asarray([[1, 2], [3, 4]])
        >>> rk.scatter_rows(x, xp.asarray([2, -1]), xp.zeros((3, 2), x.dtype)).tolist()
        [[0, 0], [0, 0], [1, 2]]
    """
    return ScatterRows.call(x, rows, destination)


class GatherRows(Op):
    x: Spec
    rows: Spec
    out: Spec | None

    def check(self) -> Spec:
        _, width = self.x.require(shape=("sources", "width")).shape
        check_width("x", width)
        (tokens,) = self.rows.require(INDICES, ("tokens",)).shape
        return Spec.result((tokens, width), self.x.dtype, self.out)

    def index_ranges(self) -> Iterator[tuple[Spec, None, int]]:
        yield self.rows, None, self.x.shape[0] - 1

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        sources, width = self.x.shape
        tiles = spread_tiles(width, vector_size(width, self.x, y), COPY_THREAD_VECTORS)
        params = dict(x=self.x, rows=self.rows, y=ByRow(y), num_sources=sources)
        yield TileKernel("linear/gather_rows.cu", tiles, dict(T=y.dtype), params).launch(y.shape)


class ScatterRows(Op):
    x: Spec
    rows: Spec
    destination: Spec

    def check(self) -> Spec:
        tokens, width = self.x.require(shape=("tokens", "width")).shape
        check_width("x", width)
        self.rows.require(INDICES, (tokens,))
        return self.destination.require(self.x.dtype, ("targets", width))

    def index_ranges(self) -> Iterator[tuple[Spec, None, int]]:
        yield self.rows, None, self.destination.shape[0] - 1

    def plan(self, destination: Spec, device: Device) -> Iterator[Launch]:
        x, (targets, width) = self.x, destination.shape
        tiles = spread_tiles(width, vector_size(width, x, destination), COPY_THREAD_VECTORS)
        params = dict(x=ByRow(x), rows=self.rows, destination=destination, num_targets=targets)
        yield TileKernel("linear/scatter_rows.cu", tiles, dict(T=x.dtype), params).launch(x.shape)
