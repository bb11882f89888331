"""Equal inputs give equal bits, and with `batch_invariant` so do equal requests."""

import copy

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import MIXED, Batch
from tests.support import assert_same_bits, device

TOKENS, KEYS = 150, 700


def test_the_same_call_gives_the_same_bits(rng):
    arguments = Batch(rng, [*MIXED, (1, 3000)]).paged()
    assert_same_bits(rk.paged_attention(**arguments), rk.paged_attention(**arguments))


def chunk_of(batch, first, end):
    """The last request's tokens from `first` to `end` alone, with the keys up to the last's."""
    chunk, keys = copy.deepcopy(batch), KEYS - TOKENS + end
    chunk.query_counts, chunk.key_counts = [end - first], [keys]
    for operand, part in (
        (chunk.q, np.s_[first:end]),
        (chunk.k, np.s_[:keys]),
        (chunk.v, np.s_[:keys]),
    ):
        for field in vars(operand).keys() & {"values", "codes", "scales"}:
            setattr(operand, field, [getattr(operand, field)[-1][part]])
    return chunk


@pytest.mark.parametrize("variant", ["plain", "window and sinks", "quantized and capped"])
def test_a_tokens_bits_depend_on_its_request_alone(rng, variant):
    quant = ("e4m3", "token") if "quantized" in variant else None
    batch = Batch(rng, [*MIXED, (TOKENS, KEYS)], quant=quant)
    options = dict(causal=True, batch_invariant=True, softcap=20.0 if quant else None)
    if "window" in variant:
        options.update(window=(200, 0), sinks=device([0, 1, 2, 3], "float32"))
    together = [array[-TOKENS:] for array in batch.check(batch.paged(), **options)]

    for first, end in [(0, TOKENS), (0, 1), (37, 104), (TOKENS - 1, TOKENS)]:
        chunk = chunk_of(batch, first, end)
        calls = [
            chunk.paged(page_size=5, spare=900, layout="HND"),
            dict(chunk.paged(csr=True), max_seqlen_q=1, max_seqlen_k=10**6),
            chunk.padded(starts=[13], capacity=800),
        ]
        if end - first == 1:
            calls.append(chunk.decode())
        for arguments in calls:
            for alone, expected in zip(chunk.check(arguments, **options), together, strict=True):
                assert_same_bits(alone.reshape(expected[first:end].shape), expected[first:end])
