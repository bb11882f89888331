"""The declarations of the plain collectives, and the choice of their engine."""

from collections.abc import Iterator

from rtkernels.comm.group import BOX_BYTES, LANES, THREADS, Group, Kind
from rtkernels.ops.common.tiling import VECTOR_BYTES, ceil_div, round_up
from rtkernels.runtime import FLOATS, Device, DType, Kernel, Launch, Op, Spec, gcd
from rtkernels.runtime.device import MIB
from rtkernels.runtime.kernel import HostWork

# Neither is measured; benchmarks/collectives.py shows where they lie on a machine.
MAX_PEER_BYTES = 8 * MIB  # above it, NCCL's pipelined rings and switch reductions should win
ROUND_BYTES = MIB  # what NVLink carries in the few microseconds that one more round takes


class AllReduce(Op):
    x: Spec
    group: str
    batch_invariant: bool
    out: Spec | None

    in_place = {"out": "x"}

    def check(self) -> Spec:
        check_invariance(Group.named(self.group), self.batch_invariant)
        return Spec.result(self.x.shape, self.x.require(FLOATS).dtype, self.out)

    def plan(self, y: Spec, device: Device) -> Iterator[Launch | HostWork]:
        group = Group.named(self.group)
        yield group.guard(device)
        yield from collective(group, Kind.all_reduce, self.x, y, self.batch_invariant)


class Redistribute(Op):
    """The collectives that cut the first axis into a part per rank, or join such parts."""

    x: Spec
    group: str
    kind: Kind
    batch_invariant: bool
    out: Spec | None

    def check(self) -> Spec:
        group, x = Group.named(self.group), self.x
        check_invariance(group, self.batch_invariant)
        rows, *others = x.require(shape=(..., "rows")).shape
        if self.kind is Kind.all_gather:
            rows = rows * group.size
        elif rows % group.size:
            raise ValueError(f"x has {rows} rows; expected a multiple of the {group.size} ranks")
        elif self.kind is Kind.reduce_scatter:
            x.require(FLOATS)
            rows = rows // group.size
        return Spec.result((rows, *others), x.dtype, self.out)

    def plan(self, y: Spec, device: Device) -> Iterator[Launch | HostWork]:
        group = Group.named(self.group)
        yield group.guard(device)
        yield from collective(group, self.kind, self.x, y, self.batch_invariant)


def check_invariance(group: Group, batch_invariant: bool) -> None:
    if batch_invariant and not group.workspaces:
        raise ValueError(
            "batch_invariant is True, but this communicator has only NCCL, whose order of addition"
            " depends on the size"
        )


def takes_two_shots(ranks: int, num_bytes: int) -> bool:
    """One-shot sends `ranks - 1` times a rank's data, and two-shot `2 * (ranks - 1) / ranks`."""
    return num_bytes * (ranks - 1) * (ranks - 2) / ranks > ROUND_BYTES


def collective(
    group: Group, kind: Kind, x: Spec, y: Spec, batch_invariant: bool = False
) -> Iterator[Launch | HostWork]:
    """All ranks must choose alike, so only the vectors depend on more than shapes and dtypes."""
    whole = max(x.size, y.size)
    count = whole if kind is Kind.all_reduce else whole // group.size
    # NCCL keeps partial sums in the array's dtype. Two ranks have none.
    is_sum = kind in (Kind.all_reduce, Kind.reduce_scatter)
    needs_widening = is_sum and x.dtype is not DType.float32 and group.size > 2
    prefers_peers = whole * x.dtype.itemsize <= MAX_PEER_BYTES or batch_invariant or needs_widening
    if not group.nccl or (group.workspaces and prefers_peers):
        yield _between_peers(group, kind, x, y, count)
    elif needs_widening:
        terms = Spec(x.shape, DType.float32)
        sums = terms if kind is Kind.all_reduce else Spec(y.shape, DType.float32)
        yield _convert(x, terms)
        yield group.nccl_work(kind, terms, sums, count)
        yield _convert(sums, y)
    else:
        yield group.nccl_work(kind, x, y, count)


def _convert(x: Spec, y: Spec) -> Launch:
    vector = gcd(x.size, *(array.alignment // array.dtype.itemsize for array in (x, y)))
    kernel = Kernel("comm/convert.cu", THREADS=THREADS, From=x.dtype, To=y.dtype, VECTOR=vector)
    params = dict(x=x, y=y, count=x.size)
    return Launch(kernel, grid=ceil_div(x.size, THREADS * vector), params=params)


def _between_peers(group: Group, kind: Kind, x: Spec, y: Spec, count: int) -> Launch:
    itemsize = x.dtype.itemsize
    two_shots = kind is Kind.all_reduce and takes_two_shots(group.size, count * itemsize)
    piece = _piece_bytes(count * itemsize, boxes=group.size if two_shots else 1) // itemsize
    vector = gcd(count * itemsize, x.alignment, y.alignment) // itemsize
    kernel = group.kernel(
        "comm/collective.cu", T=x.dtype, VECTOR=vector, KIND=kind, TWO_SHOTS=two_shots
    )
    params = dict(peers=group.peers(kind, x.dtype, count), x=x, y=y, count=count, piece=piece)
    return Launch(kernel, grid=min(ceil_div(count, piece), LANES), params=params)


def _piece_bytes(num_bytes: int, boxes: int) -> int:
    """Spreads the work over the lanes, as long as each thread keeps a vector to move."""
    return min(round_up(ceil_div(num_bytes, LANES), THREADS * VECTOR_BYTES), boxes * BOX_BYTES)
