"""What other libraries have separate kernels for."""

import numpy as np

import rtkernels as rk
from tests.ops.attention.batch import Batch
from tests.support import assert_same_bits, device, fetch, normal


def test_prefill_and_decodes_in_one_call(rng):
    """POD attention. Each kind gets the bits that it would in a call of its own."""
    batch = Batch(rng, [(90, 90), (1, 200), (1, 17), (1, 64)])
    call = batch.paged()
    batch.check(call)
    together, _ = batch.check(call, batch_invariant=True)
    dense = (device(x.values[0], batch.dtype) for x in (batch.q, batch.k, batch.v))
    assert_same_bits(together[:90], rk.attention(*dense, causal=True, batch_invariant=True))
    pages = call["k_cache"], call["v_cache"], call["block_table"][1:], call["seq_lens"][1:]
    assert_same_bits(
        together[90:], rk.paged_attention(call["q"][90:], *pages, batch_invariant=True)
    )


def test_head_major_pool_with_fp8_sinks_and_a_window(rng):
    """XQA. K and V pages alternate in one pool, and its window of 50 counts the current token."""
    batch = Batch(rng, [(1, 200), (1, 17), (1, 64)], heads=(16, 2), quant=("e4m3", "tensor"))
    call = batch.decode(32, layout="HND")
    names = "k_cache", "v_cache"
    pool = device(np.stack([fetch(call[name].values) for name in names], axis=1))
    for side, name in enumerate(names):
        call[name] = rk.Quantized(pool[:, side], call[name].scales, call[name].format)
    batch.check(call, window=(49, 0), sinks=normal(rng, 16, "float32"))
