"""Generation for one prompt, with the whole decode step, sampling too, in a CUDA graph.

The step is the model's own forward over a cache whose length lives on the device. A model whose
step cannot be replayed goes through transformers' `generate`.
"""

import functools
import inspect
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

import rtkernels as rk
from rtkernels.transformers import _loading
from rtkernels.transformers._attention import NAME
from rtkernels.transformers._cache import CacheLayer, Position

# What the graph's step follows of a generation config, and what does not bear on one sequence.
_FOLLOWED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "eos_token_id"),
    *("bos_token_id", "pad_token_id", "max_length", "max_new_tokens", "use_cache"),
    *("cache_implementation", "output_attentions", "output_hidden_states", "transformers_version"),
    "_from_model_config",
}
_DEFAULT_TOP_K = 50  # transformers'


def why_no_graph(model: Any, settings: Any) -> str | None:
    text = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or text._attn_implementation != NAME:
        return "it is not a decoder on our attention"
    if not model._can_compile_fullgraph:
        return "transformers does not trace it whole"
    kinds = set(map(type, transformers.StaticCache(model.config, 1).layers))
    if not kinds <= {StaticLayer, StaticSlidingWindowLayer}:
        return "it caches more than keys and values"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is on several devices"
    if others := settings.to_diff_dict().keys() - _FOLLOWED:
        return f"its generation config has {min(others)}"
    return None


class Decoder:
    """Runs the prompt when it is made. Each `step` then puts one more token into `history`."""

    def __init__(self, model: Any, prompt: list[int], count: int, settings: Any, seed: int) -> None:
        self.model, self.settings, self.seed = model, settings, seed
        capacity, self.prompt_length = len(prompt) + count + 1, len(prompt)
        self.history = torch.tensor([prompt + [-1] * (count + 2)], device=model.device)
        self.position = Position(len(prompt), model.device)
        cache = transformers.StaticCache(model.config, capacity)
        cache.layers = [CacheLayer(capacity, self.position) for _ in cache.layers]
        accepted = inspect.signature(model.forward).parameters
        self.options = {"cache" if "cache" in accepted else "past_key_values": cache}
        self.options |= dict(logits_to_keep=1) if "logits_to_keep" in accepted else {}
        self.token = self.history[:, : len(prompt)]
        self._advance(self._logits())
        self.token = self.history[:, len(prompt), None].clone()
        self.position.slots = self.position.length.view(1)

    def _logits(self) -> torch.Tensor:
        positions = self.position.slots[None]
        output = self.model(self.token, position_ids=positions, use_cache=True, **self.options)
        return output.logits[:, -1]

    def _advance(self, logits: torch.Tensor) -> torch.Tensor:
        settings, length = self.settings, self.position.length
        length += self.token.shape[1]
        if (penalty := settings.repetition_penalty or 1.0) != 1.0:
            logits = rk.apply_penalties(logits.float(), self.history, repetition=penalty)
        temperature = 1.0 if settings.temperature is None else settings.temperature
        token = rk.sample(
            logits,
            seed=self.seed,
            offset=length,
            temperature=temperature if settings.do_sample else 0.0,
            top_k=_DEFAULT_TOP_K if settings.top_k is None else settings.top_k,
            top_p=1.0 if settings.top_p is None else settings.top_p,
            min_p=settings.min_p or 0.0,
        )[None].long()
        self.history.index_copy_(1, length.view(1), token)
        return token

    def step(self) -> None:
        self.token.copy_(self._advance(self._logits()))

    def captured(self) -> Callable[[], None] | None:
        """A function that replays `step`; None without a GPU, or if the model waits for it."""
        if not self.token.is_cuda:
            return None
        self._logits()  # compiles the kernels, and changes nothing that the step will not
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._logits()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        return graph.replay

    def tokens(self, count: int, step: Callable[[], None]) -> Iterator[int]:
        """After the first token, each step is launched before the last one's is waited for."""
        yield int(self.token)
        if count > 1:
            step()
        is_cuda = self.token.is_cuda
        host = torch.empty((1, 1), dtype=self.token.dtype, device="cpu", pin_memory=is_cuda)
        copied = torch.cuda.Event() if is_cuda else None
        for left in reversed(range(count - 1)):
            host.copy_(self.token, non_blocking=True)
            if copied is not None:
                copied.record()
            if left:
                step()
            if copied is not None:
                copied.synchronize()
            yield int(host)


class Speed(NamedTuple):
    tokens: int
    per_second: float | None  # after the first
    note: str


class _Printer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)


@torch.no_grad()
def print_answer(
    model: Any, tokenizer: Any, prompt: list[int], count: int, settings: Any, seed: int
) -> Speed:
    printer, tokens = _Printer(tokenizer), torch.tensor([prompt], device=model.device)
    if reason := why_no_graph(model, settings):
        transformers.set_seed(seed)
        settings.update(max_new_tokens=count, max_length=None)
        inputs = dict(input_ids=tokens, attention_mask=torch.ones_like(tokens))
        model.generate(**inputs, generation_config=settings, streamer=printer)
    else:
        decoder, stops = Decoder(model, prompt, count, settings, seed), settings.eos_token_id
        if (replay := decoder.captured()) is None:
            reason = "its step waits for the GPU" if tokens.is_cuda else "there is no GPU"
        printer.put(tokens)
        for token in decoder.tokens(count, replay or decoder.step):
            printer.put(torch.tensor([token]))
            if token in (stops if isinstance(stops, list) else [stops]):
                break
        printer.end()
    first, *_ = times = printer.times
    speed = (len(times) - 1) / (times[-1] - first) if len(times) > 1 else None
    return Speed(len(times), speed, f"no CUDA graph: {reason}" if reason else "in a CUDA graph")


@torch.no_grad()
def exercise(model: Any, tokens: int) -> None:
    """For `rtkernels tune`: the calls of a prompt of so many tokens, and of the step after it."""
    text, settings = model.config.get_text_config(decoder=True), model.generation_config
    tokens = min(tokens, getattr(text, "max_position_embeddings", tokens + 2) - 2)
    prompt = torch.randint(text.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
    if why_no_graph(model, settings):
        prompt = prompt.to(model.device)
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2)
    else:
        Decoder(model, prompt[0].tolist(), 2, settings, seed=0).step()


def run(
    name: str,
    prompt: str,
    *,
    raw: bool,
    count: int,
    seed: int,
    sampling: dict[str, Any],
    **load: Any,
) -> Speed:
    folder, gguf_file = _loading.locate(name, load.get("gguf_file"))
    open_tokenizer = functools.partial(transformers.AutoTokenizer.from_pretrained, folder)
    model = rk.transformers.load(name, **load)
    if not model.can_generate():
        raise ValueError(f"{name} is a {type(model).__name__}, which does not generate text")
    tokenizer = open_tokenizer(gguf_file=gguf_file) if gguf_file else open_tokenizer()
    if tokenizer.chat_template and not raw:
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        tokens = tokenizer(prompt)["input_ids"]
    if not tokens:
        raise ValueError(f"the tokenizer of {name} makes no tokens of the prompt")
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit and len(tokens) >= limit:
        raise ValueError(f"the prompt has {len(tokens)} tokens; the model's limit is {limit}")
    settings = model.generation_config
    if sampling.get("temperature") == 0:
        sampling = dict(do_sample=False)
    elif sampling:
        sampling = sampling | dict(do_sample=True)
    settings.update(**sampling)
    count = min(count, limit - len(tokens)) if limit else count
    return print_answer(model, tokenizer, tokens, count, settings, seed)
