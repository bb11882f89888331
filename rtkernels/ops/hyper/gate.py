"""Qwen4's gated residual, whose streams have a gate for each element."""

from collections.abc import Iterator

from rtkernels.ops.common.run_product import RUN
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.hyper.streams import check_streams, stream_constants
from rtkernels.runtime import A, Array, Device, DType, Kernel, Launch, Op, Spec

THREADS = 128


def hyper_gate(streams: A, gates: Array, post_logits: Array | None = None) -> tuple[A, ...]:
    """A block's input: the mean over the streams of `sigmoid(gates) * streams`.

    Args:
        streams: As for `hyper_mix`. In Qwen4 these are their norms.
        gates: Like `streams`.
        post_logits: `[tokens, streams]` in the same dtype.

    Returns:
        `[tokens, hidden]`; then, if `post_logits` is given, the `post` for `hyper_mix`, which is
        `2 * sigmoid(post_logits / streams)`.

    Example:
        >>> streams, gates = xp.asarray([[[4], [8]]], "float16"), xp.zeros((1, 2, 1), "float16")
        >>> x, post = rk.hyper_gate(streams, gates, xp.zeros((1, 2), "float16"))
        >>> x.tolist(), post.tolist()
        ([[3.0]], [[1.0, 1.0]])
    """
    return HyperGate.call(streams, gates, post_logits)


class HyperGate(Op):
    streams: Spec
    gates: Spec
    post_logits: Spec | None

    def check(self) -> tuple[Spec, ...]:
        tokens, count, hidden = check_streams(self.streams)
        self.gates.require(self.streams.dtype, self.streams.shape)
        x = Spec((tokens, hidden), self.streams.dtype)
        if self.post_logits is None:
            return (x,)
        return x, Spec(self.post_logits.require(x.dtype, (tokens, count)).shape, DType.float32)

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        tokens, _, hidden = self.streams.shape
        constants = stream_constants(self.streams, self.gates, results[0])
        params = dict(
            streams=self.streams,
            gates=self.gates,
            logits=self.post_logits,
            x=results[0],
            post=results[1] if self.post_logits else None,
            hidden=hidden,
        )
        kernel = Kernel("hyper/hyper_gate.cu", THREADS=THREADS, **constants)
        yield Launch(kernel, grid=(tokens, ceil_div(hidden, THREADS * RUN)), params=params)
