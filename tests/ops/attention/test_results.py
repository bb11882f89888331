"""Heads of any size, a causal flag for each request, and results in FP8."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import DECODES, PREFILLS, Batch, on_every_kernel
from tests.support import Padded, assert_close, assert_same_bits, device, fetch, host, normal


@pytest.mark.parametrize(
    ("lengths", "dims", "quant"),
    [
        (PREFILLS, (100, 100), None),
        (DECODES, (37, 5), None),
        (DECODES, (1, 131), ("e4m3", "token")),
        (PREFILLS, (22, 6), ("int4", "channel", "int8")),
    ],
)
def test_heads_of_any_size(rng, lengths, dims, quant):
    batch = Batch(rng, lengths, dims=dims, quant=quant)
    out = Padded((sum(batch.query_counts), 4, dims[1]), "bfloat16")
    batch.check(batch.paged(), out=out.array)
    out.assert_padding_untouched()


@pytest.mark.parametrize(
    ("lengths", "dtype"), [([(3, 300), (2, 9), (4, 70)], "int64"), (PREFILLS[:3], "bool")]
)
def test_each_request_may_be_causal_or_not(rng, lengths, dtype):
    batch = Batch(rng, lengths)
    arguments = batch.paged() if dtype == "int64" else batch.ragged()
    function = rk.paged_attention if dtype == "int64" else rk.attention
    for flags in np.array([[0, 2, 0], [1, 0, 1]]):
        out = function(**arguments, causal=device(flags, dtype), window=(200, 20))

        def hide(request, scores, positions, keys, flags=flags):
            return np.where((keys > positions) & (flags[request] != 0), -np.inf, scores)

        expected, _, magnitude = batch.expected(modify=hide, window=(200, 20))
        assert_close(out, expected, atol=0.006 * magnitude)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_sinks_and_slopes_in_any_float_dtype(rng, dtype):
    batch = Batch(rng, DECODES)
    slopes = device(rng.random(8) / 8, dtype)[::2]
    batch.check(batch.paged(), sinks=normal(rng, 4, dtype, 3), alibi_slopes=slopes)


@on_every_kernel
def test_a_result_in_fp8_is_that_of_quantize(rng, lengths):
    arguments = Batch(rng, lengths).paged()
    arguments["cu_seqlens_q"][-1] -= 1  # one row of padding
    scale = device([0.004], "float32")  # so that some saturate
    plain, lse = rk.paged_attention(**arguments, return_lse=True)
    expected = rk.quantize(plain, rk.FP8_TENSOR, scale=scale)
    for given in scale, 0.004:
        options = dict(quant=rk.FP8_TENSOR, quant_scale=given, return_lse=True)
        result, result_lse = rk.paged_attention(**arguments, **options)
        assert result.format == rk.FP8_TENSOR
        for got, wanted in (result.values, expected.values), (result.scales, expected.scales):
            assert_same_bits(got, wanted)
        assert_same_bits(result_lse, lse)

    codes = Padded(plain.shape, "uint8")
    out = rk.Quantized(codes.array, scale, rk.FP8_TENSOR)
    assert rk.paged_attention(**arguments, quant=rk.FP8_TENSOR, quant_scale=scale, out=out) is out
    np.testing.assert_array_equal(
        fetch(codes.array)[:-1], fetch(expected.values).view("uint8")[:-1]
    )
    assert (fetch(codes.array)[-1] == 0xFF).all()
    codes.assert_padding_untouched()


def test_an_empty_result_in_fp8_still_has_its_scale(rng):
    q, k = normal(rng, (0, 4, 64), "bfloat16"), normal(rng, (5, 2, 64), "bfloat16")
    result = rk.attention(q, k, k, quant=rk.FP8_TENSOR, quant_scale=0.5)
    assert (result.shape, host(result.scales).item()) == (q.shape, 0.5)
