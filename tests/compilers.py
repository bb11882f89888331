"""Processes with the oldest or the newest NVRTC that we claim, which `make test` installs.

The oldest has CuPy beside it. That runs here without a GPU, up to where it would load the cubin.
"""

import concurrent.futures
import ctypes
import errno
import logging.handlers
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from rtkernels.backends.cuda import nvrtc

FOLDER = Path(sys.prefix) / "compilers"


def start(name):
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, _load, (FOLDER / name,))


def _load(folder):
    """Both cuda.bindings and CuPy take an NVRTC that is already loaded."""
    sys.path.insert(0, str(folder))
    (library,) = folder.rglob("libnvrtc.so.*")
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ["CUDA_PATH"] = str(folder / "nvidia" / "cuda_runtime")  # CuPy insists on headers
    _load.cache = tempfile.TemporaryDirectory()
    os.environ["CUPY_CACHE_DIR"] = _load.cache.name


def version():
    return nvrtc.bindings().nvrtcVersion()[1:]


class _Loaded(Exception):  # noqa: N818 (it is the success)
    pass


def through_cupy(text, options, device):
    """The options that NVRTC gets from a RawModule on such a device, and the cubin."""
    from cupy._core import raw
    from cupy.cuda import compiler

    from rtkernels.backends.cuda import raw_module

    def load(cubin):
        raise _Loaded(cubin)

    with (
        # These two are remembered for each GPU, of which there is none.
        mock.patch.object(raw, "_get_raw_module", raw._get_raw_module.__wrapped__),
        mock.patch.multiple(
            compiler,
            _get_arch_for_options_for_nvrtc=compiler._get_arch_for_options_for_nvrtc.__wrapped__,
            _get_arch=lambda: str(device.capability),
            function=mock.Mock(**{"Module.return_value.load": load}),
        ),
        mock.patch.object(raw_module, "_compile_program", wraps=raw_module._compile_program) as spy,
    ):
        try:
            raw_module.compile_module(text, options)
        except _Loaded as loaded:
            return spy.call_args.args[1], loaded.args[0]


def through_cupy_onto_a_full_disk(text, device):
    """The cubin, what was logged, and the environment afterwards."""
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("rtkernels").addHandler(log)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch("tempfile.NamedTemporaryFile", side_effect=full):
        _, cubin = through_cupy(text, (), device)
    return cubin, " ".join(record.getMessage() for record in log.buffer), dict(os.environ)
