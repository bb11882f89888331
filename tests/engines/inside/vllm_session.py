"""Serves jobs with vLLM."""

import gc
import sys
from unittest import mock

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry

from tests.engines.inside import watch
from tests.engines.inside.jobs import answer_jobs

# GLM's text model imports these processors.
NEED_TORCHVISION = ("glm4v", "image"), ("glm4v", "video"), ("qwen2_vl", "image")


def describe(output):
    (completion,) = output.outputs
    steps = completion.logprobs or []
    return dict(
        prompt=output.prompt_token_ids,
        tokens=list(completion.token_ids),
        logprobs=[{token: entry.logprob for token, entry in step.items()} for step in steps],
        cached=output.num_cached_tokens,
    )


def serve(rounds, asks=(), **options):
    """`asks` has the names of a worker's methods, each with its arguments."""
    watch.prepared.clear()
    llm = LLM(skip_tokenizer_init=True, disable_log_stats=False, **options)
    results = []
    for requests in rounds:
        prompts = [dict(prompt_token_ids=request.pop("prompt")) for request in requests]
        folders = [request.pop("adapter", None) for request in requests]
        adapters = [
            folder and LoRARequest(folder, 1 + i, folder) for i, folder in enumerate(folders)
        ]
        settings = [SamplingParams(ignore_eos=True, **request) for request in requests]
        outputs = llm.generate(prompts, settings, lora_request=adapters, use_tqdm=False)
        results.append(list(map(describe, outputs)))
    counters = {m.name: m.value for m in llm.get_metrics() if hasattr(m, "value")}
    first_worker, *_ = llm.collective_rpc("observations")
    first_worker |= {name: llm.collective_rpc(name, args=args)[0] for name, *args in asks}
    llm.llm_engine.engine_core.shutdown()
    overlaps = llm.llm_engine.vllm_config.scheduler_config.async_scheduling
    return dict(first_worker, rounds=results, counters=counters, overlaps=overlaps)


def clean_up():
    cleanup_dist_env_and_memory()
    gc.freeze()  # vLLM collects often, and that is slow over all that it has imported


if __name__ == "__main__":
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import all again
    for model, kind in NEED_TORCHVISION:
        sys.modules[f"transformers.models.{model}.{kind}_processing_{model}"] = mock.MagicMock()
    gc.freeze()
    answer_jobs(serve, clean_up)
