"""Values that 16-bit products cannot hold, and offsets that point nowhere."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.recurrent.support import assert_near, check, expected_of, random_call, rescale
from tests.support import assert_same_bits, assign, device, host, poisoned

# The second has a kernel of its own on Hopper.
pytestmark = pytest.mark.parametrize("dims", [(32, 32), (32, 64)], ids=str)


def test_a_state_beyond_the_range_of_float16(rng, dims):
    call = random_call(rng, [70, 40], dtype="float16", dims=dims)
    assign(call["states"][0, 1], host(call["states"][0, 1]) * 1e6)
    check(call | dict(scale=1e-3))


def test_tiny_and_large_float16_keys_under_their_norm(rng, dims):
    call = random_call(rng, [70, 40], dtype="float16", dims=dims, fused=True)
    assign(call["v"], host(call["v"]) * 1e3)
    assign(call["k"][5], host(call["k"][5]) * 1e-3)
    assign(call["k"][80], host(call["k"][80]) * 1e4)
    check(call)


@pytest.mark.parametrize(
    "factors",
    [
        dict(beta=1e-6, v=1e3, q=10, states=1e-4),
        dict(q=1e-3, k=1e-3, v=1e4, states=0),
        dict(q=1e4, k=1e-3, v=1e-3, states=0),
    ],
    ids=["writes", "scores", "state"],
)
def test_products_below_the_range_of_float16(rng, dims, factors):
    call = random_call(rng, [70, 40], dtype="float16", dims=dims)
    rescale(call, **factors)
    check(call)


def test_faint_float16_writes_of_large_keys_under_their_norm(rng, dims):
    call = random_call(rng, [70, 40], dtype="float16", dims=dims, fused=True)
    assign(call["beta"], host(call["beta"]) / 4 - 9)
    rescale(call, k=100, states=0)
    check(call | dict(scale=1e3))


def test_queries_and_keys_whose_squares_overflow(rng, dims):
    call = random_call(rng, [70, 2, 40], dims=dims, fused=True)
    for name, token in ("q", 9), ("k", 71), ("k", 100):
        assign(call[name][token], host(call[name][token]) * 1e30)
    check(call)


def test_a_nan_reaches_no_earlier_token(rng, dims):
    call = random_call(rng, [70, 40], dims=dims)
    assign(call["v"][50, 0, 3:4], np.nan)
    out, _ = check(call)
    assert np.isfinite(host(out)[:50]).all()


@pytest.mark.parametrize("wild", [-5, 2**30])
def test_a_wild_offset_gives_no_token_to_another_request(rng, dims, wild):
    call = random_call(rng, [3, 37, 10, 10, 35], dims=dims, padding=5)
    expected, _ = expected_of(call)
    expected[:3] = expected[40:60] = 0
    before = call["states"].copy()
    call.update(cu_seqlens=device([3, 40, wild, 60, 95]), state_indices=device([1, 2, 3, 4]))
    out, states = rk.gated_delta_rule(**call, out=poisoned(call["v"].shape, "bfloat16"))
    assert_near(out, expected, "bfloat16")
    assert_same_bits(states[2:4], before[2:4])
