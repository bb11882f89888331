"""Gated DeltaNet's prefill, decode and verify step."""

import numpy as np
import pytest
import torch

from rtkernels.compat import flashinfer
from rtkernels.compat.flashinfer import gdn_decode
from rtkernels.compat.flashinfer.gdn_kernels import gdn_decode_bf16_state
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


class Drafts:
    """Three requests, of which the second pads the batch. `after` has each token's state."""

    def __init__(self, rng, tokens):
        q, k = normal(rng, 2, 3, tokens, 1, DIM)
        v, (a, b) = normal(rng, 3, tokens, 2, 2 * DIM), normal(rng, 2, 3, tokens, 2)
        a_log, dt_bias = normal(rng, 2, 2, dtype=torch.float32)
        self.inputs = dict(q=q, k=k, v=v, a=a, b=b, A_log=a_log, dt_bias=dt_bias)
        self.pool, self.slots = (
            normal(rng, 9, 2, 2 * DIM, DIM, dtype=torch.float32),
            ints([4, -1, 0]),
        )
        self.before = host(self.pool)
        q, k = (host(x)[:, :, 0] / np.linalg.norm(host(x), axis=3) for x in (q, k))
        decays = (1 + np.exp(host(a) + host(dt_bias))) ** -np.exp(host(a_log))
        beta, state, self.after = 1 / (1 + np.exp(-host(b))), self.before[[4, 4, 0]], []
        for t in range(tokens):
            state = state * decays[:, t, :, None, None]
            error = host(v)[:, t] - np.einsum("bhvk,bk->bhv", state, k[:, t])
            state = state + np.einsum("bh,bhv,bk->bhvk", beta[:, t], error, k[:, t])
            self.after.append(state)
        self.after = np.stack(self.after, 1)
        self.outputs = np.einsum("bthvk,btk->bthv", self.after, q) * DIM**-0.5
        self.outputs[1] = 0

    def check(self, outputs, written=(), states=0):
        """The pool has `states` in the slots `written`, and is otherwise as it was."""
        self.before[list(written)] = states
        assert_close(outputs, self.outputs, rtol=0.01, atol=0.01)
        assert_close(self.pool, self.before, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("targets", [None, [1, 2, 3]])
def test_a_decode_in_a_pool(rng, targets):
    step = Drafts(rng, 1)
    outputs, _ = gdn_decode.gated_delta_rule_decode_pretranspose(
        **step.inputs,
        state=None,
        initial_state=step.pool,
        initial_state_indices=step.slots,
        output_state_indices=targets and ints(targets),
    )
    step.check(outputs, [1, 3] if targets else [4, 0], step.after[::2, 0])


def test_a_decode_with_keys_first(rng):
    step = Drafts(rng, 1)
    states = step.pool[[4, 4, 0]].mT.contiguous()
    outputs, _ = gdn_decode.gated_delta_rule_decode(**step.inputs, state=states)
    assert_close(outputs[::2], step.outputs[::2], rtol=0.01, atol=0.01)
    assert_close(states.mT, step.after[:, 0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("disable_state_update", [None, False])
def test_drafts_into_part_of_a_buffer(rng, disable_state_update):
    step, buffer = Drafts(rng, 2), normal(rng, 4, 3, 2, 2 * DIM, DIM, dtype=torch.float32)
    wanted = host(buffer)
    wanted[:3:2, :2] = step.after[::2]
    outputs, _ = gdn_decode.gated_delta_rule_mtp(
        **step.inputs,
        initial_state=step.pool,
        initial_state_indices=step.slots,
        intermediate_states_buffer=buffer[:, :2],
        disable_state_update=disable_state_update,
    )
    step.check(outputs, *([] if disable_state_update is None else [[4, 0], step.after[::2, 1]]))
    assert_close(buffer, wanted, rtol=1e-4, atol=1e-4)


def test_drafts_into_slots_of_the_pool(rng):
    step = Drafts(rng, 2)
    outputs = gdn_decode_bf16_state.gated_delta_rule_mtp(
        **step.inputs,
        initial_state_source=step.pool,
        initial_state_indices=step.slots,
        ssm_state_indices=ints([[8, 1], [2, 3], [5, 7]]),
    )
    step.check(outputs, [8, 1, 5, 7], np.concatenate(step.after[::2]))
