"""Gated DeltaNet's prefill."""

import numpy as np
import pytest
import torch

from rtkernels.compat import flashinfer
from tests.compat.support import assert_close, host, ints, normal, tensor

STARTS, DIM = [0, 11, 11, 14], 16


def inputs(rng, q_heads, v_heads):
    q, k = (normal(rng, 14, heads, DIM, scale=0.2) for heads in (q_heads, min(q_heads, v_heads)))
    decays, beta = tensor(rng.random((2, 14, max(q_heads, v_heads))), torch.float32)
    decays[2, 0] = 0
    return q, k, normal(rng, 14, v_heads, 2 * DIM), decays, beta


def expected(arguments, states):
    """Token by token, on states of `[requests, heads, values, keys]`."""
    q, k, v, decays, beta = map(host, arguments)
    q, k, v = (x.repeat(beta.shape[1] // x.shape[1], 1) for x in (q, k, v))
    outputs = []
    for token, request in enumerate(np.repeat(range(3), np.diff(STARTS))):
        state = states[request]
        state *= decays[token, :, None, None]
        error = v[token] - np.einsum("hvk,hk->hv", state, k[token])
        state += np.einsum("h,hv,hk->hvk", beta[token], error, k[token])
        outputs.append(np.einsum("hvk,hk->hv", state, q[token]) * DIM**-0.5)
    return np.array(outputs), states


@pytest.mark.parametrize("heads", [(1, 2), (2, 1)])
def test_states_in_the_order_of_requests(rng, heads):
    arguments, states = inputs(rng, *heads), normal(rng, 3, 2, 2 * DIM, DIM, dtype=torch.float32)
    found = flashinfer.chunk_gated_delta_rule(*arguments, None, states, True, ints(STARTS))
    for x, wanted in zip(found, expected(arguments, host(states)), strict=True):
        assert_close(x, wanted, rtol=0.01, atol=0.01)


def test_states_in_a_padded_pool(rng):
    arguments, storage = inputs(rng, 1, 2), normal(rng, 4, 3, 2 * DIM, DIM, dtype=torch.float32)
    pool, wanted = storage[:, :2], host(storage)
    outputs, states = expected(
        arguments, np.stack([wanted[3, :2], wanted[1, :2], 0 * wanted[0, :2]])
    )
    wanted[[0, 2], :2] = states[[0, 2]]
    found, _ = flashinfer.chunk_gated_delta_rule(
        *(*arguments, None, pool, True, ints(STARTS).long()),
        output_state=pool,
        state_indices=ints([3, 1, -1]),
        output_state_indices=ints([0, -1, 2]),
    )
    assert_close(found, outputs, rtol=0.01, atol=0.01)
    assert_close(storage, wanted, rtol=0.01, atol=0.01)


def test_checkpoints_are_refused(rng):
    with pytest.raises(ValueError, match="state_checkpoints"):
        flashinfer.chunk_gated_delta_rule(*inputs(rng, 1, 2), checkpoint_every_n_tokens=64)
