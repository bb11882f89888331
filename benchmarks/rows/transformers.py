"""A transformers model with random weights, patched against unpatched (SDPA), in wall time."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rtkernels as rk
from benchmarks.harness import Result, Row

LAYERS = 4  # of each model's real width; more would only repeat them
CONFIGS = {
    "llama": dict(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8),
    "qwen3_moe": dict(head_dim=128),  # its defaults are those of Qwen3-30B-A3B
}
NEW_TOKENS = 32
ROUNDS = 3


class Patched:
    """`generate` for a left-padded batch; with one new token, that is the prefill alone."""

    def __init__(self, model_type: str, batch: int, prompt: int, new_tokens: int) -> None:
        import transformers

        sizes = dict(CONFIGS[model_type], num_hidden_layers=LAYERS, vocab_size=32_000)
        config = transformers.AutoConfig.for_model(model_type, **sizes, eos_token_id=None)
        with torch.device("cuda"):
            original = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self.inputs = dict(
                input_ids=torch.randint(config.vocab_size, (batch, prompt)),
                attention_mask=(torch.arange(prompt) >= torch.arange(batch)[:, None]).long(),
            )
        self.models = rk.transformers.patch(copy.deepcopy(original.eval())), original
        self.options = dict(max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)

    @torch.no_grad()
    def verify(self) -> None:
        ours, theirs = (model(**self.inputs).logits[:, -64:].float() for model in self.models)
        assert (
            ours - theirs
        ).norm() < 0.2 * theirs.norm()  # near ties send tokens to other experts

    def measure(self) -> Result:
        calls = (partial(model.generate, **self.inputs, **self.options) for model in self.models)
        return Result(*(min(_wall_us(call) for _ in range(ROUNDS)) for call in calls))


def _wall_us(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start)


ROWS = [
    Row(f"transformers/{model_type}-{job}", 0, partial(Patched, model_type, *sizes))
    for model_type in CONFIGS
    for job, sizes in [("prefill", (1, 8192, 1)), ("decode", (8, 128, NEW_TOKENS))]
]
