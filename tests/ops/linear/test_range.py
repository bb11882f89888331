"""Nothing between the operands and the result has less range or fewer bits than they call for."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.linear.test_linear_quantized import INT4_32_ZEROS, name, operand
from tests.reference import quant
from tests.support import Padded, assert_close, assign, device, host, normal

TOKENS = [3, 70]  # for the portable GEMM, and on Hopper for its own


def assert_exact_but_for_sums(x, weight):
    values = quant.dequantize(weight)
    y = rk.linear(x, quant.to_device(weight), out_dtype="float32")
    assert_close(y, host(x) @ values.T, atol=2e-5 * abs(host(x)) @ abs(values).T)


@pytest.mark.parametrize("format", [rk.FP8_BLOCK, rk.INT4_GROUP, INT4_32_ZEROS], ids=name)
def test_scales_keep_their_bits_beside_bfloat16(rng, format):
    weight = quant.quantize(rng.uniform(0.5, 1, (136, 704)), format)
    weight.scales[:] *= rng.uniform(0.1, 10, weight.scales.shape)
    weight.scales[0, 1:3] = 0, np.finfo(weight.scales.dtype).tiny
    assert_exact_but_for_sums(device(rng.random((70, 704)), "bfloat16"), weight)


@pytest.mark.parametrize("tokens", TOKENS)
def test_weights_beyond_the_range_of_float16(rng, tokens):
    weight = quant.quantize(rng.standard_normal((40, 256)), INT4_32_ZEROS)
    weight.scales[:] = rng.choice([0, 2.0**-24, 0.25, 300, -60000], weight.scales.shape)
    assert_exact_but_for_sums(normal(rng, (tokens, 256), "float16", 1e-3), weight)


def test_weights_below_the_range_of_float16(rng):
    weight = quant.quantize(rng.standard_normal((40, 256)), rk.Format("e4m3", (1, 128), "float16"))
    weight.scales[:] = 3 * 2.0**-24
    assert_exact_but_for_sums(normal(rng, (70, 256), "float16", 1e3), weight)


@pytest.mark.parametrize(("tokens", "depth"), [(3, 64), (3, 4096), (200, 64)])
def test_a_residual_brings_a_product_back_into_float16(rng, tokens, depth):
    x, weight = rng.standard_normal((tokens, depth)), rng.standard_normal((72, depth))
    x[1], weight[5] = 100, 1000 / depth
    x, weight, residual = (
        device(x, "float16"),
        device(weight, "float16"),
        Padded((tokens, 72), "float16"),
    )
    before = rng.standard_normal((tokens, 72))
    before[1, 5] = -60000
    before, product = host(assign(residual.array, before)), host(x) @ host(weight).T
    rk.linear(x, weight, residual=residual.array)
    error = 5e-4 * abs(product) + 2e-6 * abs(host(x)) @ abs(host(weight)).T
    assert_close(residual.array, before + product, atol=error)
    residual.assert_padding_untouched()


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(
    ("x_format", "format"),
    [
        ("bfloat16", rk.FP8_GROUP),
        ("bfloat16", rk.MXFP4),
        ("float16", rk.NVFP4),
        (rk.FP8_GROUP, rk.FP8_ROW),
    ],
    ids=name,
)
def test_nan_codes_and_scales_give_nan(rng, x_format, format, tokens):
    def spoiled(q):
        q = quant.to_host(q)
        q.scales[1, -1] = np.nan
        if q.format.element == "e4m3":
            q.values[2, 77] = np.nan
        return quant.to_device(q), np.isnan(quant.dequantize(q)).any(1)

    x, bad_tokens = operand(rng, (tokens, 256), x_format)[0], np.zeros(tokens, bool)
    if not isinstance(x_format, str):
        x, bad_tokens = spoiled(x)
    weight, bad_features = spoiled(operand(rng, (40, 256), format)[0])
    y = host(rk.linear(x, weight, out_dtype="float32"))
    np.testing.assert_array_equal(np.isnan(y), bad_tokens[:, None] | bad_features)
