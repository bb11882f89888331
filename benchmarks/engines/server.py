"""One `vllm serve` process, on loopback."""

import argparse
import asyncio
import collections
import contextlib
import gzip
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import requests

from benchmarks.engines import entry_points
from benchmarks.engines.models import Model, Row

PLUGINS = {"vllm.general_plugins": "benchmarks.engines.random_weights:register"}
REQUEST_SECONDS = 120
IS_READY = "Application startup complete"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """vLLM's defaults, apart from the sizes that let servers share a GPU."""

    def __init__(self, model: Model, is_ours: bool, folder: Path) -> None:
        self.model, self.is_ours, self.folder = model, is_ours, folder
        self.name = f"{model.name}-{'ours' if is_ours else 'stock'}"
        self.log, self._traces = folder / f"{self.name}.log", folder / f"{self.name}-traces"
        self._weights = str(folder / model.name)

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
            GLOO_SOCKET_IFNAME="lo",
            NCCL_SOCKET_IFNAME="lo",
        )
        profiler = dict(
            profiler="torch", torch_profiler_dir=str(self._traces), torch_profiler_with_stack=False
        )
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", self._weights),
            *("--host=127.0.0.1", f"--port={port}", "--load-format=random", "--max-model-len=8192"),
            *(
                f"--kv-cache-memory-bytes={int(self.model.cache_gib * 2**30)}",
                "--disable-uvicorn-access-log",
            ),
            *("--gpu-memory-utilization=0.02", f"--profiler-config={json.dumps(profiler)}"),
            *self.model.flags,
        ]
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
                if IS_READY in self._output():
                    self.complete([[1, 2, 3]], max_tokens=1)
                    return time.monotonic() - self._started
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"{self.name} did not start; see {self.log}")

    def _output(self) -> str:
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def late_builds(self) -> list[str]:
        """Our kernels that were compiled or loaded after start-up."""
        lines = self._output().partition(IS_READY)[2].splitlines()
        return [line for line in lines if "built " in line]

    def _post(self, route: str, **body: Any) -> requests.Response:
        response = requests.post(self.url + route, json=body, timeout=REQUEST_SECONDS)
        response.raise_for_status()
        return response

    def complete(self, prompts: list[list[int]], **options: Any) -> list[dict[str, Any]]:
        settings = dict(temperature=0.0, ignore_eos=True, return_token_ids=True) | options
        return self._post("/v1/completions", prompt=prompts, **settings).json()["choices"]

    def bench(self, row: Row, seed: int) -> dict[str, Any]:
        """`vllm bench serve`. Each run needs a seed of its own, or its prompts would be cached."""
        from vllm.benchmarks import serve
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser: argparse.ArgumentParser = FlexibleArgumentParser()
        serve.add_cli_args(parser)
        arguments = [
            *(f"--base-url={self.url}", f"--model={self._weights}", "--dataset-name=random"),
            *(f"--num-prompts={row.requests}", f"--random-range-ratio={row.spread}"),
            *(f"--random-input-len={row.prompt_tokens}", f"--random-output-len={row.new_tokens}"),
            *(f"--seed={seed}", "--temperature=0", "--disable-tqdm"),
        ]
        with (self.folder / "bench.log").open("a") as log, contextlib.redirect_stdout(log):
            run = serve.main_async(parser.parse_args(arguments))
            result = asyncio.run(asyncio.wait_for(run, REQUEST_SECONDS))
        if result["completed"] != row.requests:
            raise RuntimeError(f"{self.name} completed {result['completed']} of {row.requests}")
        kept = (
            "duration",
            "median_itl_ms",
            "median_tpot_ms",
            "median_ttft_ms",
            "total_output_tokens",
        )
        return {name: result[name] for name in kept}

    def trace(self, prompts: list[list[int]], steps: int) -> dict[str, list[float]]:
        """Each GPU kernel's launches and microseconds while these prompts get so many tokens."""
        self._post("/start_profile")
        self.complete(prompts, max_tokens=steps)
        self._post("/stop_profile")
        kernels = collections.defaultdict(lambda: [0, 0.0])
        for path in self._traces.glob("*.json.gz"):
            for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]:
                if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
                    entry = kernels[event["name"][:80]]
                    entry[:] = entry[0] + 1, round(entry[1] + event["dur"], 1)
        return dict(sorted(kernels.items(), key=lambda item: -item[1][1]))
