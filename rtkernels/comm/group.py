"""What the plans of collectives know of their ranks."""

import ctypes
import dataclasses
import enum
import itertools
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rtkernels.runtime import Device, DType, Kernel, Spec
from rtkernels.runtime.device import KIB
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.kernel import HostWork
from rtkernels.runtime.spec import FixedSpec

if TYPE_CHECKING:
    from rtkernels.comm.nccl import Nccl

MAX_PEERS = 8
LANES = 128  # blocks that can exchange data at once
BOX_BYTES = 32 * KIB
HEADER_BYTES = 64 * KIB
THREADS = 512

_OPEN: dict[str, "Group"] = {}
_numbers = itertools.count()


class CommError(DeviceError):
    """A rank died, did not come in time, or made another call than the others."""


class Kind(enum.StrEnum):
    all_reduce = "all_reduce"
    reduce_scatter = "reduce_scatter"
    all_gather = "all_gather"
    all_to_all = "all_to_all"


class Failure(enum.IntEnum):
    """As in comm/lane.cuh, which has the first three."""

    none = 0
    timed_out = 1
    mismatched = 2
    nccl_timed_out = 3
    nccl_failed = 4


_REASONS = {
    Failure.timed_out: "rank {culprit} did not join a collective within {timeout} s",
    Failure.mismatched: "rank {culprit} made another call, or one of another size or dtype",
    Failure.nccl_timed_out: "a collective through NCCL did not end within {timeout} s",
    Failure.nccl_failed: "NCCL lost a rank or its connection",
}


class Status(ctypes.Structure):
    """What the GPU tells the host, in pinned memory."""

    _fields_ = (
        ("failure", ctypes.c_uint32),
        ("culprit", ctypes.c_uint32),
        ("nccl_is_running", ctypes.c_uint32),
        ("nccl_has_started", ctypes.c_uint32),
    )


def workspace_bytes(size: int) -> int:
    """The GPU memory that each of `size` ranks needs for the peer kernels: about 8 MB per rank.

    Example:
        >>> rk.comm.workspace_bytes(2) // 2**20
        16
    """
    if not 1 <= size <= MAX_PEERS:
        raise ValueError(f"size is {size}; the peer kernels take 1 to {MAX_PEERS} ranks")
    return HEADER_BYTES + LANES * 2 * size * BOX_BYTES


@dataclasses.dataclass(eq=False)
class Group:
    """Ops are given its `name`, a plain value that every tracer can carry.

    Attributes:
        device: What the rank runs on, or None for a group that is only planned for.
        workspaces: Where each rank's is mapped, if the peer kernels can be used.
    """

    rank: int
    size: int
    timeout: float
    device: Device | None
    status: Any
    workspaces: Sequence[int] = ()
    nccl: "Nccl | None" = None

    def __post_init__(self) -> None:
        # Results' shapes depend on the size, and torch.compile's cache outlives the process.
        self.name = f"group {next(_numbers)} of {self.size}"
        _OPEN[self.name] = self

    @staticmethod
    def named(name: str) -> "Group":
        if name not in _OPEN:
            raise ValueError("the communicator is closed")
        return _OPEN[name]

    def forget(self) -> None:
        del _OPEN[self.name]

    def check(self) -> None:
        if failure := self.status.failure:
            reason = _REASONS[failure].format(culprit=self.status.culprit, timeout=self.timeout)
            raise CommError(f"on rank {self.rank}: {reason}; the communicator can only be closed")

    def guard(self, device: Device) -> HostWork:
        """What each plan starts with. A plan outlives its group, so it holds only the name."""
        if self.device is not None and device is not self.device:
            raise ValueError("the arrays are not on the device that the communicator was made on")
        name = self.name
        return HostWork(lambda stream: Group.named(name).check())

    def nccl_work(self, kind: Kind, x: Spec, y: Spec, count: int) -> HostWork:
        name, dtype = self.name, x.dtype

        def run(stream: int, source: int, destination: int, count: int) -> None:
            nccl = Group.named(name).nccl
            assert nccl is not None
            nccl.run(kind, dtype, count, stream, source, destination)

        return HostWork(run, (x, y), (count,))

    def constants(self) -> dict[str, Any]:
        return dict(RANKS=self.size, LANES=LANES, BOX_BYTES=BOX_BYTES, HEADER_BYTES=HEADER_BYTES)

    def kernel(self, file: str, **constants: Any) -> Kernel:
        return Kernel(file, THREADS=THREADS, **self.constants(), **constants)

    def peers(self, *call: object) -> dict[str, Any]:
        """The `Peers` of comm/lane.cuh, for a call that all ranks describe alike."""
        mapped = [FixedSpec(at, [workspace_bytes(self.size)], "uint8") for at in self.workspaces]
        return dict(
            workspaces=[*mapped, *[None] * (MAX_PEERS - len(mapped))],
            verdict=FixedSpec(ctypes.addressof(self.status), (), DType.uint64),
            timeout_ns=round(self.timeout * 1e9),
            signature=zlib.crc32(" ".join(map(str, call)).encode()),
            rank=self.rank,
        )
