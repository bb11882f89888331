"""System V message queues, through which FastDeploy's processes pass int32s."""

import ctypes
import errno
import os
from collections.abc import Sequence

_IPC_CREAT, _IPC_NOWAIT = 0o1000, 0o4000
_OWNER_ONLY = 0o600

_libc = ctypes.CDLL(None, use_errno=True)
_libc.msgrcv.restype = ctypes.c_ssize_t


class Queue:
    """The one that a folder and a number name, for messages of `length` words."""

    def __init__(self, folder: str, number: int, length: int) -> None:
        key = _libc.ftok(os.fsencode(folder), number)
        if key == -1 or (identifier := _libc.msgget(key, _IPC_CREAT | _OWNER_ONLY)) == -1:
            raise _error(f"cannot open message queue {number} of {folder}")
        self.identifier, self._size = identifier, ctypes.c_size_t(4 * length)

        class Message(ctypes.Structure):
            _fields_ = ("kind", ctypes.c_long), ("words", ctypes.c_int32 * length)

        self._new_message = Message

    def send(self, words: Sequence[int]) -> None:
        """With zeros after them. It waits while the queue is full."""
        message = self._new_message(1, tuple(words))
        while _libc.msgsnd(self.identifier, ctypes.byref(message), self._size, 0) == -1:
            if ctypes.get_errno() != errno.EINTR:
                raise _error("cannot send a message")

    def receive(self, waits: bool) -> list[int] | None:
        message, flags = self._new_message(), 0 if waits else _IPC_NOWAIT
        any_kind = ctypes.c_long(0)
        if _libc.msgrcv(self.identifier, ctypes.byref(message), self._size, any_kind, flags) >= 0:
            return list(message.words)
        if ctypes.get_errno() not in (errno.ENOMSG, errno.EINTR):
            raise _error("cannot receive a message")
        return None


def _error(what: str) -> OSError:
    return OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
