"""Rope inside attention."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import MIXED, Batch, Operand
from tests.reference import rope as reference
from tests.support import assert_close, assign, device, host, rounding_error


def check(batch, arguments, *, interleaved=False, frequency_dtype="float64", **options):
    function = rk.paged_attention if "block_table" in arguments else rk.attention
    head_dim = batch.q.values[0].shape[-1]
    inv_freq = device(rk.rope_frequencies(head_dim, theta=1e4), frequency_dtype)
    rope = dict(rope_inv_freq=inv_freq, rope_interleaved=interleaved)
    out, lse = function(**arguments, **rope, **options, return_lse=True)

    def turned(x, end):
        table = reference.cos_sin_table(np.arange(end - len(x), end), host(inv_freq))
        return reference.rope(x, table, interleaved=interleaved)

    for operand in batch.q, batch.k:
        operand.values = list(map(turned, operand.values, batch.key_counts))
    expected, expected_lse, magnitude = batch.expected(**options)
    error = 8 * rounding_error(out.dtype)  # of a score, whose factors are rounded once turned
    assert_close(out, expected.reshape(out.shape), atol=error * magnitude.reshape(out.shape) + 1e-6)
    assert_close(lse, expected_lse.reshape(lse.shape), atol=error)


@pytest.mark.parametrize(("interleaved", "quant"), [(False, None), (True, ("e4m3", "token"))])
def test_mixed_batch(rng, interleaved, quant):
    batch = Batch(rng, MIXED, dims=(96, 64), dtype="float16", quant=quant)
    check(batch, batch.paged(), interleaved=interleaved, causal=True)


@pytest.mark.parametrize(
    ("head_dim", "interleaved", "quant"),
    [(100, False, None), (22, False, ("e4m3", "head")), (72, True, None)],
)
def test_heads_of_any_even_size(rng, head_dim, interleaved, quant):
    batch = Batch(rng, [(3, 40)], dims=(head_dim, 8), quant=quant)
    check(batch, batch.paged(), interleaved=interleaved, causal=True)


def test_values_may_have_scales_per_channel(rng):
    batch = Batch(rng, [(3, 40)], dtype="float16", quant=("int8", "head"))
    batch.v = Operand(rng, batch.key_counts, 2, 64, "float16", ("int8", "channel", "int8"))
    check(batch, batch.paged(), causal=True)


def test_positions_start_after_left_padding(rng):
    batch = Batch(rng, [(40, 90), (40, 33)], dtype="float16")
    arguments = batch.padded([0, 50], capacity=90)
    check(batch, arguments, interleaved=True, frequency_dtype="float32", causal=False)


def test_far_positions_and_the_greatest_codes(rng):
    batch = Batch(rng, [(1, 131072)], heads=(2, 1), dtype="float16", quant=("e5m2", "tensor"))
    arguments = batch.decode(1024)
    last_page = int(host(arguments["block_table"])[0, 127])
    assign(arguments["k_cache"].values[last_page, -1, 0, ::32], 0x7B)
    batch.k.values[0][-1, 0, ::32] = 57344 * batch.k.shared_scale.item()
    check(batch, arguments, causal=True, window=(40, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [32, 128, 256, 512])
@pytest.mark.parametrize("lengths", [[(1, 3000)], [(1, 700)] * 80, [(300, 500)]], ids=len)
def test_every_schedule(rng, lengths, head_dim):
    batch = Batch(rng, lengths, dims=(head_dim, head_dim))
    check(batch, batch.paged(), causal=True)


@pytest.mark.parametrize(
    ("head_dim", "pairs", "message"),
    [
        (64, 16, "rope_inv_freq has shape"),
        (49, 24, "k has heads of 49; rope_inv_freq turns pairs"),
        (64, None, "there is no rope_inv_freq"),
    ],
)
def test_wrong_arguments_are_named(head_dim, pairs, message):
    q = device(np.ones((1, 1, head_dim)), "float16")
    inv_freq = pairs and device(np.ones(pairs), "float32")
    with pytest.raises(ValueError, match=message):
        rk.attention(q, q, q, rope_inv_freq=inv_freq, rope_interleaved=True)
