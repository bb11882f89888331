"""The gates of the delta rule, on their own and as its arguments."""

from collections.abc import Iterator

from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.common.views import with_trailing_axes
from rtkernels.runtime import FLOATS, A, Array, Device, Kernel, Launch, Op, Spec

THREADS = 256


def gated_delta_gates(
    a: A, b: Array, a_log: Array, dt_bias: Array, *, out: tuple[Array, Array] | None = None
) -> tuple[A, A]:
    """`g = -exp(a_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)`.

    `gated_delta_rule` does this itself when it is given `a_log` and `dt_bias`.

    Args:
        a: `[tokens, heads]`, or `[tokens, heads, key_dim]` for a decay per key channel. Each array
            may be float16, bfloat16 or float32.
        b: `[tokens, heads]`.
        a_log: `[heads]`.
        dt_bias: Shaped like one token of `a`.
        out: Where to write the two results.

    Returns:
        `g` in float32, shaped like `a`, and `beta`, like `b`.

    Example:
        >>> zeros = xp.zeros((1, 1), "float32")
        >>> g, beta = rk.gated_delta_gates(zeros, zeros, zeros[0], zeros[0])
        >>> xp.exp(g).round(3), beta.round(3)
        (array([[0.5]], dtype=float32), array([[0.5]], dtype=float32))
    """
    return GatedDeltaGates.call(a, b, a_log, dt_bias, out)


class GatedDeltaGates(Op):
    a: Spec
    b: Spec
    a_log: Spec
    dt_bias: Spec
    out: tuple[Spec, Spec] | None

    def check(self) -> tuple[Spec, Spec]:
        a, b = self.a, self.b
        channels = ("key_dim",) if a.ndim > 2 else ()
        a.require(FLOATS, ("tokens", "heads", *channels))
        check_gates(a, b, self.a_log, self.dt_bias)
        if 0 in a.shape[2:]:
            raise ValueError(f"a has shape {list(a.shape)}; expected at least one key channel")
        g, beta = self.out or (None, None)
        return Spec.result(a.shape, "float32", g), Spec.result(b.shape, b.dtype, beta)

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        a = with_trailing_axes(self.a, 3)
        tokens, heads, channels = a.shape
        kernel = Kernel(
            "recurrent/gated_delta_gates.cu",
            THREADS=THREADS,
            A=a.dtype,
            B=self.b.dtype,
            ALog=self.a_log.dtype,
            Bias=self.dt_bias.dtype,
            HEADS=heads,
            CHANNELS=channels,
        )
        params = dict(
            a=a,
            b=with_trailing_axes(self.b, 3),
            a_log=with_trailing_axes(self.a_log, 2),
            dt_bias=with_trailing_axes(self.dt_bias, 2),
            g=with_trailing_axes(results[0], 3),
            beta=with_trailing_axes(results[1], 3),
            num_tokens=tokens,
        )
        yield Launch(kernel, grid=ceil_div(a.size, THREADS), params=params)


def check_gates(g: Spec, beta: Spec, a_log: Spec | None, dt_bias: Spec | None) -> None:
    """Raise unless the others fit `g`, which has been checked."""
    beta.require(FLOATS, g.shape[:2])
    if a_log is not None and dt_bias is not None:
        a_log.require(FLOATS, g.shape[1:2])
        dt_bias.require(FLOATS, g.shape[1:])
    elif given := a_log or dt_bias:
        raise ValueError(f"a_log and dt_bias go together; got only {given.name}")
