import numpy as np
import pytest

import rtkernels as rk
from tests.support import (
    FLOATS,
    Padded,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
)

SLOTS = [7, -1, 31, 32, 0, -5]
WRITTEN = [0, 2, 4]


def rows_with_padding(rng, width, dtype="bfloat16"):
    rows = np.full((len(SLOTS), width), np.nan)
    rows[WRITTEN] = rng.standard_normal((len(WRITTEN), width))
    return device(rows, dtype)


def holding(rows, before):
    after = before.copy().reshape(32, -1)
    after[np.take(SLOTS, WRITTEN)] = rows[WRITTEN]
    return after.reshape(before.shape)


@pytest.mark.parametrize("form", ["joined", "split", "whole"])
@pytest.mark.parametrize(
    ("dims", "dtype", "shift"), [((512, 64), "bfloat16", 0), ((9, 3), "float32", 1)]
)
def test_only_the_slots_change(rng, form, dims, dtype, shift):
    rows = rows_with_padding(rng, sum(dims), dtype)
    parts = (rows, None) if form == "whole" else (rows[:, : dims[0]], rows[:, dims[0] :])
    widths = dims if form == "split" else [sum(dims)]
    caches = [Padded((2, 2, 16, width), dtype, shift=shift) for width in widths]
    cache, pe_cache, *_ = *(assign(x.array, 0) for x in caches), None
    result = rk.write_mla_cache(*parts, cache, device(SLOTS), pe_cache=pe_cache, layer=device(1))
    assert (result[0] if form == "split" else result) is cache
    got = np.concatenate([host(x.array) for x in caches], axis=-1)
    assert not got[0].any()
    np.testing.assert_array_equal(got[1], holding(host(rows), got[0]))
    for padded in caches:
        padded.assert_padding_untouched()


@pytest.mark.parametrize("format", [rk.FP8_ROW, rk.FP8_TENSOR])
def test_quantized_cache_gets_the_codes_of_quantize(rng, format):
    rows, scale = rows_with_padding(rng, 576), device(0.01, "float32")
    per_token = format == rk.FP8_ROW
    scales = device(np.ones((2, 16, 1)), "float32") if per_token else scale
    cache = rk.Quantized(device(np.zeros((2, 16, 576)), "uint8"), scales, format)
    assert rk.write_mla_cache(rows[:, :512], rows[:, 512:], cache, device(SLOTS)) is cache
    expected = rk.quantize(rows, format, scale=None if per_token else scale)
    codes = fetch(expected.values).view("uint8")
    np.testing.assert_array_equal(fetch(cache.values), holding(codes, np.zeros((2, 16, 576))))
    if per_token:
        scales = holding(host(expected.scales).reshape(-1, 1), np.ones((2, 16, 1)))
        np.testing.assert_array_equal(host(cache.scales), scales)


def test_far_pages(rng):
    rows = normal(rng, (1, 576), "bfloat16")
    with huge((300_001, 32, 576), "bfloat16") as cache:
        rk.write_mla_cache(rows[:, :512], rows[:, 512:], cache, device([300_000 * 32 + 3]))
        assert_same_bits(cache[300_000, 3], rows[0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("y_heads", "dims", "shift"), [(1, (128, 64), 0), (20, (5, 6), 1)])
def test_concat_heads(rng, dtype, y_heads, dims, shift):
    x, y = (
        normal(rng, (3, 20, 256), dtype)[..., : dims[0]],
        normal(rng, (3, y_heads, dims[1]), dtype),
    )
    out = Padded((3, 20, sum(dims)), dtype, shift=shift)
    rk.concat_heads(x, y, out=out.array)
    expected = np.concatenate([host(x), host(y).repeat(20 // y_heads, 1)], axis=-1)
    np.testing.assert_array_equal(host(out.array), expected)
    out.assert_padding_untouched()


def test_wrong_arguments(rng):
    rows, cache = normal(rng, (6, 16), "float16"), normal(rng, (2, 16, 16), "float16")
    with pytest.raises(ValueError, match=r"cache has shape .*32\]"):
        rk.write_mla_cache(rows, rows, cache, device(SLOTS))
    with pytest.raises(ValueError, match="pe is None"):
        rk.write_mla_cache(rows, None, cache, device(SLOTS), pe_cache=cache)
    with pytest.raises(ValueError, match="y has 2 heads"):
        rk.concat_heads(cache, cache[:, :2])
