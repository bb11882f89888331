"""The gated delta rule (GDN, KDA), and lightning attention, which has a fixed decay."""

from collections.abc import Iterator

from rtkernels.ops.recurrent.recurrence import Recurrence, StateLayout
from rtkernels.runtime import A, Array, Device, Launch, Op, Spec
from rtkernels.runtime.index_check import IndexRange


def gated_delta_rule(
    q: A,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    states: Array,
    state_indices: Array | None = None,
    *,
    cu_seqlens: Array | None = None,
    has_initial_state: Array | bool = True,
    num_accepted: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    layout: str = "KV",
    layer: Array | int | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> tuple[A, A]:
    """The linear attention of Gated DeltaNet, Qwen3-Next and Kimi Linear, for prefill and decode.

    For each head and token, in order: `S *= exp(g)`, `S += outer(k, beta * (v - k @ S))`, and the
    output is `scale * q @ S`. Requests of more than 8 tokens run in chunks on tensor cores, if the
    inputs are 16-bit with 16-byte aligned rows, both head sizes are multiples of 16 and `key_dim`
    is at most 128. All else runs token by token, in float32.

    Args:
        q: `[tokens, key_heads, key_dim]`; float16, bfloat16 or float32. `key_dim` is at most 512.
        k: Like `q`.
        v: `[tokens, heads, value_dim]` in the same dtype. Each key head serves
            `heads / key_heads` adjacent heads.
        g: The logarithm of the decay: `[tokens, heads]`, or `[tokens, heads, key_dim]` for one per
            key channel. This and the other gates may have any of those dtypes.
        beta: `[tokens, heads]`.
        states: `[slots, heads, key_dim, value_dim]` in any of those dtypes, updated in place.
        state_indices: Each request's slot, `[requests]`, int32 or int64; no two may be equal. By
            default request `i` has slot `i`. A negative one is padding: its outputs are zero. With
            `[requests, kept]`, the state after token `t` goes to the slot in column `t`, if there
            is one, and all requests run token by token.
        cu_seqlens: `[requests + 1]`, where each request's tokens start. Without it each
            token is a request. An empty request changes nothing; rows past the last are zero.
        has_initial_state: A bool, or `[requests]` of them. Where it is False, the slot's old
            contents count as zeros.
        num_accepted: `[requests]`, the column of `state_indices` to start from: how many drafts of
            the step before were accepted, as `verify_draft` counts them. By default 0.
        a_log: `[heads]`. With it, `g` and `beta` are taken through `gated_delta_gates` first.
        dt_bias: Goes with `a_log`, and is shaped like one token of `g`.
        normalize_qk: Divide each head of `q` and `k` by `sqrt(sum(x**2) + 1e-6)` first.
        scale: By default `key_dim ** -0.5`.
        layout: "VK" says that `states` is `[slots, heads, value_dim, key_dim]`.
        layer: An int or a device scalar that indexes one more leading axis of `states`.
        batch_invariant: Run all requests token by token, so that with float32 states the bits do
            not depend on how a request is cut into calls. They never depend on other requests.

    Returns:
        The outputs, like `v`, and the states.

    Example:
        >>> k, v = xp.asarray([[[1.0, 0.0]]], "float32"), xp.asarray([[[3.0, 4.0]]], "float32")
        >>> g, beta = xp.zeros((1, 1), "float32"), xp.ones((1, 1), "float32")
        >>> out, states = rk.gated_delta_rule(k, k, v, g, beta, xp.ones((1, 1, 2, 2), "float32"))
        >>> states[0, 0]
        array([[3., 4.],
               [1., 1.]], dtype=float32)
    """
    return GatedDeltaRule.call(
        q,
        k,
        v,
        g,
        beta,
        states,
        state_indices,
        cu_seqlens,
        has_initial_state,
        num_accepted,
        a_log,
        dt_bias,
        normalize_qk,
        scale,
        layer,
        batch_invariant,
        out,
        layout,
    )


def linear_attention(
    q: A,
    k: Array,
    v: Array,
    slopes: Array,
    states: Array,
    state_indices: Array | None = None,
    *,
    cu_seqlens: Array | None = None,
    has_initial_state: Array | bool = True,
    num_accepted: Array | None = None,
    scale: float | None = None,
    layout: str = "KV",
    layer: Array | int | None = None,
    batch_invariant: bool = False,
    new_states: Array | None = None,
    out: Array | None = None,
) -> tuple[A, A]:
    """Linear attention with a fixed decay per head: MiniMax's lightning attention.

    For each head and token, in order: `S = exp(-slope) * S + outer(k, v)`, and the output is
    `scale * q @ S`. Shapes, dtypes and limits are those of `gated_delta_rule`.

    Args:
        q: `[tokens, key_heads, key_dim]`.
        k: Like `q`.
        v: `[tokens, heads, value_dim]`.
        slopes: `[heads]`; float16, bfloat16 or float32.
        states: `[slots, heads, key_dim, value_dim]`, updated in place.
        state_indices, cu_seqlens, has_initial_state, num_accepted, layout, layer, batch_invariant:
            As for `gated_delta_rule`.
        scale: By default `key_dim ** -0.5`. Lightning attention has 1.
        new_states: Like `states`. If given, it is written instead, and `states` is only read.

    Returns:
        The outputs, like `v`, and the states that were written.

    Example:
        >>> x, states = xp.ones((3, 1, 1), "float32"), xp.zeros((1, 1, 1, 1), "float32")
        >>> slopes, cu_seqlens = xp.zeros(1, "float32"), xp.asarray([0, 3])
        >>> out, states = rk.linear_attention(x, x, x, slopes, states, cu_seqlens=cu_seqlens)
        >>> out.ravel()
        array([1., 2., 3.], dtype=float32)
    """
    return LinearAttention.call(
        q,
        k,
        v,
        slopes,
        states,
        state_indices,
        cu_seqlens,
        has_initial_state,
        num_accepted,
        scale,
        layer,
        batch_invariant,
        new_states,
        out,
        layout,
    )


class GatedDeltaRule(Op):
    q: Spec
    k: Spec
    v: Spec
    g: Spec
    beta: Spec
    states: Spec
    state_indices: Spec | None
    cu_seqlens: Spec | None
    has_initial_state: Spec | bool
    num_accepted: Spec | None
    a_log: Spec | None
    dt_bias: Spec | None
    normalize_qk: bool
    scale: float | None
    layer: Spec | int | None
    batch_invariant: bool
    out: Spec | None
    layout: StateLayout = StateLayout.KV

    def check(self) -> tuple[Spec, Spec]:
        return Recurrence(**vars(self)).check()

    def index_ranges(self) -> Iterator[IndexRange]:
        return Recurrence(**vars(self)).index_ranges()

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        return Recurrence(**vars(self)).plan(results[0], device)


class LinearAttention(Op):
    q: Spec
    k: Spec
    v: Spec
    slopes: Spec
    states: Spec
    state_indices: Spec | None
    cu_seqlens: Spec | None
    has_initial_state: Spec | bool
    num_accepted: Spec | None
    scale: float | None
    layer: Spec | int | None
    batch_invariant: bool
    new_states: Spec | None
    out: Spec | None
    layout: StateLayout = StateLayout.KV

    in_place = {"new_states": "states"}

    def _recurrence(self) -> Recurrence:
        arguments = dict(vars(self))
        return Recurrence(g=arguments.pop("slopes"), **arguments)

    def check(self) -> tuple[Spec, Spec]:
        return self._recurrence().check()

    def index_ranges(self) -> Iterator[IndexRange]:
        return self._recurrence().index_ranges()

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        return self._recurrence().plan(results[0], device)
