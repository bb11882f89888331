"""Brings the ranks together, and parts them again."""

import concurrent.futures
import contextlib
import ctypes
import enum
import functools
import json
import os
import secrets
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rtkernels.backends import pinned
from rtkernels.comm.collectives import AllReduce
from rtkernels.comm.group import MAX_PEERS, CommError, Group, Status, workspace_bytes
from rtkernels.comm.workspaces import current_memory
from rtkernels.runtime import settings
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.recording import record

if TYPE_CHECKING:
    from rtkernels.comm.nccl import Nccl

AllGather: TypeAlias = Callable[[bytes], Sequence[bytes]]
Result = TypeVar("Result")

MAX_TIMEOUT = 10**6
MAX_TRIAL_SECONDS = 10
TRIAL_ROUNDS = 3  # the third reuses the boxes of the first, which shows stale reads
TRIAL_ELEMENTS = 4096
NCCL_ADVICE = "install rtkernels with the extra [nccl-cuda13] or [nccl-cuda12] on every rank"


class Engine(enum.StrEnum):
    auto = "auto"
    peer = "peer"
    nccl = "nccl"


def all_gather_of(group: Any) -> AllGather:
    distributed = sys.modules.get("torch.distributed")
    if distributed and isinstance(group, getattr(distributed, "ProcessGroup", ())):
        return functools.partial(_gather_with_torch, distributed, group)
    gather = getattr(group, "allgather", group)  # mpi4py's
    if not callable(gather):
        raise TypeError(
            f"group is {group!r}; expected a torch.distributed group, an mpi4py communicator or an"
            " all-gather function"
        )
    return gather


def _gather_with_torch(distributed: Any, group: Any, message: bytes) -> list[bytes]:
    messages = [b""] * group.size()
    distributed.all_gather_object(messages, message, group)
    return messages


def load_nccl() -> Any:
    """The module `comm.nccl`, which imports CuPy."""
    if settings.simulate():
        raise DeviceError("NCCL needs a GPU; the simulator has only the peer kernels")
    with warnings.catch_warnings(action="ignore"):  # CuPy warns if the library is missing
        from rtkernels.comm import nccl

    if not nccl.is_installed():
        raise DeviceError(f"NCCL is missing: {NCCL_ADVICE}")
    return nccl


def _has_nccl() -> bool:
    try:
        load_nccl()
    except DeviceError:
        return False
    return True


class Connection:
    """Owns all that a communicator must free. One of the `join` methods makes its group."""

    def __init__(self, timeout: float) -> None:
        if not 0 < timeout <= MAX_TIMEOUT:
            raise ValueError(f"timeout is {timeout}; expected seconds above 0, to {MAX_TIMEOUT}")
        self._timeout = timeout
        self._memory = current_memory()
        self._status = Status.from_buffer(pinned.allocate(ctypes.sizeof(Status)))
        ctypes.memset(ctypes.addressof(self._status), 0, ctypes.sizeof(Status))
        self._all_gather: AllGather | None = None
        self._nccl: Nccl | None = None
        self._mapped = contextlib.ExitStack()  # the other ranks' workspaces
        self._owned = contextlib.ExitStack()
        self._is_mapped_by_others = False

    def join(self, all_gather: AllGather, engine: Engine) -> Group:
        """Each rank decides from what all have said, so all choose the same engines."""
        self._all_gather = all_gather
        own = self._introduction(engine)
        ranks = self._gather(own)
        if own not in ranks:
            raise ValueError("group did not give this rank's message back; expected every rank's")
        if any(other["engine"] != engine for other in ranks):
            raise ValueError(f"engine is {engine.value!r}, but not on every rank")
        rank, size = ranks.index(own), len(ranks)
        may_share = size <= MAX_PEERS and all(other["machine"] == own["machine"] for other in ranks)
        workspaces = self._share(rank, size) if may_share and engine is not Engine.nccl else []
        has_nccl = all(other["has_nccl"] for other in ranks)
        are_apart = len({other["place"] for other in ranks}) == size
        if self._nccl is None and has_nccl and are_apart and (size > 1 or not workspaces):
            identifier = self._gather(load_nccl().unique_id().hex() if rank == 0 else "")[0]
            self._start_nccl(bytes.fromhex(identifier), rank, size)
        if not workspaces and self._nccl is None:
            raise DeviceError(_why_no_engine(engine, has_nccl))
        return self.join_by_workspaces(workspaces, rank, size)

    def join_by_id(self, identifier: bytes, rank: int, size: int) -> Group:
        return self.join(self._start_nccl(identifier, rank, size).gather_bytes, Engine.auto)

    def join_by_workspaces(self, workspaces: Sequence[int], rank: int, size: int) -> Group:
        device = self._memory.device
        group = Group(rank, size, self._timeout, device, self._status, workspaces, self._nccl)
        self._mapped.callback(group.forget)
        return group

    def _introduction(self, engine: Engine) -> dict[str, Any]:
        return dict(
            token=secrets.token_hex(8),
            engine=engine,
            machine=Path("/proc/sys/kernel/random/boot_id").read_text(),
            # NCCL refuses two ranks on one GPU, unless it is told that their hosts differ.
            place=self._memory.identity + os.environ.get("NCCL_HOSTID", "")[:64],
            has_nccl=engine is not Engine.peer and _has_nccl(),
        )

    def _share(self, rank: int, size: int) -> list[int]:
        """Every rank's workspace, or none if any rank cannot map them all or fails the trial."""
        num_bytes = workspace_bytes(size)
        with contextlib.ExitStack() as allocation:
            own, handle = self._memory.allocate(num_bytes, allocation)
            handles = self._gather(handle)
            try:
                workspaces = [
                    own if other == rank else self._memory.open(theirs, num_bytes, self._mapped)
                    for other, theirs in enumerate(handles)
                ]
            except DeviceError:
                workspaces = []
            if all(self._gather(bool(workspaces))) and self._pass_trial(workspaces, rank, size):
                self._owned.push(allocation.pop_all())
                self._is_mapped_by_others = size > 1
                return workspaces
            self._mapped.close()
            self._gather(None)
        return []

    def _pass_trial(self, workspaces: Sequence[int], rank: int, size: int) -> bool:
        """Whether all ranks get right sums. Behind some IOMMUs and PCIe switches, a peer's memory
        can be mapped, but writes to it are lost."""
        if size == 1:
            return True
        import numpy as np  # here, to keep the package quick to import

        timeout = min(self._timeout / 2, MAX_TRIAL_SECONDS)
        group = Group(rank, size, timeout, self._memory.device, self._status, workspaces)
        terms = np.random.default_rng(0).integers(1, 2**20, (TRIAL_ROUNDS, size, TRIAL_ELEMENTS))
        own = [self._memory.upload(row.astype("float32")) for row in terms[:, rank]]
        try:
            for backend, kernel in record(AllReduce.call, (own[0], group.name, False, None)):
                assert backend is not None
                backend.load(kernel)
            self._gather(None)  # so that no rank's kernel waits for another's compiler
            sums: object = None
            with contextlib.suppress(CommError):
                sums = [AllReduce.call(x, group.name, False, None).tolist() for x in own]
        finally:
            group.forget()
        self._status.failure = 0
        return all(self._gather(sums == terms.sum(1).tolist()))

    def _start_nccl(self, identifier: bytes, rank: int, size: int) -> "Nccl":
        arguments = identifier, rank, size, self._status, self._timeout
        self._nccl = nccl = self._in_time(functools.partial(load_nccl().Nccl, *arguments))
        self._owned.callback(nccl.close)
        return nccl

    def _gather(self, value: object) -> list[Any]:
        assert self._all_gather is not None
        messages = self._in_time(functools.partial(self._all_gather, json.dumps(value).encode()))
        return [json.loads(bytes(message)) for message in messages]

    def _in_time(self, wait_for_others: Callable[[], Result]) -> Result:
        """Nothing can interrupt such a function, so it gets a thread that can be left behind."""
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            try:
                self._memory.adopt_thread()
                future.set_result(wait_for_others())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="rtkernels connection", daemon=True).start()
        if not concurrent.futures.wait([future], self._timeout).done:
            raise CommError(f"not every rank answered within {self._timeout} s")
        if error := future.exception():
            raise CommError(f"the ranks could not reach each other: {error!r}") from error
        return future.result()

    def close(self, *, waits_for_others: bool) -> None:
        """CUDA wants every rank to unmap a workspace before its owner frees it."""
        with self._owned:
            with self._mapped:
                self._memory.synchronize()
            if waits_for_others and self._is_mapped_by_others and not self._status.failure:
                self._gather(None)


def _why_no_engine(engine: Engine, has_nccl: bool) -> str:
    peers = (
        f"the peer kernels need at most {MAX_PEERS} processes on one machine, whose GPUs can map"
        " each other's memory and pass a trial exchange through it"
    )
    nccl = "NCCL needs a GPU for each rank" if has_nccl else f"NCCL is missing ({NCCL_ADVICE})"
    reasons = {Engine.peer: peers, Engine.nccl: nccl, Engine.auto: f"{peers}, and {nccl}"}
    return f"the ranks cannot be connected: {reasons[engine]}"
