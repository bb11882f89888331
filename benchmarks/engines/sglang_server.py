"""`sglang serve`, timed by `sglang.benchmark.server_traffic`."""

import argparse
import importlib
import os
from typing import Any

from benchmarks.engines.models import Row
from benchmarks.engines.server import MAX_TOKENS, Answer, Server, Tokens


def _logprobs(entries: list[list[Any]]) -> list[float]:
    return [logprob for logprob, *_ in entries]


class SglangServer(Server):
    OPTIONAL_PACKAGES = ("flashinfer", "deep_gemm", "cutlass", "humming", "tilelang", "quack")
    BENCHMARK = "sglang.benchmark.server_traffic"
    IS_READY = "The server is fired up"

    def _command(self) -> list[str]:
        return [
            *("sglang.cli.main", "serve", f"--model-path={self.weights}", "--load-format=dummy"),
            f"--context-length={MAX_TOKENS}",
            f"--kv-cache-dtype={'fp8_e4m3' if self.model.has_fp8_cache else 'auto'}",
            f"--max-total-tokens={self.model.cache_tokens}",
            "--mem-fraction-static=0.99",  # of what is free, which other servers lessen meanwhile
            f"--admin-api-key={self.admin_key}",
            "--log-level-http=warning",
        ]

    def _generate(self, prompts: list[Tokens], sampling: dict[str, Any], **options: Any) -> Any:
        settings = dict(temperature=0.0, ignore_eos=True) | sampling
        return self._post(
            "/generate", input_ids=prompts, sampling_params=settings, **options
        ).json()

    def complete(self, prompts: list[Tokens], count: int, **sampling: Any) -> list[Tokens]:
        sampling.update(max_new_tokens=count, sampling_seed=sampling.pop("seed", None))
        return [output["output_ids"] for output in self._generate(prompts, sampling)]

    def answer(self, prompts: list[Tokens], count: int) -> list[Answer]:
        return [
            Answer(output["output_ids"], _logprobs(output["meta_info"]["output_token_logprobs"]))
            for output in self._generate(prompts, dict(max_new_tokens=count), return_logprob=True)
        ]

    def score(self, texts: list[Tokens], count: int) -> list[list[float]]:
        from_start = dict(return_logprob=True, logprob_start_len=0)
        outputs = self._generate(texts, dict(max_new_tokens=1), **from_start)
        return [_logprobs(o["meta_info"]["input_token_logprobs"][-count:]) for o in outputs]

    def _bench(self, row: Row, seed: int) -> dict[str, Any]:
        """This client draws each length between the longest and a share of it."""
        client, parser = importlib.import_module(self.BENCHMARK), argparse.ArgumentParser()
        client.TrafficArgs.add_cli_args(parser)
        most, least = 1 + row.spread, 1 - row.spread
        arguments = [
            *(f"--base-url={self.url}", f"--model={self.weights}", "--dataset-name=random-ids"),
            *(f"--num-prompts={row.requests}", f"--random-range-ratio={least / most}"),
            f"--random-input-len={round(most * row.prompt_tokens)}",
            f"--random-output-len={round(most * row.new_tokens)}",
            *(f"--seed={seed}", "--tokenize-prompt", "--warmup-requests=0", "--disable-tqdm"),
            f"--output-file={os.devnull}",
        ]
        return client.run_benchmark(client.TrafficArgs.from_cli_args(parser.parse_args(arguments)))

    def _start_profile(self) -> None:
        self._post("/start_profile", output_dir=str(self.traces), with_stack=False)
