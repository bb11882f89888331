"""transformers' models with random weights, with our kernels and without, in wall time."""

import contextlib
import copy
import io
import tempfile
import time
import types
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import rtkernels as rk
from benchmarks.harness import Result, Row
from benchmarks.timing import Time

LAYERS = 4  # of each model's real width; more would only repeat them
CONFIGS = {
    "llama": dict(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8),
    "qwen3_moe": dict(head_dim=128),  # its defaults are those of Qwen3-30B-A3B
}
NEW_TOKENS = 32
ROUNDS = 3

WHOLE_MODELS = {
    "llama": dict(CONFIGS["llama"], num_hidden_layers=32, vocab_size=128_256),
    "qwen3_moe": dict(CONFIGS["qwen3_moe"], num_hidden_layers=48, norm_topk_prob=True),
}
EXPERT_SETS = 4  # which the layers take in turn, to save memory; each is 24 times the size of L2
PROMPT, ANSWER = 32, 64
UNTIMED = 4  # the first tokens of `generate`, in which torch may record its CUDA graphs again
AWQ_GROUP, AWQ_ORDER = 128, (0, 2, 4, 6, 1, 3, 5, 7)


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
        _assert_near(ours, theirs)

    def measure(self) -> Result:
        calls = (partial(model.generate, **self.inputs, **self.options) for model in self.models)
        return Result(*(min(_wall_us(call) for _ in range(ROUNDS)) for call in calls))


def _wall_us(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start)


def _assert_near(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    error = (ours - theirs).norm() / theirs.norm()
    assert error < 0.2, f"the logits are off by {error:.2f}"  # near ties pick other experts


def _whole_model(model_type: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(
        model_type, **WHOLE_MODELS[model_type], eos_token_id=None
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    layers = model.model.layers
    for index, layer in enumerate(layers if model_type == "qwen3_moe" else ()):
        layer.mlp.experts = layers[index % EXPERT_SETS].mlp.experts
    for parameter in model.to_empty(device="cuda").parameters():
        parameter.data.normal_(mean=float(parameter.ndim == 1), std=0.01)
    model.model.embed_tokens.weight.data.normal_()  # else rounding errors grow from layer to layer
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to("cuda")
    return model.eval()


def _as_awq(model: Any) -> Any:
    """Gives its layers random 4-bit weights, and loads those from a folder in AWQ's layout."""

    def packed(codes: torch.Tensor) -> torch.Tensor:
        nibbles = codes.unflatten(1, (-1, 8))[..., AWQ_ORDER].to(torch.uint8)
        return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).flatten(1).view(torch.int32)

    tensors = {}
    for name, weight in model.state_dict().items():
        if not name.endswith("_proj.weight"):
            tensors[name] = weight.half().cpu()
            continue
        rows, columns = weight.shape
        codes = torch.randint(16, (columns // AWQ_GROUP, AWQ_GROUP, rows), device="cuda")
        zeros = torch.randint_like(codes[:, 0], 7, 9)
        scales = (1 + torch.rand_like(zeros, dtype=torch.float16)) / 700
        weight.copy_(((codes - zeros[:, None]) * scales[:, None]).flatten(0, 1).T)
        parts = dict(qweight=packed(codes.flatten(0, 1)), qzeros=packed(zeros), scales=scales)
        tensors |= {name.removesuffix("weight") + key: part.cpu() for key, part in parts.items()}
    config = copy.deepcopy(model.config)
    config.quantization_config = dict(quant_method="awq", bits=4, group_size=AWQ_GROUP)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(tensors, Path(folder, "model.safetensors"))
        return rk.transformers.load(folder, dtype="float16")


class Eager:
    """The time per token of `model.generate` for one prompt."""

    def __init__(self, model_type: str) -> None:
        self.original = _whole_model(model_type)
        self.prompt = torch.randint(self.original.config.vocab_size, (1, PROMPT), device="cuda")

    @cached_property
    def model(self) -> Any:
        return rk.transformers.patch(copy.deepcopy(self.original))

    @torch.no_grad()
    def verify(self) -> None:
        _assert_near(*(model(self.prompt).logits.float() for model in (self.model, self.original)))

    def generate_us(self, model: Any, **options: Any) -> float:
        starts = []

        def note_start(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if tokens.shape[1] == PROMPT + UNTIMED - 1:
                torch.cuda.synchronize()
                starts.append(time.perf_counter())
            return scores

        options |= dict(max_new_tokens=ANSWER, do_sample=False, logits_processor=[note_start])
        model.generate(self.prompt, attention_mask=torch.ones_like(self.prompt), **options)
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - starts[0]) / (ANSWER - UNTIMED)

    def ours(self) -> float:
        return self.generate_us(self.model)

    def baselines(self) -> list[Callable[[], float]]:
        return [partial(self.generate_us, self.original)]

    def measure(self) -> Result:
        return Result(_median(self.ours), min(map(_median, self.baselines())))


class Command(Eager):
    """That of `rtkernels generate`, against a static cache and `torch.compile`."""

    def __init__(self, model_type: str, awq: bool = False) -> None:
        super().__init__(model_type)
        if awq:
            self.model = _as_awq(self.original)

    def ours(self) -> float:
        from rtkernels.transformers._generation import print_answer

        tokenizer = types.SimpleNamespace(decode=lambda tokens, **_: " ".join(map(str, tokens)))
        prompt, settings = self.prompt[0].tolist(), self.model.generation_config
        with contextlib.redirect_stdout(io.StringIO()):
            speed = print_answer(self.model, tokenizer, prompt, ANSWER, settings, seed=0)
        return 1e6 / speed.per_second

    def compiled_us(self, experts: str | None) -> float:
        if experts:
            self.original.set_experts_implementation(experts)
            self.original._optimize_model_for_decode = contextlib.nullcontext  # it would switch
        return self.generate_us(self.original, cache_implementation="static")

    def baselines(self) -> list[Callable[[], float]]:
        has_experts = self.original.config.model_type == "qwen3_moe"
        choices = ("batched_mm", "grouped_mm") if has_experts else (None,)
        return [partial(self.compiled_us, experts) for experts in choices]


def _median(run: Callable[[], float]) -> Time:
    run()  # compiles
    return Time.of([run() for _ in range(ROUNDS)])


ROWS = [
    *(
        Row(f"transformers/{model_type}-{job}", 0, partial(Patched, model_type, *sizes))
        for model_type in CONFIGS
        for job, sizes in [("prefill", (1, 8192, 1)), ("decode", (8, 128, NEW_TOKENS))]
    ),
    Row("transformers/llama8b", 1.25, partial(Command, "llama")),
    Row("transformers/llama8b-awq", 2.8, partial(Command, "llama", awq=True)),
    Row("transformers/qwen3-30b", 1.8, partial(Command, "qwen3_moe")),
    Row("transformers/llama8b-eager", 1.8, partial(Eager, "llama")),
]
