"""Builds shared libraries with the host's C++ compiler, and keeps them on disk."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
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
    if not _is_whole(path):
        path = cache_folders.writable(path.parent) / path.name
        _build(command, code, path)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL if exports_globally else ctypes.RTLD_LOCAL)


def _is_whole(path: Path) -> bool:
    """A library ends with its own digest, since loading a truncated one would crash."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _build(command: list[str], code: str, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        arguments = [*command, "-o", str(draft)]
        try:
            compiler = subprocess.run(arguments, input=code, capture_output=True, encoding="utf-8")
        except FileNotFoundError:
            raise CompileError(f"the simulator needs {command[0]}, which was not found") from None
        if compiler.returncode:
            raise CompileError(compiler.stderr)
        content = draft.read_bytes()
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)
