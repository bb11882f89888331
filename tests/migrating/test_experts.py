import numpy as np
import pytest
from scipy.special import softmax

import rtkernels as rk
from tests.migrating.page import assert_near, on_gpu, values
from tests.reference import moe
from tests.reference.activation import gated_activation
from tests.reference.checkpoints import random_wint2
from tests.reference.hadamard import hadamard_transform
from tests.support import device, host, normal

TOKENS, EXPERTS, TOP_K, HIDDEN, INNER = 9, 6, 2, 128, 64
SHAPES = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)


class Layer:
    """Some choices are of other ranks' experts."""

    def __init__(self, rng, format=None):
        self.x = normal(rng, (TOKENS, HIDDEN), "float16")
        experts = [normal(rng, shape, "float16", 0.1) for shape in SHAPES]
        self.experts = [rk.quantize(w, format) if format else w for w in experts]
        self.ids = np.argsort(rng.random((TOKENS, EXPERTS + 1)))[:, :TOP_K] - 1
        self.weights = rng.random((TOKENS, TOP_K), "float32")
        self.bias = normal(rng, (EXPERTS, 2 * INNER), "float16")
        self.down_bias = normal(rng, (EXPERTS, HIDDEN), "float16")

    def expected(self, experts=None, x=None, **biases):
        arrays = values(x or self.x), *(experts or map(values, self.experts))
        biases = {name: host(bias) for name, bias in biases.items()}
        return moe.fused_moe(*arrays, self.weights, self.ids, **biases)[0]

    def reduce(self, page, y, order, *bias):
        return page.moe_reduce(y, device(self.weights), device(self.ids), order, *bias)


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("group_moe", [False, True])
def test_fused_moe(rng, page, group_moe, normalizes):
    layer, gate = Layer(rng), normal(rng, (EXPERTS, HIDDEN), "float16", 0.1)
    biases = dict(gate_up_bias=layer.bias, down_bias=layer.down_bias)
    y = page.fused_moe(layer.x, gate, *layer.experts, TOP_K, normalizes, group_moe, **biases)
    logits = host(layer.x) @ host(gate).T
    layer.weights, layer.ids = moe.moe_route(logits, top_k=TOP_K, renormalize=False)
    if group_moe:
        probs = softmax(logits.reshape(TOKENS, TOP_K, -1), axis=-1)
        layer.weights, layer.ids = probs.max(-1), probs.argmax(-1) + np.array([0, 3])
    layer.weights /= layer.weights.sum(1, keepdims=True) if normalizes else 1
    assert_near(y, layer.expected(**biases), roundings=3)


@pytest.mark.parametrize("weighs_bias", [False, True])
@pytest.mark.parametrize("format", [None, on_gpu(rk.Format("int4", (1, -1)))])
def test_dispatch_ffn_reduce(rng, page, format, weighs_bias):
    layer = Layer(rng, format)
    rows, order = page.moe_dispatch(layer.x, device(layer.ids), EXPERTS)
    y = page.moe_ffn(rows, *layer.experts, layer.bias, offsets=order.offsets)
    factors = (layer.ids >= 0) * (layer.weights if weighs_bias else 1)
    biases = np.einsum("tj,tjh->th", factors, host(layer.down_bias)[layer.ids])
    expected = layer.expected(gate_up_bias=layer.bias) + biases
    assert_near(layer.reduce(page, y, order, layer.down_bias, weighs_bias), expected, roundings=4)


def test_slabs_of_a_range_of_experts(rng, page):
    layer = Layer(rng)
    rows, order = page.moe_dispatch(
        layer.x, device(layer.ids + 4), EXPERTS, expert_offset=4, capacity=TOKENS
    )
    slabs = rows.reshape(EXPERTS, TOKENS, HIDDEN)
    y = page.moe_ffn(slabs, *layer.experts, valid_tokens=order.counts)
    assert_near(layer.reduce(page, y.reshape(-1, HIDDEN), order), layer.expected(), roundings=3)


def test_wint2_experts(rng, page):
    layer = Layer(rng)
    checkpoints, expected = zip(*(random_wint2(rng, shape) for shape in SHAPES), strict=True)
    experts = [
        rk.import_weight(**{name: device(x) for name, x in own.items()}, source="wint2", bits=2)
        for own in checkpoints
    ]
    rows, order = page.moe_dispatch(layer.x, device(layer.ids), EXPERTS)
    y = page.moe_ffn(rows, *experts, offsets=order.offsets)
    assert_near(layer.reduce(page, y, order), layer.expected(expected), roundings=3)
    y = rk.fused_moe(layer.x, *experts, device(layer.weights), device(layer.ids))
    assert_near(y, layer.expected(expected), roundings=3)


def test_w4a8_experts(rng, page):
    layer = Layer(rng, rk.Format("int4", (1, -1)))
    in_scales = rng.uniform(0.2, 0.3, (2, EXPERTS)).astype("float32")
    rows, order = page.moe_dispatch(layer.x, device(layer.ids), EXPERTS, device(in_scales[0]))
    y = page.moe_ffn_w4a8(rows, *layer.experts, order.offsets, device(in_scales[1]), 32, 32**-0.5)

    def as_int8(x, in_scale):
        return np.clip(np.rint(127 * in_scale * x), -128, 127) / (127 * in_scale)

    gate_up, down = map(values, layer.experts)
    expected = np.zeros((TOKENS, HIDDEN))
    for token, j in np.argwhere(layer.ids >= 0):
        e = layer.ids[token, j]
        inner = gated_activation(gate_up[e] @ as_int8(host(layer.x)[token], in_scales[0, e]))
        inner = as_int8(hadamard_transform(inner, size=32, scale=32**-0.5), in_scales[1, e])
        expected[token] += layer.weights[token, j] * (down[e] @ inner)
    assert_near(layer.reduce(page, y, order), expected, roundings=6)


def test_dispatch_of_fp8_rows(rng, page):
    layer = Layer(rng)
    x = rk.quantize(layer.x, rk.FP8_GROUP)
    rows, order, m_indices = page.moe_dispatch_fp8(x, device(layer.ids), EXPERTS)
    expected_rows, expected_experts = np.zeros(rows.shape), np.full(len(m_indices), -1)
    for block, expert in enumerate(np.unique(layer.ids[layer.ids >= 0])):
        tokens = np.flatnonzero((layer.ids == expert).any(1))
        own = slice(128 * block, 128 * block + len(tokens))
        expected_rows[own], expected_experts[own] = values(x)[tokens], expert
        assert host(order.offsets)[expert] == own.start
    np.testing.assert_array_equal(values(rows), expected_rows)
    np.testing.assert_array_equal(host(m_indices), expected_experts)


def test_linear_by_choice(rng, page):
    layer = Layer(rng, rk.Format("int4", (1, 32), "float16", zero_point=True))
    y = page.linear_by_choice(layer.x, layer.experts[0], device(layer.ids), device(layer.weights))
    products = np.einsum("th,tjfh->tjf", host(layer.x), values(layer.experts[0])[layer.ids])
    expected = products * (layer.weights * (layer.ids >= 0))[..., None]
    assert_near(y, expected.reshape(TOKENS * TOP_K, -1), roundings=2)


def test_gather_split(rng, page):
    x = rng.integers(1, 255, (6, 20), "uint8")
    head, tail = page.gather_split(device(x), device([4, 0, 5, 1]), device([3]), 16)
    np.testing.assert_array_equal(np.hstack([host(head), host(tail)]), [*x[[4, 0, 5]], 0 * x[0]])
