"""Expert parallelism (EP): the all-to-all dispatch of tokens to their experts, and the combine."""

import enum
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

from rtkernels.comm.collectives import collective
from rtkernels.comm.group import BOX_BYTES, LANES, Group, Kind
from rtkernels.ops.common.formats import Quantized, ScaleLayout
from rtkernels.ops.common.quantized_argument import block_of, check_quantized, scale_grid
from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.tiling import VECTOR_BYTES, round_up, vector_size
from rtkernels.ops.moe import MAX_ROWS, check_choices
from rtkernels.runtime import FLOATS, A_co, Device, DType, Launch, Op, Spec
from rtkernels.runtime.kernel import HostWork

MAX_RECORD_BYTES = 2**28


class Dispatched(NamedTuple, Generic[A_co]):
    """What `Communicator.dispatch` gives: the arguments of `fused_moe` for this rank's experts.

    Row `r * max_tokens + t` is token `t` of rank `r`, if it chose any expert here. The other rows
    hold zeros and ids of -1.

    Attributes:
        x: `[size * max_tokens, hidden]`, an array or a `Quantized` like the one that was sent.
        weights: `[size * max_tokens, top_k]`, or None if none were sent.
        expert_ids: `[size * max_tokens, top_k]`, with -1 for the experts that are elsewhere.
        expert_offset: The id of this rank's first expert.
        tokens: How many tokens this rank sent, and so gets back.
    """

    x: A_co | Quantized[A_co]
    weights: A_co | None
    expert_ids: A_co
    expert_offset: int
    tokens: int


class Stage(enum.Enum):
    """As comm/token_mail.cuh explains."""

    direct = enum.auto()
    pack = enum.auto()
    unpack = enum.auto()


class Dispatch(Op):
    x: Spec | Quantized
    weights: Spec | None
    expert_ids: Spec
    group: str
    num_experts: int
    max_tokens: int | None

    def check(self) -> tuple[Spec | None, ...]:
        ranks = Group.named(self.group).size
        tokens = self._check_x()
        _, top_k = check_choices(self.expert_ids, tokens)
        if self.weights is not None:
            self.weights.require(FLOATS, (tokens, top_k))
        check_range("num_experts", self.num_experts, 1, MAX_ROWS)
        if self.num_experts % ranks:
            raise ValueError(
                f"num_experts is {self.num_experts}; expected a multiple of the {ranks} ranks"
            )
        if self.max_tokens is not None:
            check_range("max_tokens", self.max_tokens, tokens, MAX_ROWS // ranks)
        rows = ranks * (tokens if self.max_tokens is None else self.max_tokens)
        sent = *self._payload().values(), self.expert_ids
        return tuple(array and Spec((rows, array.shape[1]), array.dtype) for array in sent)

    def _check_x(self) -> int:
        x = self.x
        if isinstance(x, Spec):
            return x.require(FLOATS, ("tokens", "hidden")).shape[0]
        tokens, _ = check_quantized(x, "x", ("tokens", "hidden"), layouts=[ScaleLayout.plain])
        if block_of(x.format, 2)[0] != 1 or x.zeros is not None or x.global_scale is not None:
            raise ValueError(
                f"x has {x.format}; expected scales that belong to one token each, with no zeros"
                " and no global_scale"
            )
        return tokens

    def _payload(self) -> dict[str, Any]:
        """The arrays that travel only to the ranks that need them; some may be None."""
        if isinstance(self.x, Spec):
            return dict(values=self.x, scales=None, weights=self.weights)
        return dict(values=self.x.values, scales=scale_grid(self.x), weights=self.weights)

    def index_ranges(self) -> Iterator[tuple[Spec, None, int]]:
        yield self.expert_ids, None, self.num_experts - 1

    def plan(self, results: tuple[Any, ...], device: Device) -> Iterator[Launch | HostWork]:
        group, ids, payload = Group.named(self.group), self.expert_ids, self._payload()
        *received_payload, received_ids = results
        params: dict[str, Any] = dict(
            expert_ids=ids,
            received_ids=received_ids,
            tokens=ids.shape[0],
            top_k=ids.shape[1],
            rank_experts=self.num_experts // group.size,
        )
        offset = _row_bytes(ids)
        for (name, own), received in zip(payload.items(), received_payload, strict=True):
            width = own.shape[1] if own else 0
            params[name] = dict(own=own, received=received, width=width, offset=offset)
            offset += _row_bytes(own)
        values, scales, weights = payload.values()
        constants = dict(
            T=values.dtype,
            Scale=scales.dtype if scales else DType.float32,
            Weight=weights.dtype if weights else DType.float32,
            Index=ids.dtype,
            VECTOR=vector_size(values.shape[1], values),
        )
        exchange = _Exchange("comm/dispatch_tokens.cu", constants, params, record_bytes=offset)
        yield group.guard(device)
        yield from exchange.plan(group, received_ids.shape[0], self.num_experts, *results)


class Combine(Op):
    y: Spec
    expert_ids: Spec
    group: str
    tokens: int
    out: Spec | None

    _runs_when_empty = True  # a rank without tokens still returns the others'

    def check(self) -> Spec:
        ranks = Group.named(self.group).size
        rows, _ = check_choices(self.expert_ids)
        _, width = self.y.require(FLOATS, (rows, "width")).shape
        if rows % ranks or not 0 <= self.tokens <= rows // ranks:
            raise ValueError(
                f"dispatched has {rows} rows for {self.tokens} tokens; expected what `dispatch`"
                " of this communicator gave"
            )
        return Spec.result((self.tokens, width), self.y.dtype, self.out)

    def plan(self, out: Spec, device: Device) -> Iterator[Launch | HostWork]:
        group, y, ids = Group.named(self.group), self.y, self.expert_ids
        rows, width = y.shape
        vector = vector_size(width, y, out)
        constants = dict(T=y.dtype, Index=ids.dtype, VECTOR=vector, ROW_OFFSET=VECTOR_BYTES)
        params = dict(
            y=y, received_ids=ids, out=out, tokens=self.tokens, top_k=ids.shape[1], width=width
        )
        record_bytes = VECTOR_BYTES + _row_bytes(y)
        exchange = _Exchange("comm/combine_tokens.cu", constants, params, record_bytes)
        yield group.guard(device)
        yield from exchange.plan(group, rows, y)


def _row_bytes(array: Spec | None) -> int:
    return round_up(array.shape[1] * array.dtype.itemsize, VECTOR_BYTES) if array else 0


class _Exchange(NamedTuple):
    """A kernel that is built on comm/token_mail.cuh."""

    file: str
    constants: dict[str, Any]
    params: dict[str, Any]
    record_bytes: int

    def plan(self, group: Group, rows: int, *call: object) -> Iterator[Launch | HostWork]:
        check_range("the number of bytes per token", self.record_bytes, 0, MAX_RECORD_BYTES)
        check_range("the number of rows received", rows, 0, MAX_ROWS)
        max_tokens = rows // group.size
        mail = dict(peers=group.peers(*call), max_tokens=max_tokens, record_bytes=self.record_bytes)

        def launch(stage: Stage, grid: int, scratch: Spec | None) -> Launch:
            kernel = group.kernel(self.file, STAGE=stage, **self.constants)
            params = dict(self.params, mail=dict(mail, scratch=scratch))
            return Launch(kernel, grid=grid, params=params)

        if group.workspaces and self.record_bytes <= BOX_BYTES:
            yield launch(Stage.direct, min(max_tokens, LANES), None)
        elif rows:
            packed, arrived = (Spec((rows, self.record_bytes), DType.uint8) for _ in range(2))
            yield launch(Stage.pack, max_tokens, packed)
            yield from collective(group, Kind.all_to_all, packed, arrived)
            yield launch(Stage.unpack, max_tokens, arrived)
