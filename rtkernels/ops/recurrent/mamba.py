"""Mamba-2's selective scan, which is linear attention with a time step for each token and head."""

import math
from collections.abc import Iterator

from rtkernels.ops.recurrent.recurrence import Recurrence, StateLayout
from rtkernels.runtime import A, Array, Device, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange


def mamba2_scan(
    x: A,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    states: Array,
    state_indices: Array | None = None,
    *,
    d: Array | None = None,
    dt_bias: Array | None = None,
    dt_limit: tuple[float, float] | None = None,
    cu_seqlens: Array | None = None,
    has_initial_state: Array | bool = True,
    num_accepted: Array | None = None,
    layout: str = "VK",
    layer: Array | int | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> tuple[A, A]:
    """The state-space layer (SSD) of Mamba-2, Nemotron-H and Falcon-H1, for prefill and decode.

    For each head and token, in order: `S = exp(a * dt) * S + dt * outer(x, b)`, and the output is
    `S @ c + d * x`. Requests run in chunks as in `gated_delta_rule`, up to a `state_size` of 256.

    Args:
        x: `[tokens, heads, head_dim]`; float16, bfloat16 or float32.
        dt: `[tokens, heads]`. This and the arrays of `[heads]` may have any of those dtypes.
        a: `[heads]`, not positive: `-exp(A_log)`.
        b: `[tokens, groups, state_size]` in the dtype of `x`. `state_size` is at most 512, and each
            group serves `heads / groups` adjacent heads.
        c: Like `b`.
        states: `[slots, heads, head_dim, state_size]` in any of those dtypes, updated in place.
        d: `[heads]`; by default zeros.
        dt_bias: `[heads]`. With it, the time step is `softplus(dt + dt_bias)`.
        dt_limit: The step is then clamped to this range; by default from 0 to infinity.
        layout: "KV" says that `states` is `[slots, heads, state_size, head_dim]`.
        state_indices, cu_seqlens, has_initial_state, num_accepted, layer, batch_invariant:
            As for `gated_delta_rule`.

    Returns:
        The outputs, like `x`, and the states.

    Example:
        >>> x, states = xp.ones((3, 1, 1), "float32"), xp.zeros((1, 1, 1, 1), "float32")
        >>> dt, a = xp.full((3, 1), 0.5, "float32"), xp.zeros(1, "float32")
        >>> out, states = rk.mamba2_scan(x, dt, a, x, x, states, cu_seqlens=xp.asarray([0, 3]))
        >>> out.ravel()
        array([0.5, 1. , 1.5], dtype=float32)
    """
    requests = state_indices, cu_seqlens, has_initial_state, num_accepted
    options = layout, layer, batch_invariant, out
    return Mamba2Scan.call(x, dt, a, b, c, d, dt_bias, dt_limit, states, *requests, *options)


class Mamba2Scan(Op):
    x: Spec
    dt: Spec
    a: Spec
    b: Spec
    c: Spec
    d: Spec | None
    dt_bias: Spec | None
    dt_limit: tuple[float, float] | None
    states: Spec
    state_indices: Spec | None
    cu_seqlens: Spec | None
    has_initial_state: Spec | bool
    num_accepted: Spec | None
    layout: StateLayout
    layer: Spec | int | None
    batch_invariant: bool
    out: Spec | None

    def _recurrence(self) -> Recurrence:
        names = dict(c="q", b="k", x="v", dt="g", a="rates", d="skips")
        arguments = {names.get(name, name): value for name, value in vars(self).items()}
        limits = arguments.pop("dt_limit") or (0.0, math.inf)
        return Recurrence(**arguments, scale=1.0, step_limits=limits)

    def check(self) -> tuple[Spec, Spec]:
        if self.dt_limit is not None and not 0 <= self.dt_limit[0] <= self.dt_limit[1]:
            raise ValueError(f"dt_limit is {self.dt_limit}; expected 0 <= low <= high")
        return self._recurrence().check()

    def index_ranges(self) -> Iterator[IndexRange]:
        return self._recurrence().index_ranges()

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        return self._recurrence().plan(results[0], device)
