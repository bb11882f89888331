"""The generation loop: one prefill for all prompts, then a graph replay per token."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

import rtkernels as rk

from .arrays import as_graph, overwrite, upload, xp
from .model import Cache, Model

PAGE_SIZE = 16


def new_cache(model: Model, lengths: Sequence[int]) -> Cache:
    """A pool with the pages that requests of these lengths need. It may start as garbage."""
    model.check_length(max(lengths))
    needs = [-(-length // PAGE_SIZE) for length in lengths]
    free_pages = iter(range(sum(needs)))
    table = np.full((len(needs), max(needs)), -1)
    for row, pages in zip(table, needs, strict=True):
        row[:pages] = list(itertools.islice(free_pages, pages))
    shape = (2, len(model.layers), sum(needs), PAGE_SIZE, model.kv_heads, model.head_dim)
    pool = xp.empty(shape, model.embedding.dtype)
    return Cache(pool[0], pool[1], upload(table, "int32"))


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    stop_tokens: Collection[int] = (),
    **sampling: Any,
) -> Iterator[list[int | None]]:
    """Each step's token for every prompt, or None once it has stopped.

    `sampling` is the seed and any other options of `rk.sample`.
    """
    lengths = np.array([len(prompt) for prompt in prompts], "int32")
    starts = np.cumsum([0, *lengths])
    cache = new_cache(model, [length + max_tokens for length in lengths])
    seq_lens = upload(lengths.copy(), "int32")

    prompt_tokens = upload(np.concatenate(prompts), "int32")
    last_rows = upload(starts[1:] - 1, "int32")
    logits = model.forward(prompt_tokens, cache, seq_lens, upload(starts, "int32"), last_rows)
    # A request's length grows with every step, so it also serves as the offset of its draws.
    tokens = rk.sample(logits, offset=seq_lens, **sampling)

    def step() -> None:
        rk.sample(model.forward(tokens, cache, seq_lens), offset=seq_lens, out=tokens, **sampling)

    decode = as_graph(step)
    running = np.ones(len(prompts), bool)
    for count in range(1, max_tokens + 1):
        drawn = tokens.tolist()
        running &= [token not in stop_tokens for token in drawn]
        yield [token if runs else None for token, runs in zip(drawn, running, strict=True)]
        if count == max_tokens or not running.any():
            return
        overwrite(seq_lens, (lengths + count) * running)  # a length of 0 idles a row
        decode()
