"""Serves jobs with SGLang. Its processes are forked, so that it is imported only once."""

import multiprocessing
import os
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from tests.engines.inside import graphs, watch
from tests.engines.inside.jobs import answer_jobs

if torch.version.cuda is None:  # then torchvision's library, which defines these, cannot load
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import scheduler
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_schedule

from tests.engines.inside import sglang_overlap
from tests.engines.inside.sglang_platform import pass_for_hopper


def observations_file():
    return Path(os.environ["OBSERVATIONS"])


def note(runner):
    seen = dict(watch.seen(), table=runner.rtkernels_report.rows())
    seen.update(has_window_pool=getattr(runner.attn_backend, "has_window_pool", None))
    seen.update(overlaps=get_schedule().launches_before_result)
    Path(f"{observations_file()}.{os.getpid()}").write_bytes(pickle.dumps(seen))
    os.replace(f"{observations_file()}.{os.getpid()}", observations_file())


def watch_runner():
    """The scheduler's process notes what it has seen at the start, and after each step."""
    init_graphs = ModelRunner.init_cuda_graphs

    def init_cuda_graphs(self, *args, **options):
        if not self.is_draft_worker:
            watch.start()
        # Unlike its name, this device is not sent to the CPU's compiler.
        with mock.patch.object(self, "device", torch.device("cpu")), graphs.without_kernels():
            init_graphs(self, *args, **options)

    def noted(method):
        def run_and_note(self, *args, **options):
            result = method(self, *args, **options)
            if not self.is_draft_worker:
                note(self)
            return result

        return run_and_note

    watch.install()
    graphs.install()
    ModelRunner.init_cuda_graphs = noted(init_cuda_graphs)
    ModelRunner.forward, ModelRunner.sample = map(noted, (ModelRunner.forward, ModelRunner.sample))


def describe(prompt, output):
    info = output["meta_info"]
    return dict(
        prompt=prompt,
        tokens=output["output_ids"],
        logprobs=[{token: x for x, token, _ in step} for step in info["output_top_logprobs"]],
        cached=info["cached_tokens"],
        verify_steps=info.get("spec_verify_ct"),
        preemptions=info["num_retractions"],
    )


def answer(engine, requests):
    prompts = [request.pop("prompt") for request in requests]
    counts = [request.pop("logprobs") for request in requests]
    settings = [dict(max_new_tokens=r.pop("max_tokens"), ignore_eos=True, **r) for r in requests]
    outputs = engine.generate(
        input_ids=prompts, sampling_params=settings, return_logprob=True, top_logprobs_num=counts
    )
    return list(map(describe, prompts, outputs))


def serve(rounds, model, preempts=False, target=None, **options):
    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = preempts, 1
    if target:
        os.environ["RTKERNELS_TARGET"] = target
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            SGLANG_CPU_OMP_THREADS_BIND="0|1",
            OBSERVATIONS=f"{folder}/observations",
            SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{folder}/ranks",
        )
        with Engine(model_path=model, skip_tokenizer_init=True, **options) as engine:
            results = [answer(engine, requests) for requests in rounds]
        return dict(pickle.loads(observations_file().read_bytes()), rounds=results)


def serve_in_child(**job):
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(serve, **job).result()


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    torch.compiler.set_stance("force_eager")  # a graph cannot hold Inductor's kernels for the CPU
    pass_for_hopper()
    sglang_overlap.install()
    watch_runner()
    answer_jobs(serve_in_child)
