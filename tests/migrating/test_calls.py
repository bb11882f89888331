"""Rows whose one call needs an unusual format or option, run as the table has them."""

import numpy as np
import pytest

import rtkernels as rk
from tests.migrating.page import CODE, assert_holds, assert_near, rows_of
from tests.reference import moe, quant
from tests.reference.activation import ACTIVATIONS
from tests.support import assert_close, assign, device, host, normal


def run(name, /, **arguments):
    (call,) = (calls for own, calls, _ in rows_of("FastDeploy") + rows_of("xLLM") if own == name)
    return eval(CODE.findall(call)[0], dict(arguments, rk=rk))


def group_scales(x):
    return np.maximum(np.abs(host(x)).reshape(*x.shape[:-1], -1, 128).max(-1), 1e-10) / 448


@pytest.mark.parametrize("name", ["per_token_quant", "per_token_quant_padding"])
def test_per_token_quant(rng, name):
    x = normal(rng, (5, 256), "bfloat16")
    assign(x[1], 0.0)
    scales = run(name, x=x).scales
    assert_close(scales if name == "per_token_quant" else scales[:, :5].T, group_scales(x))


def test_masked_per_token_quant(rng):
    x, counts = normal(rng, (3, 8, 256), "bfloat16"), np.array([2, 0, 8])
    scales = run("masked_per_token_quant", x=x, counts=device(counts)).scales
    is_real = np.arange(8) < counts[:, None]
    assert_close(scales.swapaxes(1, 2), group_scales(x) * is_real[..., None])


@pytest.mark.parametrize("magnitude", [0.0, 3.0])
def test_fp8_scaled_quantize(rng, magnitude):
    x = normal(rng, (5, 64), "bfloat16", magnitude)
    q = run("fp8_scaled_quantize", x=x)
    assert host(q.scales).item() == pytest.approx(
        max(np.abs(host(x)).max() / 448, 1e-12), rel=1e-6, abs=0
    )
    assert_holds(q, host(x))


def test_dequant_int8(rng):
    sums, scales = rng.integers(-9999, 9999, (5, 64), "int32"), rng.random(64, "float32")
    y = run("dequant_int8", sums=device(sums), scales=device(scales), dtype="float16")
    assert_close(y, sums * scales)


@pytest.mark.parametrize("activation", ["leaky_relu", "tanh"])
def test_fp8_gemm_with_an_activation(rng, activation):
    x, y = (quant.encode(rng.normal(0, 30, (rows, 64)), "e4m3") for rows in (5, 24))
    bias, (scale, one) = normal(rng, 24, "bfloat16"), device([[1e-3], [1.0]], "float32")
    operands = dict(x=device(x.view("uint8")), y=device(y.view("uint8")), scale=scale, one=one)
    out = run(
        "cutlass_fp8_fp8_half_gemm_fused", **operands, bias=bias, name=activation, dtype="bfloat16"
    )
    product = quant.decode(x, "e4m3") @ quant.decode(y, "e4m3").T
    assert_near(out, ACTIVATIONS[activation](1e-3 * product + host(bias)), roundings=1)


def test_speculate_get_token_penalty_multi_scores(rng):
    """Request 0 reaches its least length at its second row. No history holds this step's drafts."""
    logits, requests = normal(rng, (3, 8), "float32"), [0, 0, 1]
    pre_ids, expected = [[1, 1, 2], [3, -1, -1]], host(logits)
    for row, request in zip(expected, requests, strict=True):
        counts = np.bincount([token for token in pre_ids[request] if token >= 0], minlength=8)
        scaled = np.where(row > 0, row / 2, row * 2)
        row[:] = np.where(counts, scaled - 0.25 * counts - 0.5, row)
    expected[[0, 2], 7] = expected[:, 5] = -np.inf
    integers = dict(pre_ids=pre_ids, requests=requests, cur_len=[3, 3, 1], draft_index=[0, 1, 0])
    integers |= dict(min_len=[4, 2], end_ids=[7], bad_tokens=[5])
    arrays = {name: device(values) for name, values in integers.items()}
    y = run("speculate_get_token_penalty_multi_scores", logits=logits, r=2, f=0.25, p=0.5, **arrays)
    assert_close(y, expected, atol=1e-6)


def test_noaux_tc(rng):
    scores, bias = rng.random((5, 32), "float32"), rng.random(32, "float32")
    options = dict(k=4, n_group=4, topk_group=2, factor=2.5)
    weights, ids = run("noaux_tc", scores=device(scores), bias=device(bias), **options)
    expected = moe.moe_route(
        np.float64(scores),
        top_k=4,
        scoring="none",
        bias=bias,
        num_groups=4,
        top_groups=2,
        scale=2.5,
    )
    assert_close(weights, expected[0])
    np.testing.assert_array_equal(host(ids), expected[1])
