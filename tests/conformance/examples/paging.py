import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example


def token_positions(rng, tokens):
    seq_lens, starts = (
        rng.integers(9, size=tokens, dtype="int32"),
        np.arange(tokens + 1, dtype="int32"),
    )
    return Example(rk.token_positions, seq_lens, cu_seqlens_q=starts, num_tokens=16)


def kv_slots(rng, tokens):
    table, requests, positions = (
        rng.integers(3, size=shape, dtype="int32") for shape in [(3, 4), tokens, tokens]
    )
    return Example(rk.kv_slots, table, requests, positions, page_size=2)


def paged_seq_lens(rng, tokens):
    last_page_len = rng.integers(1, 17, size=tokens, dtype="int32")
    return Example(
        rk.paged_seq_lens, np.arange(tokens + 1, dtype="int32"), last_page_len, page_size=16
    )


EXAMPLES = [token_positions, kv_slots, paged_seq_lens]

_BATCH, _STARTS = rk.Spec((64,), "int32"), rk.Spec((65,), "int32")
FULL_SIZE = [
    Example(rk.token_positions, _BATCH),
    Example(rk.kv_slots, rk.Spec((64, 512), "int32"), _BATCH, _BATCH, page_size=16),
    Example(rk.paged_seq_lens, _STARTS, _BATCH, page_size=16),
]
