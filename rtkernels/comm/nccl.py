"""NCCL, through CuPy, with a watchdog that ends a collective that others never join."""

import ctypes
import threading
import time
from typing import Any

import numpy as np
from cupy.cuda import nccl

from rtkernels.backends.cuda import gpu
from rtkernels.backends.cuda.libraries import checked, cupy, driver, is_capturing
from rtkernels.comm.group import CommError, Failure, Kind, Status
from rtkernels.runtime import DType

POLL_SECONDS = 0.05
MESSAGE_BYTES = 512  # more than ranks tell each other while they connect

_SUM, _BYTES, _IN_PROGRESS = 0, 1, 7  # as in nccl.h
_TYPES = {DType.float16: 6, DType.float32: 7, DType.bfloat16: 9}


def is_installed() -> bool:
    return bool(nccl.available)


def unique_id() -> bytes:
    return nccl.get_unique_id()


class Nccl:
    """Making one blocks until all ranks do.

    The stream itself writes to `status` before and after each collective, so the watchdog also
    sees those of a replayed graph, and does not count the time spent behind other work.
    """

    def __init__(
        self, identifier: bytes, rank: int, size: int, status: Any, timeout: float
    ) -> None:
        self._card = gpu.current()
        self._comm = nccl.NcclCommunicator(size, identifier, rank)
        self._size, self._status, self._timeout = size, status, timeout
        self._was_captured = False
        self._closing = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="rtkernels NCCL", daemon=True)
        self._watchdog.start()

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Each rank's message, padded with spaces."""
        own = cupy.asarray(np.frombuffer(message.ljust(MESSAGE_BYTES), "uint8"))
        everyone = cupy.empty((self._size, MESSAGE_BYTES), "uint8")
        stream = cupy.cuda.get_current_stream().ptr
        self.run(Kind.all_gather, DType.uint8, own.size, stream, own.data.ptr, everyone.data.ptr)
        messages = [row.tobytes() for row in everyone.get()]
        if self._status.failure:
            raise CommError("a rank died, or did not answer in time")
        return messages

    def run(self, kind: Kind, dtype: DType, count: int, stream: int, x: int, y: int) -> None:
        """Give a collective to the stream. `count` is as in comm/collective.cu."""
        is_running = ctypes.addressof(self._status) + Status.nccl_is_running.offset
        with self._card.as_current():
            self._was_captured |= is_capturing(stream)
            checked(driver.cuStreamWriteValue64(stream, is_running, 1 << 32 | 1, 0))  # and started
            try:
                self._enqueue(kind, dtype, count, stream, x, y)
            except nccl.NcclError as error:
                self._status.failure = self._status.failure or Failure.nccl_failed
                raise CommError(f"NCCL could not start {kind}: {error}") from None
            finally:
                checked(driver.cuStreamWriteValue32(stream, is_running, 0, 0))

    def _enqueue(self, kind: Kind, dtype: DType, count: int, stream: int, x: int, y: int) -> None:
        comm, part_bytes = self._comm, count * dtype.itemsize
        if kind is Kind.all_reduce:
            comm.allReduce(x, y, count, _TYPES[dtype], _SUM, stream)
        elif kind is Kind.reduce_scatter:
            comm.reduceScatter(x, y, count, _TYPES[dtype], _SUM, stream)
        elif kind is Kind.all_gather:
            comm.allGather(x, y, part_bytes, _BYTES, stream)
        else:
            nccl.groupStart()
            try:
                for rank in range(self._size):
                    comm.send(x + rank * part_bytes, part_bytes, _BYTES, rank, stream)
                    comm.recv(y + rank * part_bytes, part_bytes, _BYTES, rank, stream)
            finally:
                nccl.groupEnd()

    def _watch(self) -> None:
        status, last_progress = self._status, time.monotonic()
        cupy.cuda.Device(self._card.ordinal).use()
        while not status.failure and not self._closing.wait(POLL_SECONDS):
            if status.nccl_has_started or not status.nccl_is_running:
                status.nccl_has_started, last_progress = 0, time.monotonic()
            elif self._has_lost_a_rank():
                status.failure = Failure.nccl_failed
            elif time.monotonic() - last_progress > self._timeout:
                status.failure = Failure.nccl_timed_out
        if status.failure:
            self._comm.abort()
        else:
            self._comm.destroy()

    def _has_lost_a_rank(self) -> bool:
        try:
            self._comm.check_async_error()
        except nccl.NcclError as error:
            return error.status != _IN_PROGRESS
        return False

    def close(self) -> None:
        """NCCL frees nothing while a graph that holds its work lives; that is not waited for."""
        self._closing.set()
        self._watchdog.join(0 if self._was_captured else self._timeout)
