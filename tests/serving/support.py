"""Batches on the host and on the device."""

import dataclasses
from types import SimpleNamespace

import numpy as np

import rtkernels as rk
from tests.support import assign, device, fetch


def on_host(bundle):
    """A NumPy copy of a `Batch` or a `Step`."""
    fields = {field.name: getattr(bundle, field.name) for field in dataclasses.fields(bundle)}
    return SimpleNamespace(**{k: v if k == "page_size" else fetch(v) for k, v in fields.items()})


def assert_equal(bundle, expected):
    for name, array in vars(on_host(bundle)).items():
        np.testing.assert_array_equal(array, getattr(expected, name), name)


def add(batch, prompts, slots, ids=None, max_new_tokens=99):
    return rk.serving.add_requests(
        batch,
        device([token for prompt in prompts for token in prompt], "int32"),
        cu_seqlens=device(np.cumsum([0, *map(len, prompts)])),
        slots=device(slots, "int32"),
        ids=device(slots if ids is None else ids, "int64"),
        max_new_tokens=device(max_new_tokens, "int32"),
    )


def batch_of(prompts, *, pages=64, max_len=32, page_size=4, max_drafts=0, max_new_tokens=99):
    """With a slot for each prompt."""
    sizes = dict(slots=len(prompts), max_len=max_len, page_size=page_size, max_drafts=max_drafts)
    batch = rk.serving.new_batch(device(np.arange(pages)), **sizes)
    return add(batch, prompts, np.arange(len(prompts)), max_new_tokens=max_new_tokens)


def decoding(prompts, drafts=None, **sizes):
    """As `batch_of`, once all but the last token of each prompt is in the cache."""
    if drafts is not None:
        sizes["max_drafts"] = len(drafts[0])
    batch = batch_of(prompts, **sizes)
    assign(batch.cached_lens, [max(len(prompt) - 1, 0) for prompt in prompts])
    if drafts is not None:
        assign(batch.drafts, drafts)
        assign(batch.num_drafts, (np.array(drafts) >= 0).sum(1))
    return batch


def answers(batch):
    b = on_host(batch)
    rows = zip(b.tokens, b.prompt_lens, b.lengths, strict=True)
    return [tokens[start:end].tolist() for tokens, start, end in rows]


def assert_each_page_is_in_one_place(b, pages):
    is_held = np.arange(b.block_table.shape[1]) < b.num_held[:, None]
    assert (b.block_table[~is_held] == -1).all()
    assert sorted([*b.block_table[is_held], *b.free_pages[: b.num_free[0]]]) == sorted(pages)
