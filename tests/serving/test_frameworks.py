"""A whole step in torch and JAX, where several ops update the same batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import rtkernels as rk
from tests.torch_support import to_torch


def run_step(batch):
    """Of a model that counts to 2, again and again."""
    batch, step = rk.serving.schedule_step(batch, max_tokens=4)
    tokens = (step.tokens[step.output_rows] + 1) % 3
    return rk.serving.ngram_draft(rk.serving.advance_batch(batch, step, tokens))


@pytest.mark.parametrize(
    ("convert", "trace"),
    [
        (jnp.asarray, lambda function: jax.jit(function, donate_argnums=0)),
        (to_torch, lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")),
    ],
    ids=["jax", "torch"],
)
def test_a_traced_step(convert, trace):
    pages, prompt = (convert(np.arange(size, dtype="int32")) for size in (4, 3))
    batch = rk.serving.new_batch(pages, slots=2, max_len=13, page_size=4, max_drafts=2)
    batch = rk.serving.add_requests(batch, prompt, slots=1, ids=0, max_new_tokens=99)
    step = trace(run_step)
    for _ in range(5):
        batch = step(batch)
    assert batch.tokens[1].tolist() == [position % 3 for position in range(13)]
    assert batch.num_free.tolist() == [4]


def test_a_batch_of_tensors_publishes_to_a_numpy_mailbox():
    pages, prompt = (to_torch(np.arange(size)) for size in (4, 3))
    batch = rk.serving.new_batch(pages, slots=1, max_len=8, page_size=4)
    batch = rk.serving.add_requests(batch, prompt, slots=0, ids=7, max_new_tokens=9)
    mailbox = rk.serving.pinned_empty((1, 10), "int32")
    reader = rk.serving.TokenReader(mailbox)
    batch, _ = rk.serving.publish_tokens(run_step(batch), mailbox)
    assert batch.num_published.tolist() == [1]
    assert reader.poll() == [(7, 0, [0], rk.serving.Status.RUNNING)]
