"""Values at the ends of their range, and NaN among codes."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import DECODES, Batch, on_every_kernel, rounded
from tests.support import assert_close, assign, device, host

FP8 = dict(quant=("e4m3", "tensor"), q_quant=("e4m3", "tensor"))


def make_ties(batch):
    """Scores become small integers, exact in any order of summing, and many keys tie at the top."""
    for operand in batch.q, batch.k:
        for index, values in enumerate(operand.values):
            values[...] = batch.rng.integers(-1, 2, values.shape) * (
                np.arange(values.shape[-1]) < 2
            )
            if operand.quant:
                operand.codes[index][...] = values
                values *= operand.shared_scale


def assert_mean_of_the_best(out, batch, tolerance=0.01):
    """The reference gets a scale that already hides all but the best keys, and keeps its sums."""
    expected, _, magnitude = batch.expected(causal=True, scale=1e7)
    assert_close(out, expected, atol=tolerance * magnitude + 1e-6)


@on_every_kernel
@pytest.mark.parametrize("types", [{}, dict(dtype="float16"), FP8], ids=["bf16", "f16", "fp8"])
def test_huge_scores_share_the_weight_among_the_best_keys(rng, lengths, types):
    batch = Batch(rng, lengths, **types)
    make_ties(batch)
    arguments = batch.paged()
    for scale in 1.1e6, 3.3e7, 1e8, 7.7e9, 1.3e13, 3e30:
        assert_mean_of_the_best(rk.paged_attention(**arguments, scale=scale), batch)


@on_every_kernel
def test_huge_queries_and_keys(rng, lengths):
    batch = Batch(rng, lengths)
    for values in batch.q.values + batch.k.values:
        values *= 2.0**17
    batch.check(batch.paged())


def test_levels_of_a_cascade_tie_at_huge_scores(rng):
    batch = Batch(rng, [(1, 100)])
    batch.q.values[0][...] = batch.k.values[0][...] = 2.0**15
    paged = batch.paged()
    table, lengths = paged["block_table"], device([80, 20], "int32")
    levels = [table[:, :5], table[:, 5:]], [lengths[:1], lengths[1:]]
    caches = paged["k_cache"], paged["v_cache"]
    out = rk.cascade_attention(paged["q"], *caches, *levels, cu_seqlens_q=[None, None])
    assert_close(out, batch.v.values[0].mean(0).repeat(2, 0)[None], atol=1e-5)


@on_every_kernel
@pytest.mark.parametrize("size", [2.0**-12, 2.0**30])
def test_float16_weights_carry_any_scale_of_a_value(rng, lengths, size):
    """The first keys have the outlying values, and a weight of about nothing in the end."""
    batch = Batch(rng, lengths, dtype="float16", quant=("int8", "token"))
    for q, k, v in zip(batch.q.values, batch.k.scales, batch.v.scales, strict=True):
        q[..., 0] = 4
        k[:1] *= 8
        v[:1] *= size
        v *= min(size, 1)
    for operand in batch.k, batch.v:
        for codes in operand.codes:
            codes[:1, :, 0] = -127
        operand.values = [c * s for c, s in zip(operand.codes, operand.scales, strict=True)]
    for codes, values in zip(batch.k.codes, batch.k.values, strict=True):
        codes[:1, :, 1:] = values[:1, :, 1:] = 0
    batch.check(batch.paged(), causal=False, scale=1.0)


def test_scales_per_channel_that_differ_widely(rng):
    """Each query is large where the keys are small, or else small throughout."""
    batch = Batch(rng, DECODES, dtype="float16", quant=("int8", "channel"))
    sizes = np.where(np.arange(64) == 0, 2.0**20, 2.0**-10)
    batch.k.shared_scale *= sizes
    batch.k.values = [values * sizes for values in batch.k.values]
    batch.q.values = [rounded(q * 2.0**10 * (sizes < 1), "float16") for q in batch.q.values]
    batch.check(batch.paged())


def test_rotation_of_the_greatest_float16(rng):
    q, k = np.zeros((2, 2, 1, 64), "float16")
    q[..., 0], k[..., [0, 32]] = 2.0**-14, 60000
    v, inv_freq = device(np.eye(2, 64)[:, None], "float16"), device(np.ones(32), "float32")
    out = rk.attention(device(q), device(k), v, rope_inv_freq=inv_freq, scale=1.0)
    angles = np.subtract.outer(np.arange(2), np.arange(2))
    weights = np.exp(60000 * 2.0**-14 * (np.cos(angles) + np.sin(angles)))
    assert_close(out[:, 0, :2], weights / weights.sum(1, keepdims=True), atol=3e-3)


@on_every_kernel
@pytest.mark.parametrize(
    "types", [dict(quant=("e4m3", "tensor")), dict(quant=("e4m3", "token")), FP8], ids=str
)
def test_nan_among_e4m3_codes_stays_nan(rng, lengths, types):
    arguments = Batch(rng, lengths, **types).paged()
    first_pages, (first, second, *_) = (
        host(arguments["block_table"])[:, 0],
        np.cumsum(lengths, 0)[:, 0],
    )
    assign(arguments["k_cache"].values[int(first_pages[0]), 0, 0, 5:6], 0x7F)
    assign(arguments["v_cache"].values[int(first_pages[1]), 0, 1, 6:7], 0xFF)
    expected = np.zeros(arguments["q"].shape, bool)
    expected[:first, :2] = expected[first:second, 2:, 6] = True
    if "q_quant" in types:
        assign(arguments["q"].values[0, 3, 1:2], 0x7F)
        expected[0, 3] = True
    np.testing.assert_array_equal(np.isnan(host(rk.paged_attention(**arguments))), expected)
