"""One process of an engine's HTTP server, on loopback."""

import abc
import collections
import contextlib
import gzip
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import requests

from benchmarks.engines import entry_points
from benchmarks.engines.models import Model, Row

PLUGINS = {
    "vllm.general_plugins": "benchmarks.engines.random_weights:register_vllm",
    "sglang.srt.plugins": "benchmarks.engines.random_weights:register_sglang",
}
REQUEST_SECONDS = 120
MAX_TOKENS = 8192  # of one request
FIGURES = ("duration", "median_itl_ms", "median_tpot_ms", "median_ttft_ms", "total_output_tokens")

Tokens = list[int]


class Answer(NamedTuple):
    tokens: Tokens
    logprobs: list[float]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server(abc.ABC):
    """The engine's defaults, apart from the sizes that let servers share a GPU."""

    OPTIONAL_PACKAGES: ClassVar[tuple[str, ...]]
    BENCHMARK: ClassVar[str]  # the module of its client
    IS_READY: ClassVar[str]  # what the log then says

    def __init__(self, model: Model, is_ours: bool, folder: Path) -> None:
        self.model, self.is_ours, self.folder = model, is_ours, folder
        self.name = f"{model.name}-{'ours' if is_ours else 'stock'}"
        self.log, self.traces = folder / f"{self.name}.log", folder / f"{self.name}-traces"
        self.weights = str(folder / model.name)
        self.admin_key = secrets.token_hex()  # SGLang starts its profiler only with one

    @abc.abstractmethod
    def _command(self) -> list[str]:
        """What follows `python -m`, without the address."""

    @abc.abstractmethod
    def complete(self, prompts: list[Tokens], count: int, **sampling: Any) -> list[Tokens]:
        """`count` tokens after each prompt. Without `sampling` they are the likeliest."""

    @abc.abstractmethod
    def answer(self, prompts: list[Tokens], count: int) -> list[Answer]:
        """The likeliest tokens, with their logprobs."""

    @abc.abstractmethod
    def score(self, texts: list[Tokens], count: int) -> list[list[float]]:
        """The logprobs of the last `count` tokens of each text, read as a prompt."""

    @abc.abstractmethod
    def _bench(self, row: Row, seed: int) -> dict[str, Any]:
        """The results of the engine's own benchmark."""

    @abc.abstractmethod
    def _start_profile(self) -> None:
        """Its trace goes to `traces`."""

    def start(self) -> None:
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        entry_points.declare(self.folder, PLUGINS)
        paths = [self.folder, entry_points.ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | dict(
            PYTHONPATH=os.pathsep.join(map(str, paths)),
            PYTHONUNBUFFERED="1",
            RTKERNELS_ENABLE=str(int(self.is_ours)),
            RTKERNELS_LOSSLESS=str(int(self.model.is_lossless)),
            VLLM_NO_USAGE_STATS="1",
            VLLM_HOST_IP="127.0.0.1",
            SGLANG_HOST_IP="127.0.0.1",
            SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{self.folder}/ranks-{port}",
            GLOO_SOCKET_IFNAME="lo",
            NCCL_SOCKET_IFNAME="lo",
        )
        command = [sys.executable, "-m", *self._command(), "--host=127.0.0.1", f"--port={port}"]
        self._started = time.monotonic()
        with self.log.open("a") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def wait(self, deadline: float) -> float:
        """Gives the seconds from the command to the first token."""
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.ConnectionError):
                if self.IS_READY in self._output():
                    self.complete([[1, 2, 3]], 1)
                    return time.monotonic() - self._started
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"{self.name} did not start; see {self.log}")

    def _output(self) -> str:
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def late_builds(self) -> list[str]:
        """Our kernels that were compiled or loaded after start-up."""
        lines = self._output().partition(self.IS_READY)[2].splitlines()
        return [line for line in lines if "built " in line]

    def _post(self, route: str, **body: Any) -> requests.Response:
        key = dict(Authorization=f"Bearer {self.admin_key}")
        response = requests.post(self.url + route, json=body, headers=key, timeout=REQUEST_SECONDS)
        response.raise_for_status()
        return response

    def bench(self, row: Row, seed: int) -> dict[str, Any]:
        """Each run needs a seed of its own, or its prompts would be cached."""
        with (self.folder / "bench.log").open("a") as log, contextlib.redirect_stdout(log):
            result = self._bench(row, seed)
        if result["completed"] != row.requests:
            raise RuntimeError(f"{self.name} completed {result['completed']} of {row.requests}")
        return {name: result[name] for name in FIGURES}

    def trace(self, prompts: list[Tokens], steps: int) -> dict[str, list[float]]:
        """Each GPU kernel's launches and microseconds while these prompts get so many tokens."""
        self._start_profile()
        self.complete(prompts, steps)
        self._post("/stop_profile")
        kernels = collections.defaultdict(lambda: [0, 0.0])
        for path in self.traces.glob("*.json.gz"):
            for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]:
                if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
                    entry = kernels[event["name"][:80]]
                    entry[:] = entry[0] + 1, round(entry[1] + event["dur"], 1)
        return dict(sorted(kernels.items(), key=lambda item: -item[1][1]))
