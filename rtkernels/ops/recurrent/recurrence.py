"""What the gated delta rule, plain linear attention and Mamba-2 share: checks and launches."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.cache_layout import check_layer, layer_range
from rtkernels.ops.common.offsets import offsets
from rtkernels.ops.common.table import table
from rtkernels.ops.common.tiling import VECTOR_BYTES, ceil_div, vector_size
from rtkernels.ops.common.views import with_leading_axes, with_trailing_axes
from rtkernels.ops.recurrent import chunked, tiles
from rtkernels.ops.recurrent.gates import check_gates
from rtkernels.ops.recurrent.sm90 import chunked as chunked_sm90
from rtkernels.ops.recurrent.sm90 import prefetching
from rtkernels.runtime import FLOATS, HALVES, INDICES, Device, Kernel, Launch, Ranking, Spec
from rtkernels.runtime.index_check import IndexRange, offsets_range

MAX_KEY_DIM = 512
MAX_COUNT = 2**31 - 2**10  # of tokens, requests or slots: kernels count them in 32 bits

RECURRENT = Ranking("recurrent rule", prefetching.IMPLEMENTATION, tiles.NO_PREFETCH)
CHUNKED = Ranking("chunked rule", chunked_sm90.WGMMA, chunked_sm90.MORE_STAGES, chunked.PORTABLE)


class StateLayout(enum.StrEnum):
    """The order of a state's two axes, of keys and of values."""

    KV = "KV"
    VK = "VK"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrence:
    """One call of the delta rule if it has `beta`, or of Mamba-2 if it has `rates`.

    With neither it is plain linear attention, and `g` has slopes.
    """

    q: Spec
    k: Spec
    v: Spec
    g: Spec
    states: Spec
    cu_seqlens: Spec | None
    state_indices: Spec | None
    has_initial_state: Spec | bool
    scale: float | None
    layer: Spec | int | None
    batch_invariant: bool
    out: Spec | None
    beta: Spec | None = None
    a_log: Spec | None = None
    dt_bias: Spec | None = None
    normalize_qk: bool = False
    num_accepted: Spec | None = None
    new_states: Spec | None = None
    layout: StateLayout = StateLayout.KV
    rates: Spec | None = None
    skips: Spec | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def requests(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def keeps_each(self) -> bool:
        return self.state_indices is not None and self.state_indices.ndim == 2

    @property
    def per_channel(self) -> bool:
        return self.g.ndim == 3

    @property
    def is_value_major(self) -> bool:
        return self.layout is StateLayout.VK

    @property
    def slots(self) -> int:
        return self.states.shape[-4]

    @property
    def _by_key_channel(self) -> list[Spec]:
        """The inputs whose last axis is `key_dim`."""
        gates = (self.g, self.dt_bias) if self.per_channel else ()
        return [self.q, self.k, *filter(None, gates)]

    def check(self) -> tuple[Spec, Spec]:
        q, v = self.q, self.v
        tokens, key_heads, key_dim = q.require(FLOATS, ("tokens", "key_heads", "key_dim")).shape
        self.k.require(q.dtype, q.shape)
        _, heads, value_dim = v.require(q.dtype, (tokens, "heads", "value_dim")).shape
        if key_heads == 0 or heads % key_heads:
            raise ValueError(
                f"{v.name} has {heads} heads; expected a multiple of {q.name}'s {key_heads}"
            )
        if not 0 < key_dim <= MAX_KEY_DIM:
            raise ValueError(f"{q.name} has heads of {key_dim}; expected 1 to {MAX_KEY_DIM}")
        self._check_requests()
        layers = () if self.layer is None else ("layers",)
        slots = self.requests if self.state_indices is None else "slots"
        state = (value_dim, key_dim) if self.is_value_major else (key_dim, value_dim)
        self.states.require(FLOATS, (*layers, slots, heads, *state))
        check_layer(self.states, self.layer)
        if self.new_states is not None:
            self.new_states.require(self.states.dtype, self.states.shape)
        if self.rates is not None:
            self.g.require(FLOATS, (tokens, heads))
            for per_head in filter(None, (self.rates, self.skips, self.dt_bias)):
                per_head.require(FLOATS, (heads,))
        elif self.beta is None:
            self.g.require(FLOATS, (heads,))
        else:
            self.g.require(FLOATS, (tokens, heads, *((key_dim,) if self.per_channel else ())))
            check_gates(self.g, self.beta, self.a_log, self.dt_bias)
        return Spec.result(v.shape, v.dtype, self.out), self.new_states or self.states

    def _check_requests(self) -> None:
        if self.cu_seqlens is not None:
            self.cu_seqlens.require(INDICES, ("requests + 1",))
            if self.requests < 0:
                raise ValueError("cu_seqlens is empty; expected requests + 1 entries")
        if self.state_indices is not None:
            kept = ("kept",) if self.keeps_each else ()
            self.state_indices.require(INDICES, (self.requests, *kept))
        if isinstance(self.has_initial_state, Spec):
            self.has_initial_state.require("bool", (self.requests,))
        if self.num_accepted is not None:
            self.num_accepted.require(INDICES, (self.requests,))
            if not self.keeps_each:
                raise ValueError("num_accepted needs state_indices of shape [requests, kept]")

    def index_ranges(self) -> Iterator[IndexRange]:
        yield from offsets_range(self.cu_seqlens, self.q.shape[0])
        if self.state_indices is not None:
            yield self.state_indices, None, self.slots - 1
            if self.num_accepted is not None:
                yield self.num_accepted, None, self.state_indices.shape[1] - 1
        yield from layer_range(self.states, self.layer)

    def plan(self, out: Spec, device: Device) -> Iterator[Launch]:
        """Each kernel looks at every request's length, and takes those that suit it."""
        counts = dict(tokens=self.q.shape[0], requests=self.requests, slots=self.slots)
        for name, count in counts.items():
            if count > MAX_COUNT:
                raise ValueError(f"there are {count} {name}; expected at most {MAX_COUNT}")
        if out.size == 0:
            return
        params = dict(self._params(out), max_recurrent_tokens=MAX_COUNT, failures=None)
        if self._can_chunk(out):
            _, heads, value_dim = out.shape
            failures = Spec((self.requests, heads, value_dim // chunked.SIDE), "uint8")
            params.update(max_recurrent_tokens=tiles.MAX_RECURRENT_TOKENS, failures=failures)
            yield self._chunked(params, device)
        yield self._recurrent(out, params, device)

    def _can_chunk(self, out: Spec) -> bool:
        tokens, _, key_dim = self.q.shape
        return (
            self.cu_seqlens is not None
            and tokens > tiles.MAX_RECURRENT_TOKENS
            and not (self.keeps_each or self.batch_invariant)
            and self.q.dtype in HALVES
            and chunked.takes(key_dim, out.shape[2], is_selective=self.rates is not None)
            and all(
                array.row_alignment == VECTOR_BYTES
                for array in (*self._by_key_channel, self.v, out)
            )
        )

    def _recurrent(self, out: Spec, params: dict[str, Any], device: Device) -> Launch:
        key_dim, (tokens, heads, value_dim) = self.q.shape[2], out.shape
        key_run = math.gcd(key_dim, tiles.KEY_VECTOR)
        states = [self.states, self.new_states or self.states]
        by_key = [*(states if self.is_value_major else ()), *self._by_key_channel]
        by_value = [*(() if self.is_value_major else states), self.v, out]
        vector = vector_size(math.gcd(value_dim, 4), *by_value)
        groups, group_threads = tiles.choose_groups(key_dim, value_dim // vector)
        strips = ceil_div(value_dim, group_threads * vector)
        requests = self.requests + (self.cu_seqlens is not None)  # one for the padding
        blocks = requests * heads * strips
        is_plain_decode = (
            tokens <= self.requests
            and not (self.per_channel or self.keeps_each or self.new_states)
            and self.states.strides[-2] == self.states.shape[-1]
            and self.states.row_alignment == VECTOR_BYTES
        )
        block_bytes = key_dim * value_dim // strips * self.states.dtype.itemsize
        ahead, room = RECURRENT.plan(tiles.States(blocks, block_bytes, is_plain_decode), device)
        kernel = Kernel(
            "recurrent/delta_recurrent.cu",
            THREADS=groups * group_threads,
            GROUPS=groups,
            KEY_VECTOR=vector_size(key_run, *by_key),
            VECTOR=vector,
            KEEPS_EACH=self.keeps_each,
            AHEAD=ahead,
            MIN_SHARED_BYTES=room,
            **self._constants(),
        )
        return Launch(kernel, grid=blocks, params=params)

    def _chunked(self, params: dict[str, Any], device: Device) -> Launch:
        (tokens, _, key_dim), (_, heads, value_dim) = self.q.shape, self.v.shape
        requests = min(self.requests, tokens // (tiles.MAX_RECURRENT_TOKENS + 1))
        sizes = requests, heads, key_dim, value_dim
        problem = chunked.Problem(*sizes, self.per_channel, self._constants(), params)
        return CHUNKED.plan(problem, device)

    def _constants(self) -> dict[str, Any]:
        return dict(
            T=self.q.dtype,
            State=self.states.dtype,
            Decay=self.g.dtype,
            Beta=(self.beta or self.g).dtype,
            ALog=(self.a_log or self.g).dtype,
            Bias=(self.dt_bias or self.g).dtype,
            HEADS=self.v.shape[1],
            KEY_HEADS=self.q.shape[1],
            KEY_DIM=self.q.shape[2],
            VALUE_DIM=self.v.shape[2],
            DELTA=self.beta is not None,
            PER_CHANNEL=self.per_channel,
            GATED=self.dt_bias is not None,
            NORMALIZES=self.normalize_qk,
            SELECTIVE=self.rates is not None,
            VALUE_MAJOR=self.is_value_major,
        )

    def _params(self, out: Spec) -> dict[str, Any]:
        indices, states = self.state_indices, with_leading_axes(self.states, 5)
        flags = self.has_initial_state
        return dict(
            q=self.q,
            k=self.k,
            v=self.v,
            out=out,
            g=with_trailing_axes(with_leading_axes(self.g, max(self.g.ndim, 2)), 3),
            beta=self.beta and with_trailing_axes(self.beta, 3),
            a_log=self.a_log and with_trailing_axes(self.a_log, 2),
            dt_bias=self.dt_bias and with_trailing_axes(self.dt_bias, 2),
            states=states,
            new_states=with_leading_axes(self.new_states or self.states, 5),
            has_initial_state=with_trailing_axes(flags, 2) if isinstance(flags, Spec) else None,
            are_all_fresh=flags is False,
            cu_seqlens=offsets(self.cu_seqlens, self.q.shape[0]),
            state_indices=table(indices),
            num_accepted=self.num_accepted,
            layer=self.layer,
            num_kept=indices.shape[1] if indices and self.keeps_each else 1,
            num_requests=self.requests,
            num_slots=self.slots,
            num_layers=states.shape[0],
            scale=self.q.shape[2] ** -0.5 if self.scale is None else self.scale,
            rates=self.rates or 0.0,
            skips=self.skips or 0.0,
            min_step=self.step_limits[0],
            max_step=self.step_limits[1],
        )
