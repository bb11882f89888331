import numpy as np
import pytest

import rtkernels as rk
from tests.reference import quant
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    normal,
)

SLOTS, HEADS, UNTOUCHED = [7, -1, 2, 20, 13], 3, 0x22
WRITTEN = [0, 2, 4]


def empty_cache(head_dim, global_scale):
    """Of two layers, with four pages of five."""
    codes, scales = (
        device(np.full((2, 4, 5, HEADS, head_dim // n), UNTOUCHED), "uint8") for n in (2, 16)
    )
    return rk.Quantized(codes, scales, rk.NVFP4, global_scale=global_scale)


@pytest.mark.parametrize(
    ("dims", "dtype", "shift"), [((128, 128), "bfloat16", 0), ((48, 16), "float32", 1)], ids=str
)
def test_written_as_quantize_would_and_read_back(rng, dims, dtype, shift):
    scales = 2**-9 * 1.1, None
    caches = empty_cache(dims[0], device(scales[0], "float32")), empty_cache(dims[1], None)
    shapes = [(len(SLOTS), HEADS, dim) for dim in dims]
    tokens = [assign(Padded(s, dtype, shift=shift).array, rng.standard_normal(s)) for s in shapes]
    assert rk.write_kv_cache(*tokens, *caches, device(SLOTS), layer=1) == caches
    gathered = rk.gather_kv_cache(*caches, device(SLOTS), layer=1, dtype=dtype)

    for x, cache, scale, read in zip(tokens, caches, scales, gathered, strict=True):
        rows = host(x).reshape(-1, x.shape[-1])
        expected = quant.quantize(rows, rk.NVFP4, scale=np.float32(scale or 1))
        for got, part in (cache.values, expected.values), (cache.scales, expected.scales):
            whole = np.full((2, 20, *got.shape[-2:]), UNTOUCHED, "uint8")
            whole[1, [7, 2, 13]] = part.view("uint8").reshape(len(SLOTS), HEADS, -1)[WRITTEN]
            np.testing.assert_array_equal(fetch(got).reshape(whole.shape), whole)
        values = quant.dequantize(expected).reshape(x.shape)
        values[[1, 3]] = 0
        assert_close(read, values)


def test_qk_norm_rope_writes_it_too(rng):
    q, k, v = (normal(rng, (len(SLOTS), HEADS, 128), "bfloat16") for _ in "qkv")
    positions, angles = device(np.arange(len(SLOTS))), device(rk.rope_frequencies(128, theta=1e4))
    fused, apart = ([empty_cache(128, 0.01) for _ in "kv"] for _ in range(2))
    rk.qk_norm_rope((q, k, v), positions, *fused, device(SLOTS), inv_freq=angles, layer=0)
    _, turned, _ = rk.qk_norm_rope((q, k, v), positions, inv_freq=angles)
    rk.write_kv_cache(turned, v, *apart, device(SLOTS), layer=0)
    for got, expected in zip(fused, apart, strict=True):
        assert (fetch(got.scales) != UNTOUCHED).any()
        assert_same_bits(got.values, expected.values)
        assert_same_bits(got.scales, expected.scales)
