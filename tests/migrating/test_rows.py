import numpy as np
import pytest

import rtkernels as rk
from tests.migrating.page import assert_holds, assert_near, on_gpu
from tests.reference import quant
from tests.reference.activation import gated_activation
from tests.reference.convolution import causal_conv1d
from tests.reference.hadamard import hadamard_transform
from tests.support import assert_close, device, host, normal


def transformed(x):
    return hadamard_transform(host(x), size=32, scale=1.0)


def test_hadamard_quant_fp8(rng, page):
    x = normal(rng, (5, 96), "bfloat16")
    q = page.hadamard_quant_fp8(x, 0.25)
    assert host(q.scales).item() == 0.25
    assert_holds(q, transformed(x), slack=0.06)


@pytest.mark.parametrize("tiled", [False, True])
def test_moe_hadamard_quant_fp8(rng, page, tiled):
    x, ids = normal(rng, (10 if tiled else 5, 96), "bfloat16"), rng.integers(4, size=(5, 2))
    scales = np.float32([0.1, 0.2, 0.4, 0.7])
    q = page.moe_hadamard_quant_fp8(x, device(scales), device(ids), tiled)
    np.testing.assert_array_equal(host(q.scales).ravel(), scales[ids.ravel()])
    assert_holds(q, np.repeat(transformed(x), 1 if tiled else 2, axis=0), slack=0.06)


def test_scaled_quantize(rng, page):
    x, smooth = normal(rng, (5, 128), "float16"), normal(rng, (3, 64), "float32")
    counts, rows = [4, 0, 3], rng.integers(5, size=7)
    q = page.scaled_quantize(x, smooth, rk.INT8_ROW, device(counts), device(rows), gate="gelu")
    expected = gated_activation(host(x), activation="gelu")[rows] * np.repeat(
        host(smooth), counts, 0
    )
    np.testing.assert_allclose(host(q.scales).ravel(), np.abs(expected).max(1) / 127, rtol=2e-3)
    assert_holds(q, expected)


@pytest.mark.parametrize(("element", "a_rows"), [on_gpu("e4m3", 1), on_gpu("int8", 1), ("int8", 5)])
def test_scaled_mm(rng, page, element, a_rows):
    a, b = (quant.encode(rng.normal(0, 30, (rows, 64)), element) for rows in (5, 24))
    a_scales, b_scales = (rng.random((rows, 1), "float32") / 30 for rows in (a_rows, 24))
    azp = np.float32(rng.integers(-9999, 9999, (a_rows, 1))) if element == "int8" else None
    bias = normal(rng, 24, "bfloat16")
    codes = (device(x if element == "int8" else x.view("uint8")) for x in (a, b))
    y = page.scaled_mm(
        *(*codes, device(a_scales), device(b_scales), element),
        azp=None if azp is None else device(azp),
        bias=bias,
    )
    a, b = quant.decode(a, element), quant.decode(b, element)
    sums = a @ b.T - (0 if azp is None else azp * b.sum(1))
    assert_near(y, a_scales * b_scales.T * sums + host(bias), roundings=1)


def test_conv_with_cached_prefix(rng, page):
    x, weight, states = (normal(rng, shape, "float32") for shape in [(2, 2, 8), (8, 4), (5, 3, 8)])
    before, blocks = host(states), device([[4, 1, 0], [4, 2, 3]])
    y, states = page.conv_with_cached_prefix(
        x, weight, states, blocks, device([0, 1]), device([1, 2])
    )
    after = before.copy()
    for request, (first, last) in enumerate([(4, 1), (2, 3)]):
        own = host(x)[request]
        assert_close(y[request], causal_conv1d(own, host(weight), before[first]), atol=4e-6)
        after[last] = [before[first, -1], *own]
    np.testing.assert_array_equal(host(states), after)


@pytest.mark.parametrize("has_probs", [True, False])
def test_rejection_sample(rng, page, has_probs):
    counts = rng.integers(4, size=40)
    starts = np.cumsum([0, *counts])
    draft_probs, target_probs = rng.dirichlet(np.full(16, 3), (2, starts[-1])).astype("float32")
    drafts, bonus = rng.integers(16, size=starts[-1]), 100 + np.arange(40)
    uniforms = rng.random(starts[-1], "float32")
    noise = rng.standard_exponential(target_probs.shape, "float32")
    tokens = page.rejection_sample(
        *(device(drafts), device(counts), device(draft_probs) if has_probs else None),
        *map(device, (target_probs, bonus, uniforms, noise)),
        max_drafts=3,
    )
    draft_probs, expected = draft_probs if has_probs else np.eye(16)[drafts], []
    for request, count in enumerate(counts):
        own = []
        for row in range(starts[request], starts[request + 1]):
            if uniforms[row] >= target_probs[row, drafts[row]] / draft_probs[row, drafts[row]]:
                own.append(np.argmax((target_probs[row] - draft_probs[row]) / noise[row]))
                break
            own.append(drafts[row])
        else:
            own.append(bonus[request])
        expected += own + [-1] * (count + 1 - len(own))
    assert host(tokens).tolist() == expected
