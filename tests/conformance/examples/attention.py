import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random


def attention(rng, tokens):
    q, k, v = (random(rng, (tokens, heads, 64)) for heads in (4, 2, 2))
    return Example(rk.attention, q, k, v, causal=True, batch_invariant=True, return_lse=True)


def paged_attention(rng, tokens):
    caches = random(rng, (8, 16, 2, 64)), random(rng, (8, 16, 2, 64))
    table = rng.integers(0, 8, (tokens, 6), np.int32)
    seq_lens = rng.integers(0, 97, tokens, np.int32)
    return Example(rk.paged_attention, random(rng, (tokens, 4, 64)), *caches, table, seq_lens)


def merge_states(rng, tokens):
    outs, lses = random(rng, (2, tokens, 4, 128)), random(rng, (2, tokens, 4), "float32")
    return Example(rk.merge_states, outs, lses)


EXAMPLES = [attention, paged_attention, merge_states]

_CACHE = rk.Spec((16384, 16, 8, 128), "bfloat16")
_PAGES = _CACHE, _CACHE, rk.Spec((64, 256), "int32"), rk.Spec((64,), "int32")
FULL_SIZE = [
    Example(
        rk.paged_attention,
        rk.Spec((2048, 32, 128), "bfloat16"),
        *_PAGES,
        cu_seqlens_q=rk.Spec((65,), "int32"),
    ),
    Example(rk.paged_attention, rk.Spec((64, 32, 128), "bfloat16"), *_PAGES),
    Example(
        rk.merge_states, rk.Spec((2, 64, 32, 128), "bfloat16"), rk.Spec((2, 64, 32), "float32")
    ),
]
