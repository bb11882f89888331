"""A block's result goes back into the streams."""

from collections.abc import Iterator

from rtkernels.ops.hyper.streams import (
    Update,
    block_constants,
    check_eps,
    check_streams,
    norm_params,
    stream_constants,
    update_params,
)
from rtkernels.runtime import FLOATS, A, Array, Device, Kernel, Launch, Op, Spec


def hyper_mix(
    streams: A,
    y: Array,
    post: Array,
    comb: Array | None = None,
    *,
    new_streams: Array | None = None,
) -> A:
    """`streams[j] = post[j] * y + sum(comb[i, j] * streams[i] for i)` for each token, in place.

    Args:
        streams: `[tokens, streams, hidden]`; float16, bfloat16 or float32. There may be 8 streams,
            of up to 16,384 elements.
        y: `[tokens, hidden]` in the same dtype: a block's result.
        post: float32 `[tokens, streams]`.
        comb: float32 `[tokens, streams, streams]`; by default the identity.
        new_streams: Like `streams`. If given, it is written instead, and `streams` is only read.

    Returns:
        The streams that were written.

    Example:
        >>> streams, y = xp.ones((1, 2, 1), "float32"), xp.full((1, 1), 10, "float32")
        >>> rk.hyper_mix(streams, y, xp.asarray([[1, 2]], "float32")).tolist()
        [[[11.0], [21.0]]]
    """
    return HyperMix.call(streams, y, post, comb, new_streams)[0]


def hyper_mix_rmsnorm(
    streams: A,
    y: Array,
    post: Array,
    comb: Array | None = None,
    *,
    weight: Array,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    new_streams: Array | None = None,
) -> tuple[A, A]:
    """`hyper_mix`, and in the same kernel the `rmsnorm` of each new stream, as Qwen4 has it.

    Args:
        streams, y, post, comb, new_streams: As for `hyper_mix`.
        weight: `[streams, hidden]`; float16, bfloat16 or float32.
        eps, weight_offset: As for `rmsnorm`.

    Returns:
        The norms, like `streams`, and the streams that were written.

    Example:
        >>> streams, y = xp.ones((1, 2, 1), "float32"), xp.ones((1, 1), "float32")
        >>> post, weight = xp.asarray([[1, -3]], "float32"), xp.ones((2, 1), "float32")
        >>> normed, streams = rk.hyper_mix_rmsnorm(streams, y, post, weight=weight)
        >>> normed.round(3).tolist(), streams.tolist()
        ([[[1.0], [-1.0]]], [[[2.0], [-2.0]]])
    """
    written, normed = HyperMix.call(streams, y, post, comb, new_streams, weight, eps, weight_offset)
    return normed, written


class HyperMix(Op):
    streams: Spec
    y: Spec
    post: Spec
    comb: Spec | None
    new_streams: Spec | None
    weight: Spec | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0

    in_place = {"new_streams": "streams"}

    def check(self) -> tuple[Spec, ...]:
        _, count, hidden = check_streams(self.streams)
        written = Update(self.y, self.post, self.comb).check(self.streams, self.new_streams)
        if self.weight is None:
            return (written,)
        self.weight.require(FLOATS, (count, hidden))
        check_eps("eps", self.eps)
        return written, Spec(written.shape, written.dtype)

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        streams = self.streams
        kernel = Kernel(
            "hyper/hyper_mix.cu",
            **stream_constants(streams, self.y, self.weight, *results, comb=self.comb),
            **block_constants(streams, self.weight),
        )
        params = dict(
            streams=streams,
            update=update_params(Update(self.y, self.post, self.comb), results[0]),
            norm=norm_params(self.weight, self.eps, self.weight_offset),
            normed=results[1] if self.weight else None,
            hidden=streams.shape[2],
        )
        yield Launch(kernel, grid=streams.shape[0], params=params)
