import numpy as np
import pytest
import torch
from scipy.special import expit

from rtkernels.compat import xllm
from tests.compat.support import assert_close, host, ints, normal
from tests.reference import recurrent

DIM, VALUE_DIM = 16, 32
CLOSE = dict(rtol=2**-6, atol=0.02)


def inputs(rng, *tokens):
    q, k = normal(rng, 2, *tokens, 1, DIM, scale=0.25)
    g, beta = normal(rng, 2, *tokens, 2, dtype=torch.float32)
    return dict(q=q, k=k, v=normal(rng, *tokens, 2, VALUE_DIM), g=-g.abs(), beta=beta.sigmoid())


def packed(tensors):
    return [host(x.flatten(0, 1)) for x in tensors.values()]


def pool(rng, slots):
    return normal(rng, slots, 2, DIM, VALUE_DIM, dtype=torch.float32)


def test_splitting_the_projections(rng):
    qkvz, ba = normal(rng, 3, 2 * (2 * DIM + 4 * VALUE_DIM)), normal(rng, 3, 8)
    sizes = dict(num_heads_qk=2, num_heads_v=4, head_qk=DIM, head_v=VALUE_DIM)
    results = xllm.fused_qkvzba_split_reshape_cat(mixed_qkvz=qkvz, mixed_ba=ba, **sizes)
    expected = recurrent.split_gated_projection(host(qkvz), host(ba), 2, DIM)
    for result, part in zip(results, expected, strict=True):
        assert_close(result, part, rtol=0)


@pytest.mark.parametrize("beta", [1.0, 2.5])
def test_gates(rng, beta):
    (a, b), (rate, bias) = normal(rng, 2, 3, 4), normal(rng, 2, 4, dtype=torch.float32)
    g, strength = xllm.fused_gdn_gating(A_log=rate, a=a, b=b, dt_bias=bias, beta=beta)
    softplus = np.logaddexp(0, beta * (host(a) + host(bias))) / beta
    assert_close(g, (-np.exp(host(rate)) * softplus)[None], rtol=1e-5)
    assert_close(strength, expit(host(b))[None])


@pytest.mark.parametrize("form", ["steps", "packed", "cached prefix"])
def test_the_convolution(rng, form):
    x, states = normal(rng, 3, 2, 64), normal(rng, 5, 3, 64)
    weight, bias = normal(rng, 64, 4), normal(rng, 64)
    fields = dict(x=x.flatten(0, 1), query_start_loc=ints([0, 2, 4, 6]))
    fields = dict(x=x.mT.contiguous()) if form == "steps" else fields
    sources = [0, 1] if form == "cached prefix" else [3, 1]
    fields["conv_state_indices"] = ints([3, 1, 4])
    if form == "cached prefix":
        fields["conv_state_indices"] = ints([[0, 3], [2, 1], [4, 4]])
        fields |= dict(
            initial_state_idx=ints([0, 1, 0]), block_idx_last_scheduled_token=ints([1] * 3)
        )
    after = host(states)
    history = np.concatenate([after[sources], host(x)[:2]], 1)
    after[[3, 1]] = history[:, 2:]
    y = xllm.causal_conv1d_update(
        conv_state=states, weight=weight, bias=bias, pad_slot_id=4, **fields
    )
    sums = np.stack([(history[:, t : t + 4] * host(weight).T).sum(1) for t in range(2)], 1) + host(
        bias
    )
    assert_close((y.mT if form == "steps" else y.view(x.shape))[:2], sums * expit(sums), atol=1e-4)
    assert_close(states, after, rtol=0)


@pytest.mark.parametrize("head_first", [False, True])
def test_prefill(rng, head_first):
    tensors, initial = inputs(rng, *((2, 12) if head_first else (1, 24))), pool(rng, 2).bfloat16()
    before, starts = host(initial), [0, 12, 24] if head_first else [0, 5, 24]
    given = {name: x.transpose(1, 2) if head_first else x for name, x in tensors.items()}
    y, final = xllm.chunk_gated_delta_rule(
        **dict(initial_state=initial, output_final_state=True, use_qk_l2norm_in_kernel=True),
        **dict(cu_seqlens=None if head_first else ints(starts), head_first=head_first, **given),
    )
    out, states = recurrent.gated_delta_rule(
        *packed(tensors), before, cu_seqlens=starts, normalize_qk=True
    )
    assert_close((y.transpose(1, 2) if head_first else y).flatten(0, 1), out, **CLOSE)
    assert_close(final, states, **CLOSE)
    assert_close(initial, before, rtol=0)


def test_prefill_of_padded_rows(rng):
    """As xLLM's Qwen3-Next calls it."""
    tensors, used = inputs(rng, 3, 12), np.arange(12) < np.array([[5], [12], [10]])
    y, final = xllm.chunk_gated_delta_rule(
        **tensors, cu_seqlens=ints([0, 5, 17, 27]), output_final_state=True
    )
    out, states = recurrent.gated_delta_rule(
        *(host(x)[used] for x in tensors.values()), np.zeros(final.shape), cu_seqlens=[0, 5, 17, 27]
    )
    assert_close(y[torch.from_numpy(used)], out, **CLOSE)
    assert not host(y)[~used].any()
    assert_close(final, states, **CLOSE)
    with pytest.raises(ValueError, match="expected one for each row of q"):
        xllm.chunk_gated_delta_rule(**tensors, cu_seqlens=ints([0, 5, 36]))


def test_steps_without_an_initial_state(rng):
    tensors = inputs(rng, 2, 3)
    y, final = xllm.fused_recurrent_gated_delta_rule(**tensors)
    out, states = recurrent.gated_delta_rule(
        *packed(tensors), np.zeros(final.shape), cu_seqlens=[0, 3, 6]
    )
    assert_close(y.flatten(0, 1), out, atol=1e-5)
    assert_close(final, states, atol=1e-5)


@pytest.mark.parametrize("is_in_place", [True, False])
def test_drafts_start_from_the_last_accepted_token(rng, is_in_place):
    tensors, states = inputs(rng, 1, 5), pool(rng, 6)
    before, slots = host(states), np.array([[4, 0, 2], [1, 5, 3]])
    y, final = xllm.fused_recurrent_gated_delta_rule(
        **dict(initial_state=states, inplace_final_state=is_in_place, scale=0.5, **tensors),
        **dict(cu_seqlens=ints([0, 3, 5]), ssm_state_indices=ints(slots)),
        num_accepted_tokens=ints([2, 1]),
    )
    options = dict(cu_seqlens=[0, 3, 5], num_accepted=[1, 0], scale=0.5)
    out, after = recurrent.gated_delta_rule(*packed(tensors), before, slots, **options)
    assert_close(y[0], out, atol=1e-5)
    assert_close(final, after if is_in_place else after[[2, 5]], atol=1e-5)
    assert_close(states, after if is_in_place else before, atol=1e-5)


@pytest.mark.parametrize(
    ("slots", "accepted"), [([2, 4, 0, 2, 1, 5], [2, 1]), ([0, 4, 4, 4, 1, 1], None)]
)
def test_a_transposed_pool_with_a_slot_for_each_token(rng, slots, accepted):
    q, k, v, g, beta = inputs(rng, 6).values()
    states, gk = pool(rng, 6).mT.contiguous(), -normal(rng, 6, 2, DIM, dtype=torch.float32).abs()
    expected, out = host(states.mT), []
    tensors = [host(q) * 0.5, host(k), host(v), host(g)[..., None] + host(gk), host(beta)]
    for rows, count in zip([slice(1, 4), slice(4, 6)], accepted or [1, 1], strict=True):
        start = expected[slots[rows][count - 1]].copy()
        steps = recurrent.states_and_outputs(*(x[rows] for x in tensors), start)
        for slot, (state, output) in zip(slots[rows], steps, strict=True):
            expected[slot] = state
            out.append(output)
    where = ints([1, 3, 2]), ints(slots), accepted and ints(accepted)
    y = xllm.recurrent_gated_delta_rule(q, k, v, states, beta, 0.5, *where, g, gk)
    assert_close(y[1:], out, atol=1e-5)
    assert_close(states.mT, expected, atol=1e-5)
