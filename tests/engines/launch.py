"""Starts an engine in processes of its own, with the packages that `make test` installs."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.engines import entry_points
from tests.support import ON_GPU, ROOT

PACKAGES = Path(os.environ.get("RTKERNELS_TEST_ENGINES", Path(sys.prefix) / "engines"))
needs_engines = pytest.mark.skipif(
    ON_GPU or not PACKAGES.is_dir(), reason="needs the simulator and .venv/engines"
)

JOB_SECONDS = 900
SCAFFOLDING = {
    "vllm.platform_plugins": "tests.engines.inside.entry_points:vllm_platform",
    "vllm.general_plugins": "tests.engines.inside.entry_points:vllm_worker",
    "sglang.srt.platforms": "tests.engines.inside.entry_points:sglang_platform",
}


def environment(engine, folder):
    """With the switch on, no usage statistics, and every socket on loopback."""
    entry_points.declare(folder, SCAFFOLDING)
    packages = PACKAGES / engine, PACKAGES / "common"
    return os.environ | dict(
        PYTHONPATH=os.pathsep.join(map(str, (folder, ROOT, *packages))),
        RTKERNELS_ENABLE="1",
        RTKERNELS_SIMULATE="1",
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        PYTHONDONTWRITEBYTECODE="",
        HF_HUB_OFFLINE="1",
        DO_NOT_TRACK="1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_CACHE_ROOT=str(folder / "cache"),
        VLLM_USE_BREAKABLE_CUDAGRAPH="1",  # which need no compiler
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )


class Session:
    """One process that starts an engine for each job, since importing one takes long."""

    def __init__(self, engine, folder):
        self._pipe, theirs = multiprocessing.Pipe()
        module, handle = f"tests.engines.inside.{engine}_session", theirs.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, str(handle)],
            env=environment(engine, folder),
            pass_fds=[handle],
            start_new_session=True,
        )
        theirs.close()

    def serve(self, rounds, **options):
        """The requests of a round arrive together, once those before them are answered."""
        self._pipe.send(dict(options, rounds=rounds))
        assert self._pipe.poll(JOB_SECONDS), "the engine hangs"
        result = self._pipe.recv()
        if isinstance(result, str):
            raise RuntimeError(result)
        return result

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
