"""What the family's ops share (hyper/streams.cuh and hyper/token_block.cuh)."""

from typing import Any, NamedTuple

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.run_product import RUN
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, round_up, vector_size
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.runtime import FLOATS, DType, Spec

MAX_STREAMS = 8
MAX_HIDDEN = 2**14  # a block holds a token in registers
MAX_TOKENS = 2**30
MAX_THREADS = 512
THREAD_RUNS = 2


def check_streams(streams: Spec) -> tuple[int, int, int]:
    tokens, count, hidden = streams.require(FLOATS, ("tokens", "streams", "hidden")).shape
    check_range("the number of streams", count, 1, MAX_STREAMS)
    check_range("the width of a stream", hidden, 1, MAX_HIDDEN)
    return tokens, count, hidden


def check_eps(name: str, eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"{name} is {eps}; expected a number that is not negative")


def stream_constants(streams: Spec, *rows: Spec | None, comb: Spec | None = None) -> dict[str, Any]:
    """For `plan`. `rows` are the kernel's other arrays that have a stream's columns."""
    tokens, count, hidden = streams.shape
    check_range("the number of tokens", tokens, 0, MAX_TOKENS)
    piece = vector_size(hidden, streams, *rows)
    return dict(T=streams.dtype, STREAMS=count, PIECE=piece, HAS_COMB=comb is not None)


class Update(NamedTuple):
    """A block's result, and its gates."""

    y: Spec
    post: Spec
    comb: Spec | None

    def check(self, streams: Spec, new_streams: Spec | None) -> Spec:
        """Gives the array that the new streams go to."""
        tokens, count, hidden = streams.shape
        self.y.require(streams.dtype, (tokens, hidden))
        self.post.require(DType.float32, (tokens, count))
        if self.comb is not None:
            self.comb.require(DType.float32, (tokens, count, count))
        return Spec.result(streams.shape, streams.dtype, new_streams or streams)


def update_params(update: Update | None, new_streams: Spec | None) -> dict[str, object]:
    fields = update._asdict() if update else dict.fromkeys(Update._fields)
    return dict(fields, new_streams=new_streams)


def block_constants(streams: Spec, norm_weight: Spec | None) -> dict[str, Any]:
    runs = ceil_div(streams.shape[2], RUN)
    threads = min(round_up(ceil_div(runs, THREAD_RUNS), WARP_SIZE), MAX_THREADS)
    return dict(
        THREADS=threads,
        TILES=ceil_div(runs, threads),
        NORMALIZES=norm_weight is not None,
        NormWeight=(norm_weight or streams).dtype,
    )


def norm_params(weight: Spec | None, eps: float, weight_offset: float = 0.0) -> dict[str, object]:
    return dict(
        weight=weight and with_leading_axes(weight, 2), weight_offset=weight_offset, eps=eps
    )
