"""The short depthwise convolution of hybrid models."""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.activation import Activation, check_ungated
from rtkernels.ops.common.cache_layout import check_layer, layer_range
from rtkernels.ops.common.offsets import offsets
from rtkernels.ops.common.tiling import VECTOR_BYTES, WARP_SIZE, ceil_div, vector_size
from rtkernels.ops.common.views import elements_as_rows, with_leading_axes
from rtkernels.runtime import (
    FLOATS,
    INDICES,
    A,
    Array,
    Device,
    DType,
    Kernel,
    Launch,
    Op,
    Spec,
    Updated,
)
from rtkernels.runtime.index_check import IndexRange, offsets_range

THREADS = 128
MAX_WIDTH = 16
MAX_TOKENS = 2**30
MAX_CHANNELS = 2**24
MAX_STATE_ROWS = 2**16

STRETCH_WORDS = 4
LONG_TOKENS = 32  # of the average request, from which pieces are long
SHORT_RUN, RUN = 4, 16  # tokens; a run holds the history of the next
PIECE_RUNS_IN_PLACE, PIECE_RUNS_ALONG_TOKENS = 4, 128
NARROW_WIDTH = 4  # up to which a thread has registers for four channels, and else for two


def causal_conv1d(
    x: A,
    weight: Array,
    states: Updated = None,  # type: ignore[assignment]
    state_indices: Array | None = None,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    cu_seqlens: Array | None = None,
    has_initial_state: Array | bool = True,
    initial_state_indices: Array | None = None,
    num_accepted: Array | None = None,
    ring_positions: Array | None = None,
    channels_first: bool = False,
    layer: int | Array | None = None,
    out: Array | None = None,
) -> tuple[A, Updated]:
    """Convolve each channel with a short filter of its own, carrying on from each request's state.

    `y[t] = activation(bias + sum(weight[:, k] * x[t - (width - 1) + k] for k in range(width)))`.
    A token's bits are the same however its request is divided among calls. No axis of `x`,
    `states` or `out` need be contiguous.

    Args:
        x: `[tokens, channels]`, which is one request or with `cu_seqlens` many, or
            `[requests, tokens, channels]`; float16, bfloat16 or float32. To decode, pass
            `x[:, None]`. The limits are 2**30 tokens and 2**24 channels.
        weight: `[channels, width]`, dense, in any of those dtypes. `width` is 1 to 16.
        states: `[slots, rows, channels]` in the dtype of `x`, with `width - 1` rows or more: the
            latest inputs, the newest last. Updated in place, except for a request without tokens.
            None stands for zeros.
        state_indices: `[requests]`, int32 or int64: each request's slot, by default its own
            number. No two may be the same. A request whose slot is negative, or past the end, is
            padding: it touches no state, and gives zeros or in `out` is left alone.
        bias: `[channels]`, in the dtype of `weight`.
        activation: As for `activation`; models use "silu".
        cu_seqlens: `[requests + 1]`, int32 or int64: where each request's tokens start. Tokens
            that no request has are padding.
        has_initial_state: A bool, or `[requests]` of them. Where it is False, the slot's old
            contents count as zeros.
        initial_state_indices: `[requests]`: the slot that each request starts from, if not its
            own, as with a cached prefix. That slot is only read, so requests may share it, but it
            may not be another request's own. A negative one, or one past the end, counts as zeros.
        num_accepted: `[requests]`, for speculation with `width - 1 + drafts` rows: how many drafts
            of the request's last call were accepted. The others are forgotten. This call's tokens
            are one that is certain, then drafts. After a call without `num_accepted`, or with
            more drafts than fit, pass `rows - (width - 1)`.
        ring_positions: `[requests]`: how many tokens came before. The state is then a ring that
            holds token `t` in row `t % rows`, so stepping back undoes up to `rows - (width - 1)`.
        channels_first: Swaps the last two axes of `x`, `states` and the result.
        layer: An int or a device scalar that indexes one more leading axis of `states`.
        out: Where to write the result; may be `x`.

    Returns:
        An array like `x`, and the updated states.

    Example:
        >>> x, weight = xp.asarray([[1.0], [2.0]], "float32"), xp.asarray([[10.0, 1.0]], "float32")
        >>> y, states = rk.causal_conv1d(x, weight, xp.full((1, 1, 1), 5.0, "float32"))
        >>> y.ravel().tolist(), states.ravel().tolist()
        ([51.0, 12.0], [2.0])
    """
    return CausalConv1d.call(
        *(x, weight, states, state_indices, bias, activation, cu_seqlens, has_initial_state),
        *(initial_state_indices, num_accepted, ring_positions, channels_first, layer, out),
    )


class Keeping(enum.Enum):
    """As recurrent/convolution_state.cuh explains."""

    latest = enum.auto()
    drafts = enum.auto()
    ring = enum.auto()


class Tiles(NamedTuple):
    """A thread takes `run` tokens of `vector` channels at a time.

    A `piece` of a request goes to a block, or `along_tokens` to a warp for each channel.
    """

    along_tokens: bool
    vector: int
    run: int
    piece: int


class CausalConv1d(Op):
    x: Spec
    weight: Spec
    states: Spec | None
    state_indices: Spec | None
    bias: Spec | None
    activation: Activation | None
    cu_seqlens: Spec | None
    has_initial_state: Spec | bool
    initial_state_indices: Spec | None
    num_accepted: Spec | None
    ring_positions: Spec | None
    channels_first: bool
    layer: Spec | int | None
    out: Spec | None

    in_place = {"out": "x"}

    def check(self) -> tuple[Spec, Spec | None]:
        channels, width = self.weight.require(FLOATS, ("channels", "width")).shape
        if not 1 <= width <= MAX_WIDTH or channels > MAX_CHANNELS:
            raise ValueError(
                f"weight has shape {list(self.weight.shape)}; expected at most {MAX_CHANNELS}"
                f" channels and a width from 1 to {MAX_WIDTH}"
            )
        is_batched = self.cu_seqlens is None and self.x.ndim > 2
        self.x.require(FLOATS, ("requests",) * is_batched + self._in_order("tokens", channels))
        if self.bias is not None:
            self.bias.require(self.weight.dtype, (channels,))
        check_ungated(self.activation)
        if self.cu_seqlens is not None:
            self.cu_seqlens.require(INDICES, ("requests + 1",))
            if self.cu_seqlens.size == 0:
                raise ValueError("cu_seqlens is empty; expected [requests + 1]")
        self._check_states(channels, width)
        return Spec.result(self.x.shape, self.x.dtype, self.out), self.states

    def _in_order(self, rows: str, channels: int) -> tuple[int | str, ...]:
        return (channels, rows) if self.channels_first else (rows, channels)

    def _requests(self) -> int:
        if self.cu_seqlens is not None:
            return self.cu_seqlens.shape[0] - 1
        return self.x.shape[0] if self.x.ndim > 2 else 1

    def _check_states(self, channels: int, width: int) -> None:
        requests = self._requests()
        indices = self.state_indices, self.initial_state_indices
        cursors = self.num_accepted, self.ring_positions
        given = [array.require(INDICES, (requests,)) for array in filter(None, indices + cursors)]
        if isinstance(self.has_initial_state, Spec):
            given.append(self.has_initial_state.require(DType.bool, (requests,)))
        if self.states is None:
            if given or self.layer is not None:
                name = given[0].name if given else "layer"
                raise ValueError(f"{name} is given, but states is None")
            return
        if self.num_accepted is not None and self.ring_positions is not None:
            raise ValueError("num_accepted and ring_positions are both given; expected one at most")
        slots = requests if self.state_indices is None else "slots"
        layers = () if self.layer is None else ("layers",)
        self.states.require(self.x.dtype, (*layers, slots, *self._in_order("rows", channels)))
        check_layer(self.states, self.layer)
        rows = self.states.shape[-1 if self.channels_first else -2]
        if not width - 1 <= rows <= MAX_STATE_ROWS:
            raise ValueError(f"states has {rows} rows; expected {width - 1} to {MAX_STATE_ROWS}")

    def index_ranges(self) -> Iterator[IndexRange]:
        yield from offsets_range(self.cu_seqlens, self._canonical(self.x).shape[1])
        if self.states is not None:
            _, slots, rows, _ = self._canonical(self.states, 4).shape
            yield from layer_range(self.states, self.layer)
            for indices in filter(None, (self.state_indices, self.initial_state_indices)):
                yield indices, None, slots - 1
            if self.num_accepted is not None:
                yield self.num_accepted, None, rows - (self.weight.shape[1] - 1)

    def _canonical(self, array: Spec, ndim: int = 3) -> Spec:
        """As `[requests, tokens, channels]`, or `[layers, slots, rows, channels]`."""
        array = with_leading_axes(array, ndim)
        return array.permute(*range(ndim - 2), -1, -2) if self.channels_first else array

    def plan(self, results: tuple[Spec, Spec | None], device: Device) -> Iterator[Launch]:
        x, y = self._canonical(self.x), self._canonical(results[0])
        states = self.states and self._canonical(self.states, 4)
        (_, tokens, channels), width, requests = x.shape, self.weight.shape[1], self._requests()
        if tokens > MAX_TOKENS:
            raise ValueError(f"x has {tokens} tokens; the limit is {MAX_TOKENS}")
        may_overwrite = self.out is not None and x.strides[1] == y.strides[1]
        vector = self._vector_size(x, y, states)
        tiles = choose_tiles(x, y, requests, width, vector, may_overwrite=may_overwrite)
        pieces = requests * ceil_div(tokens, tiles.piece)
        if self.cu_seqlens is not None and tokens:
            pieces = requests + 1 + ceil_div(tokens, tiles.piece)
        takes_two = tiles.along_tokens or (may_overwrite and tokens > tiles.piece)
        histories = Spec((pieces, max(width - 1, 1), channels), x.dtype) if takes_two else None
        stretches = Spec((pieces, STRETCH_WORDS), DType.int32) if tiles.along_tokens else None
        batch = dict(self._batch_params(x, y, states, histories), stretches=stretches)
        params = dict(batch=batch, filter=dict(weight=self.weight, bias=self.bias))

        def along_channels(*, prepares: bool, convolves: bool) -> Launch:
            runs = tiles.piece // tiles.run if convolves else 1
            kernel = Kernel(
                "recurrent/causal_conv1d.cu",
                PREPARES=prepares,
                CONVOLVES=convolves,
                RUNS=runs,
                KEEPING=self._keeping(),
                HAS_ORIGINS=self.initial_state_indices is not None,
                IS_STATE_DENSE=states is None or states.strides[3] == 1,
                **self._constants(tiles),
            )
            blocks = ceil_div(channels, THREADS // runs * tiles.vector)
            own = dict(states=self._state_params(states), channel_blocks=blocks)
            return Launch(kernel, grid=pieces * blocks, params=params | own)

        yield along_channels(prepares=True, convolves=not takes_two)
        if tiles.along_tokens:
            file = "recurrent/convolve_along_tokens.cu"
            kernel = Kernel(file, RUN=tiles.run, **self._constants(tiles))
            blocks = ceil_div(pieces * channels, THREADS // WARP_SIZE)
            yield Launch(kernel, grid=blocks, params=dict(params, pieces=pieces))
        elif takes_two:
            yield along_channels(prepares=False, convolves=True)

    def _vector_size(self, x: Spec, y: Spec, states: Spec | None) -> int:
        if x.strides[2] != 1 or y.strides[2] != 1:
            return 1
        flat_weight = self.weight.view((self.weight.size,), (1,))
        dense_states = states if states and states.strides[3] == 1 else None
        return vector_size(x.shape[2], x, y, flat_weight, self.bias, dense_states)

    def _constants(self, tiles: Tiles) -> dict[str, Any]:
        return dict(
            THREADS=THREADS,
            T=self.x.dtype,
            Weight=self.weight.dtype,
            WIDTH=self.weight.shape[1],
            IS_RAGGED=self.cu_seqlens is not None,
            HAS_ACTIVATION=self.activation is not None,
            ACTIVATION=self.activation or Activation.silu,
            VECTOR=tiles.vector,
            PIECE=tiles.piece,
        )

    def _keeping(self) -> Keeping:
        if self.ring_positions is not None:
            return Keeping.ring
        return Keeping.latest if self.num_accepted is None else Keeping.drafts

    def _batch_params(
        self, x: Spec, y: Spec, states: Spec | None, histories: Spec | None
    ) -> dict[str, Any]:
        return dict(
            x=elements_as_rows(x),
            y=elements_as_rows(y),
            histories=histories and elements_as_rows(histories),
            cu_seqlens=offsets(self.cu_seqlens, x.shape[1]),
            state_indices=self.state_indices,
            num_slots=states.shape[1] if states else self._requests(),
            layer=self.layer,
            num_layers=states.shape[0] if states else 1,
            requests=self._requests(),
            tokens=x.shape[1],
            channels=x.shape[2],
            keeps_padding=self.out is not None,
        )

    def _state_params(self, states: Spec | None) -> dict[str, Any]:
        flags = self.has_initial_state
        return dict(
            pool=states and elements_as_rows(states),
            cursors=self.num_accepted or self.ring_positions,
            origins=self.initial_state_indices,
            has_initial_state=elements_as_rows(flags) if isinstance(flags, Spec) else None,
            are_all_fresh=flags is False,
            rows=states.shape[2] if states else 0,
        )


def choose_tiles(
    x: Spec, y: Spec, requests: int, width: int, max_vector: int, *, may_overwrite: bool
) -> Tiles:
    """Measured on an H100 with 16,384 tokens of 8,192 channels.

    Runs of 16 tokens took 8% less than runs of 64. In place, four runs to a piece spare most of the
    saving of histories.
    """
    tokens, all_tokens = x.shape[1], x.shape[0] * x.shape[1]
    is_long = all_tokens >= LONG_TOKENS * requests
    if is_long and x.strides[1] == y.strides[1] == 1:
        run = _aligned_alike(x, y)
        return Tiles(True, 1, run, piece=PIECE_RUNS_ALONG_TOKENS * run)
    vector = min(max_vector, 4 if width <= NARROW_WIDTH else 2)
    if tokens == 1:
        return Tiles(False, vector, run=1, piece=1)
    if all_tokens <= SHORT_RUN * requests and width <= SHORT_RUN:
        return Tiles(False, vector, SHORT_RUN, piece=SHORT_RUN)
    runs = PIECE_RUNS_IN_PLACE if is_long and may_overwrite else 1
    return Tiles(False, vector, RUN, piece=runs * RUN)


def _aligned_alike(x: Spec, y: Spec) -> int:
    """The most elements that a vector can have, if it is to be aligned in both or in neither."""
    itemsize = x.dtype.itemsize
    drifts = [(a - b) * itemsize for a, b in zip(x.strides, y.strides, strict=True)]
    return math.gcd(VECTOR_BYTES, x.alignment, y.alignment, *drifts) // itemsize
