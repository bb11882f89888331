"""Compiles a kernel's text with CuPy's RawModule, which keeps the result on disk."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from rtkernels.backends.cuda.libraries import cupy
from rtkernels.backends.cuda.nvrtc import with_our_target
from rtkernels.runtime import cache_folders
from rtkernels.runtime.errors import CompileError, DeviceError

_IN_MEMORY = "CUPY_CACHE_IN_MEMORY"  # CuPy's only switch for its cache, read at each compile
_IN_MEMORY_LOCK = threading.Lock()

# CuPy has no argument for the target, so its -arch is taken out on the way to NVRTC. Options that
# are not ours pass as they are.
_nvrtc = cupy.cuda.compiler.nvrtc
_compile_program = _nvrtc.compileProgram


def _compile_for_our_target(program: int, options: Sequence[str]) -> None:
    _compile_program(program, with_our_target(options))


_nvrtc.compileProgram = _compile_for_our_target


def compile_module(code: str, options: tuple[str, ...]) -> Any:
    """Loads it into the current context."""
    try:
        try:
            return _compile(code, options)
        except OSError as error:
            cache_folders.warn_of_loss(cache_folders.gpu_cache(), error.strerror)
            return _compile_in_memory(code, options)
    except cupy.cuda.compiler.CompileException as error:
        raise CompileError(error.get_message()) from None
    except cupy.cuda.driver.CUDADriverError as error:
        raise DeviceError(str(error)) from error


def _compile(code: str, options: tuple[str, ...]) -> Any:
    module = cupy.RawModule(code=code, options=options)
    module.compile()
    return module


def _compile_in_memory(code: str, options: tuple[str, ...]) -> Any:
    """Only for this once, since the switch also keeps CuPy from reading what its cache holds."""
    with _IN_MEMORY_LOCK:
        before = os.environ.get(_IN_MEMORY)
        os.environ[_IN_MEMORY] = "1"
        try:
            return _compile(code, options)
        finally:
            if before is None:
                del os.environ[_IN_MEMORY]
            else:
                os.environ[_IN_MEMORY] = before
