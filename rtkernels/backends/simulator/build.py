"""Builds shared libraries with the host's C++ compiler, and keeps them on disk."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rtkernels.runtime import cache_folders
from rtkernels.runtime.errors import CompileError

_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-w",
    "-Wno-psabi",
    "-pipe",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-fno-strict-aliasing",  # kernels view memory under several types
    "-ffp-contract=off",  # the same bits on every host
    "-fvisibility=hidden",  # with the next flag: no statics shared between variants
    "-fno-gnu-unique",
    "-fcf-protection=none",  # fibers change stacks behind the back of a shadow stack
    "-fno-stack-protector",
)
_DIGEST_BYTES = hashlib.sha256().digest_size


def load_library(code: str, *flags: str, exports_globally: bool = False) -> ctypes.CDLL:
    """The library built from `code`, which must include nothing that may change."""
    command = [os.environ.get("CXX", "g++"), "-x", "c++", "-", *_FLAGS, *flags]
    key = hashlib.sha256(repr((platform.machine(), command, code)).encode()).hexdigest()
    path = cache_folders.simulator_cache() / f"{key}.so"
    mode = ctypes.RTLD_GLOBAL if exports_globally else ctypes.RTLD_LOCAL
    with _turn_to_build(path):
        if _is_whole(path):
            return ctypes.CDLL(str(path), mode)
        with cache_folders.scratch() as folder:
            draft = Path(folder) / path.name
            _build(command, code, draft)
            return ctypes.CDLL(str(path if _keep(draft, path) else draft), mode)


@contextlib.contextmanager
def _turn_to_build(path: Path) -> Iterator[None]:
    """Of processes that want the same library, one builds it and the others then find it."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # without a lock, each builds its own
            locks = path.parent / "locks"
            locks.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context(open(locks / path.name[:2], "a"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            held.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # even if a fork holds the file open
        yield


def _is_whole(path: Path) -> bool:
    """A library ends with its own digest, since loading a truncated one would crash."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _build(command: list[str], code: str, draft: Path) -> None:
    try:
        compiler = subprocess.run(
            [*command, "-o", str(draft)],
            input=code,
            capture_output=True,
            encoding="utf-8",
            env={**os.environ, "TMPDIR": str(draft.parent)},
        )
    except FileNotFoundError:
        raise CompileError(f"the simulator needs {command[0]}, which was not found") from None
    if compiler.returncode:
        raise CompileError(compiler.stderr)


def _keep(draft: Path, path: Path) -> bool:
    """Copies a library into the cache, if that has room. Readers never see half of one."""
    content = draft.read_bytes()
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            copy = Path(folder) / path.name
            copy.write_bytes(content + hashlib.sha256(content).digest())
            copy.replace(path)
    except OSError as error:
        cache_folders.warn_of_loss(path.parent, error.strerror)
        return False
    return True
