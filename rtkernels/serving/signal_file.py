"""The file of a `LayerSignal`: its counts, then a mark.

Its owner keeps it locked. The system drops the lock when a process dies, so a file without one is
stale.
"""

import contextlib
import fcntl
import mmap
import os
import secrets
import weakref
from pathlib import Path
from typing import BinaryIO

MARK = b"rtkernels signal"

_locks: weakref.WeakSet[BinaryIO] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [lock.close() for lock in _locks])


def create(path: Path, num_bytes: int, cleanup: contextlib.ExitStack) -> mmap.mmap:
    """Zeros in a file that appears whole and locked, and that `cleanup` removes."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with open(draft, "x+b", buffering=0) as file, contextlib.ExitStack() as drafting:
        drafting.callback(draft.unlink)
        file.write(bytes(num_bytes) + MARK)
        # Opened anew, since a mapping would keep the lock alive in forked children.
        lock = cleanup.enter_context(open(draft, "r+b"))
        fcntl.flock(lock, fcntl.LOCK_EX)
        _locks.add(lock)
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as old:
            if not _count_bytes(old) or _is_owned(old):
                raise FileExistsError(f"path is {path}, which is in use")
            path.unlink()
        os.link(draft, path)
        cleanup.callback(_remove, path, lock)
        return mmap.mmap(file.fileno(), num_bytes)


def _remove(path: Path, lock: BinaryIO) -> None:
    if not lock.closed:  # as it is in a forked child
        path.unlink(missing_ok=True)


def read(path: Path) -> mmap.mmap:
    """The counts, or as many zeros if the file is stale."""
    with open(path, "r+b") as file:
        if not (num_bytes := _count_bytes(file)):
            raise ValueError(f"path is {path}, which is not the file of a LayerSignal")
        is_owned = _is_owned(file)
        if not os.fstat(file.fileno()).st_nlink:
            raise FileNotFoundError(f"path is {path}, which has just been removed")
        return mmap.mmap(file.fileno() if is_owned else -1, num_bytes)


def _count_bytes(file: BinaryIO) -> int:
    """0 for a file of another kind."""
    num_bytes = file.seek(max(os.fstat(file.fileno()).st_size - len(MARK), 0))
    return num_bytes if file.read() == MARK else 0


def _is_owned(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
