"""Starts both servers of each model, compares their answers, and times them in turn."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.engines.models import ROWS, START, Row
from benchmarks.engines.server import Server
from benchmarks.engines.sglang_server import SglangServer
from benchmarks.engines.vllm_server import VllmServer

SERVERS: dict[str, type[Server]] = dict(vllm=VllmServer, sglang=SglangServer)
PROMPT_LENGTHS = (1, 17, 300, 700, 1500)  # five requests also leave a graph of eight padded
ANSWER_TOKENS = 24
TRACED_STEPS = 20
WARM_UP: dict[str, Any] = dict(requests=24, new_tokens=8)

Pair = tuple[Server, Server]  # stock, ours


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument(
        "prefixes", nargs="+", metavar="ID_PREFIX", help="their models must fit at once"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", required=True)
    parser.add_argument("--folder", type=Path, help="for the servers' logs and traces")
    parser.add_argument("--start-seconds", type=float, default=900, help="to wait for a server")
    arguments = parser.parse_args()
    prefixes = tuple(arguments.prefixes)
    arguments.rows = [row for row in (*ROWS, START) if row.id.startswith(prefixes)]
    if len({row.engine for row in arguments.rows}) != 1:
        parser.error("the prefixes must name rows of one engine")
    return arguments


def disagreement(writer: Server, reader: Server) -> dict[str, float]:
    """Between the logprobs of the tokens that one decodes, and the other's of them as a prompt."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(1000, size=length).tolist() for length in PROMPT_LENGTHS]
    answers = writer.answer(prompts, ANSWER_TOKENS)
    texts = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
    scores = reader.score(texts, ANSWER_TOKENS)
    errors = np.abs(np.subtract([answer.logprobs for answer in answers], scores))
    return dict(mean=float(np.mean(errors)), max=float(np.max(errors)))


def agreement(stock: Server, ours: Server) -> dict[str, Any]:
    """The engine's decode against its own prefill shows how much rounding alone accounts for."""
    sampled = dict(temperature=0.8, top_k=50, top_p=0.9, seed=1)
    draws = [ours.complete([[5, 6, 7]], 8, **sampled) for _ in range(2)]
    return dict(
        stock_with_itself=disagreement(stock, stock),
        our_decode=disagreement(ours, stock),
        our_prefill=disagreement(stock, ours),
        seed_repeats=draws[0] == draws[1],
    )


class Run:
    """Keeps `results` on disk as they come. A stage that fails does not stop the others."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.path, self.patience = arguments.json, arguments.start_seconds
        self.pool = concurrent.futures.ThreadPoolExecutor(32)
        engine = arguments.rows[0].engine
        optional = SERVERS[engine].OPTIONAL_PACKAGES
        self.results: dict[str, Any] = dict(
            gpu=torch.cuda.get_device_name(),
            versions={name: importlib.metadata.version(name) for name in (engine, "torch")},
            absent=[name for name in optional if not importlib.util.find_spec(name)],
            rows={},
            models={},
            failures=[],
        )

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        print(time.strftime("%X"), name, flush=True)
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.results["failures"].append(name)
        self.path.write_text(json.dumps(self.results, indent=1) + "\n")

    def start(self, pair: Pair) -> list[concurrent.futures.Future[float]]:
        for server in pair:
            server.start()
        return [self.pool.submit(server.wait, time.monotonic() + self.patience) for server in pair]

    def note(self, row: Row, stock: dict[str, float], ours: dict[str, float], figure: str) -> None:
        speedup = stock[figure] / ours[figure]
        self.results["rows"][row.id] = dict(figure=figure, speedup=speedup, stock=stock, ours=ours)
        verdict = "" if speedup >= row.min_speedup else f", below {row.min_speedup:g}"
        print(
            f"  {figure} {stock[figure]:.3f} -> {ours[figure]:.3f}: {speedup:.3f}{verdict}",
            flush=True,
        )

    def measure(self, pair: Pair, rows: list[Row]) -> None:
        name = pair[0].model.name
        with self.stage(f"{name}: agreement"):
            self.results["models"][name]["agreement"] = found = agreement(*pair)
            print(" ", found, flush=True)
        for row in rows:
            with self.stage(row.id):
                seed = ROWS.index(row)
                for server in pair if row.spread else ():  # Triton compiles for new batch sizes
                    server.bench(dataclasses.replace(row, **WARM_UP), seed + len(ROWS))
                self.note(row, *(server.bench(row, seed) for server in pair), row.figure)
        self.results["models"][name]["late_builds"] = pair[1].late_builds()

    def trace(self, pair: Pair) -> None:
        """After all timing, since the profiler leaves a process slower."""
        name = pair[0].model.name
        with self.stage(f"{name}: trace"):
            stock, ours = self.pool.map(lambda server: server.trace([[9] * 8], TRACED_STEPS), pair)
            self.results["models"][name]["kernels"] = dict(stock=stock, ours=ours)


def main(arguments: argparse.Namespace, folder: Path, servers: contextlib.ExitStack) -> bool:
    rows, kind = arguments.rows, SERVERS[arguments.rows[0].engine]
    run, pairs, starts = Run(arguments), {}, {}
    for model in dict.fromkeys(row.model for row in rows):
        model.save(folder / model.name)
        pairs[model] = kind(model, False, folder), kind(model, True, folder)
        starts[model] = run.start(pairs[model])
        for server in pairs[model]:
            servers.callback(server.stop)
    importlib.import_module(kind.BENCHMARK)  # while the servers start
    for model, pair in list(pairs.items()):
        with run.stage(f"{model.name}: start"):
            pairs.pop(model)
            run.results["models"][model.name] = dict(cold_start=[s.result() for s in starts[model]])
            pairs[model] = pair
    concurrent.futures.wait([start for pair in starts.values() for start in pair])
    for model, pair in pairs.items():
        run.measure(pair, [row for row in rows if row.model is model and row is not START])
        run.trace(pair)
        for server in pair:
            server.stop()
    if START in rows and START.model in pairs:
        with run.stage(START.id):
            times = [dict(seconds=start.result()) for start in run.start(pairs[START.model])]
            run.note(START, *times, "seconds")
    return not run.results["failures"]


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        raise SystemExit(not main(options, options.folder or Path(scratch), stack))
