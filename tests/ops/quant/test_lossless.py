"""The 12-bit format gives every bit back. tests/ops/linear/test_lossless.py multiplies by it."""

import numpy as np
import pytest

import rtkernels as rk
from tests.quant_support import trained_like
from tests.support import Padded, assert_same_bits, assign, device, fetch, host, normal, ones


def size(q):
    return sum(array.nbytes for array in (q.values, q.scales, q.escapes) if array is not None)


def assert_comes_back(weight):
    q = rk.quantize(weight, rk.LOSSLESS)
    assert (q.shape, q.format) == (weight.shape, rk.LOSSLESS)
    out = Padded(weight.shape, weight.dtype, shift=1)
    assert_same_bits(rk.dequantize(q, dtype=weight.dtype, out=out.array), weight)
    out.assert_padding_untouched()
    return q


@pytest.mark.parametrize("shape", [(3, 5, 4160), (7, 1024), (8192,)])
def test_a_weight_with_outliers_takes_three_quarters(rng, shape):
    weight = assign(Padded(shape, "bfloat16", shift=1).array, trained_like(rng, shape))
    assert size(assert_comes_back(weight)) < 0.76 * weight.nbytes


def test_every_bit_pattern_among_ordinary_weights(rng):
    """NaNs, infinities and subnormals too: 16 to a row, at any columns."""
    bits = np.zeros((4096, 4096), np.uint16)
    bits[:, ::64] = fetch(normal(rng, (4096, 64), "bfloat16")).view(np.uint16)
    columns = np.arange(0, 4096, 256) + rng.integers(256, size=(4096, 16))
    np.put_along_axis(bits, columns, rng.permutation(2**16).reshape(4096, 16), 1)
    assert assert_comes_back(device(bits).view("bfloat16")).is_packed


def test_every_window_holds_all_its_codes():
    """Each row is every 12-bit float times a power of two, where that is no subnormal bfloat16."""
    codes = np.arange(2**11, dtype=np.uint16).view("bfloat16").astype(np.float64)
    rows = np.concatenate([codes, -codes]) * 2.0 ** np.arange(128)[:, None]
    rows[np.abs(rows) < 2.0**-126] = 0
    q = assert_comes_back(device(rows, "bfloat16"))
    assert (fetch(q.scales)[:, 1:3] == -1).all()  # no escape


def test_pruned_weights_and_a_giant_shrink_as_much(rng):
    weight = trained_like(rng, (8, 2048)) * (rng.random((8, 2048)) < 0.5)
    weight[:, 5], weight[3] = 1e4, 0
    assert size(assert_comes_back(device(weight, "bfloat16"))) < 0.76 * 2 * weight.size


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4, 128), "bfloat16"), ((4, 128), "float16"), ((3, 100), "bfloat16"), ((0, 64), "bfloat16")],
)
def test_what_will_not_shrink_stays_as_it_is(rng, shape, dtype):
    weight = device(rng.integers(2**16, size=shape), "uint16").view(dtype)
    assert assert_comes_back(weight).values is weight


def test_the_widest_row_and_one_too_wide(rng):
    weight = trained_like(rng, (1, 65536))
    weight[:, 64511] = weight[:, -1] = 1e30
    assert assert_comes_back(device(weight[:, :64512], "bfloat16")).is_packed
    assert not assert_comes_back(device(weight, "bfloat16")).is_packed


def test_to_another_dtype(rng):
    weight = device(trained_like(rng, (4, 2048)), "bfloat16")
    wide = rk.dequantize(rk.quantize(weight, rk.LOSSLESS), dtype="float32")
    np.testing.assert_array_equal(host(wide), host(weight))


def test_refusals():
    weight = ones(4, 64, dtype="bfloat16")
    q = rk.quantize(weight, rk.LOSSLESS)
    with pytest.raises(TypeError, match="x has dtype float32; expected float16 or bfloat16"):
        rk.quantize(ones(4, 64, dtype="float32"), rk.LOSSLESS)
    with pytest.raises(ValueError, match="max_abs is given, but LOSSLESS takes no options"):
        rk.quantize(weight, rk.LOSSLESS, max_abs=1.0)
    with pytest.raises(ValueError, match="e4m7 codes are for weights"):
        rk.rmsnorm(weight, quant=rk.LOSSLESS)
    with pytest.raises(TypeError, match="q has e4m7 codes"):
        rk.dequantize(rk.Quantized(q.values, q.scales, rk.LOSSLESS), dtype="float32")
    with pytest.raises(TypeError, match="x has been repacked"):
        rk.linear(q, weight)
    with pytest.raises(TypeError, match="weight has dtype bfloat16; expected float16"):
        rk.linear(ones(1, 64), q)
