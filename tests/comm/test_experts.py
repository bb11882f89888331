import numpy as np
import pytest

import rtkernels as rk
from tests.comm.ranks import Team, on_ranks
from tests.support import (
    ON_GPU,
    Padded,
    assert_close,
    assign,
    device,
    fetch,
    host,
    normal,
    rounding_error,
    xp,
)

TEAMS = Team(2), Team(3), Team(4), Team(2, "nccl")
EXPERTS, TOP_K = 12, 3


def draw_ids(rng, shape):
    ids = rng.integers(0, EXPERTS, shape, "int32")
    wild = rng.choice([-1, -(2**31), EXPERTS, 2**31 - 1], shape)
    return np.where(rng.random(shape) < 0.3, wild, ids).astype("int32")


@pytest.mark.parametrize(
    ("max_tokens", "hidden"), [(5, 256), (131, 64), (2, 16392), *[(5, 77)] * ON_GPU]
)
@on_ranks(*TEAMS[not ON_GPU :])
def test_tokens_go_to_their_experts_and_back(comm, rng, max_tokens, hidden):
    """Rank 0 is full and rank 1 idle. 131 tokens take two rounds, and 16,392 columns no box."""
    size, rank = comm.size, comm.rank
    counts = np.array([max_tokens, 0, *rng.integers(1, max_tokens, size - 2)])
    xs = rng.standard_normal((size, max_tokens, hidden)).astype("bfloat16")
    weights = rng.random((size, max_tokens, TOP_K), np.float32)
    ids = draw_ids(rng, weights.shape)
    ids[np.arange(max_tokens) >= counts[:, None]] = -1
    is_at = np.array([ids // (EXPERTS // size) == other for other in range(size)])
    own = rank, slice(counts[rank])
    x = assign(Padded(xs[own].shape, xs.dtype).array, xs[own])

    arrays = x, device(weights[own]), device(ids[own])
    sent = comm.dispatch(*arrays, num_experts=EXPERTS, max_tokens=max_tokens)
    arrives = is_at[rank].any(-1, keepdims=True)
    assert sent.expert_offset == rank * EXPERTS // size
    for got, expected in [
        (sent.expert_ids, np.where(is_at[rank], ids, -1)),
        (sent.weights, weights * arrives),
        (sent.x, xs.astype(float) * arrives),
    ]:
        np.testing.assert_array_equal(host(got), np.concatenate(expected))

    ys = rng.standard_normal((size, *xs.shape)).astype("bfloat16")
    y = device(np.concatenate(np.where(arrives, ys[rank], np.nan)), "bfloat16")
    out = Padded(x.shape, "bfloat16")
    expected = (ys.astype(float) * is_at.any(-1, keepdims=True)).sum(0)[own]
    assert_close(comm.combine(y, sent, out=out.array), expected, atol=1e-6)
    out.assert_padding_untouched()


@pytest.mark.parametrize("format", [None, rk.FP8_ROW, *[rk.FP8_GROUP] * ON_GPU], ids=bool)
@on_ranks(*TEAMS if ON_GPU else [Team(2)])
def test_equals_one_rank_that_holds_all_experts(comm, rng, format):
    tokens, hidden, inner = 6, 128, 128
    gate_up = normal(rng, (EXPERTS, 2 * inner, hidden), "bfloat16", hidden**-0.5)
    down = normal(rng, (EXPERTS, hidden, inner), "bfloat16", inner**-0.5)
    x = normal(rng, (comm.size, tokens, hidden), "bfloat16")[comm.rank]
    weights = device(rng.random((comm.size, tokens, TOP_K))[comm.rank], "float32")
    ids = device(draw_ids(rng, (comm.size, tokens, TOP_K))[comm.rank])
    if format:
        x = rk.quantize(x, format)

    def experts(x, weights, ids, first, count):
        own = slice(first, first + count)
        held = rk.quantize(gate_up[own], format) if format else gate_up[own]
        return rk.fused_moe(x, held, down[own], weights, ids, expert_offset=first)

    sent = comm.dispatch(x, weights, ids, num_experts=EXPERTS)
    y = experts(sent.x, sent.weights, sent.expert_ids, sent.expert_offset, EXPERTS // comm.size)
    expected = host(experts(x, weights, ids, 0, EXPERTS))
    atol = 2 * rounding_error("bfloat16") * np.abs(expected).max(-1, keepdims=True)
    assert_close(comm.combine(y, sent), expected, atol=atol)


@on_ranks(Team(2))
def test_no_rank_has_a_token(comm, rng):
    x, ids = xp.zeros((0, 8), "float16"), xp.zeros((0, 2), "int64")
    sent = comm.dispatch(x, None, ids, num_experts=2)
    assert fetch(comm.combine(sent.x, sent)).shape == (0, 8)


@on_ranks(Team(2))
def test_wrong_arguments(comm, rng):
    x, ids = normal(rng, (4, 128), "bfloat16"), xp.zeros((4, 2), "int32")
    one_scale = rk.Quantized(xp.zeros((4, 128), "uint8"), xp.ones((), "float32"), rk.FP8_TENSOR)
    for message, arrays, options in [
        ("num_experts is 3", (x, None, ids), dict(num_experts=3)),
        ("max_tokens is 3", (x, None, ids), dict(num_experts=4, max_tokens=3)),
        ("weights has shape", (x, x, ids), dict(num_experts=4)),
        ("expert_ids has shape", (x, None, ids[:2]), dict(num_experts=4)),
        ("belong to one token each", (one_scale, None, ids), dict(num_experts=4)),
    ]:
        with pytest.raises(ValueError, match=message):
            comm.dispatch(*arrays, **options)
    with pytest.raises(ValueError, match="y has shape"):
        comm.combine(x[:2], rk.comm.Dispatched(x, None, ids, 0, 2))
    with pytest.raises(ValueError, match="dispatched has 4 rows for 3 tokens"):
        comm.combine(x, rk.comm.Dispatched(x, None, ids, 0, 3))


@on_ranks(Team(2))
def test_the_received_tokens_can_be_sorted_by_expert_and_back(comm, rng):
    """Expert e multiplies by e + 1."""
    x = normal(rng, (comm.size, 5, 64), "float32")[comm.rank]
    ids = draw_ids(rng, (comm.size, 5, TOP_K))[comm.rank]
    sent = comm.dispatch(x, None, device(ids), num_experts=EXPERTS)
    held = EXPERTS // comm.size
    order = rk.moe_sort(sent.expert_ids, num_experts=held, expert_offset=sent.expert_offset)
    factors = device(host(order.block_experts) + sent.expert_offset + 1, "float32")
    y = rk.moe_combine(rk.gather_rows(sent.x, order.tokens) * factors[:, None], None, order.rows)
    expected = np.where((ids >= 0) & (ids < EXPERTS), ids + 1.0, 0).sum(1, keepdims=True) * host(x)
    assert_close(comm.combine(y, sent), expected)
