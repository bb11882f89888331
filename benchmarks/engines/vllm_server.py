"""`vllm serve`, timed by `vllm bench serve`."""

import asyncio
import importlib
import json
from typing import Any

from benchmarks.engines.models import Row
from benchmarks.engines.server import MAX_TOKENS, REQUEST_SECONDS, Answer, Server, Tokens


class VllmServer(Server):
    OPTIONAL_PACKAGES = ("flashinfer", "deep_gemm", "cutlass", "humming", "tilelang")
    BENCHMARK = "vllm.benchmarks.serve"
    IS_READY = "Application startup complete"

    def _command(self) -> list[str]:
        profiler = dict(
            profiler="torch", torch_profiler_dir=str(self.traces), torch_profiler_with_stack=False
        )
        return [
            *("vllm.entrypoints.cli.main", "serve", self.weights, "--load-format=random"),
            f"--max-model-len={MAX_TOKENS}",
            f"--kv-cache-dtype={'fp8' if self.model.has_fp8_cache else 'auto'}",
            f"--kv-cache-memory-bytes={int(self.model.cache_gib * 2**30)}",
            "--gpu-memory-utilization=0.02",
            "--disable-uvicorn-access-log",
            f"--profiler-config={json.dumps(profiler)}",
        ]

    def _choices(self, prompts: list[Tokens], **options: Any) -> list[dict[str, Any]]:
        settings = dict(temperature=0.0, ignore_eos=True, return_token_ids=True) | options
        return self._post("/v1/completions", prompt=prompts, **settings).json()["choices"]

    def complete(self, prompts: list[Tokens], count: int, **sampling: Any) -> list[Tokens]:
        return [c["token_ids"] for c in self._choices(prompts, max_tokens=count, **sampling)]

    def answer(self, prompts: list[Tokens], count: int) -> list[Answer]:
        choices = self._choices(prompts, max_tokens=count, logprobs=0)
        return [Answer(c["token_ids"], c["logprobs"]["token_logprobs"]) for c in choices]

    def score(self, texts: list[Tokens], count: int) -> list[list[float]]:
        choices = self._choices(texts, max_tokens=1, prompt_logprobs=0)
        return [
            [choice["prompt_logprobs"][i][str(text[i])]["logprob"] for i in range(-count, 0)]
            for text, choice in zip(texts, choices, strict=True)
        ]

    def _bench(self, row: Row, seed: int) -> dict[str, Any]:
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        client, parser = importlib.import_module(self.BENCHMARK), FlexibleArgumentParser()
        client.add_cli_args(parser)
        arguments = [
            *(f"--base-url={self.url}", f"--model={self.weights}", "--dataset-name=random"),
            *(f"--num-prompts={row.requests}", f"--random-range-ratio={row.spread}"),
            *(f"--random-input-len={row.prompt_tokens}", f"--random-output-len={row.new_tokens}"),
            *(f"--seed={seed}", "--temperature=0", "--disable-tqdm"),
        ]
        run = client.main_async(parser.parse_args(arguments))
        return asyncio.run(asyncio.wait_for(run, REQUEST_SECONDS))

    def _start_profile(self) -> None:
        self._post("/start_profile")
