"""Choosing experts, sorting tokens by them, and adding up."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.fastdeploy.support import assert_equal, assert_near, call, ints, normal, wide

TOKENS, EXPERTS, TOP_K, HIDDEN = 9, 8, 2, 128


def best(scores, bias=0.0, renormalize=False):
    ids = np.argsort(-(scores + bias), axis=1)[:, :TOP_K]
    weights = np.take_along_axis(scores, ids, 1)
    return ids, weights / weights.sum(1, keepdims=True) if renormalize else weights


def best_of_groups(logits, renormalize=False):
    probs = softmax(logits.reshape(len(logits), TOP_K, -1), axis=-1)
    ids, weights = probs.argmax(-1) + np.arange(TOP_K) * probs.shape[-1], probs.max(-1)
    return ids, weights / weights.sum(1, keepdims=True) if renormalize else weights


def gate(rng):
    return normal(rng, TOKENS, EXPERTS, dtype="float32"), rng.random(EXPERTS, "float32") / 4


def local_choices(rng):
    """Some are of other ranks' experts."""
    ids = np.argsort(rng.random((TOKENS, EXPERTS + 3)))[:, :TOP_K] - 3
    return np.maximum(ids, -1), rng.random((TOKENS, TOP_K), "float32")


def by_expert(ids):
    """The choices in order, and each expert's count."""
    order = np.argsort(ids.ravel(), kind="stable")
    return order[ids.ravel()[order] >= 0], np.bincount(ids[ids >= 0], minlength=EXPERTS)


@pytest.mark.parametrize("normalizes", [False, True])
def test_topk_select(rng, normalizes):
    logits, bias = gate(rng)
    given = dict(
        gating_logits=logits, bias=bias[None], moe_topk=TOP_K, apply_norm_weight=normalizes
    )
    ids, weights = call("moe_topk_select", given)
    expected = best(softmax(wide(logits), axis=1), bias, normalizes)
    assert_equal(ids, expected[0], "int64")
    assert_near(weights, expected[1], roundings=16)


@pytest.mark.parametrize(("normalizes", "fused"), [(True, False), (False, False), (True, True)])
def test_redundant_experts(rng, normalizes, fused):
    (logits, bias), loads = gate(rng), np.full(EXPERTS, 5, "int32")
    copies = np.arange(100, 100 + 3 * EXPERTS, dtype="int32").reshape(EXPERTS, 3)
    counts = rng.integers(1, 4, EXPERTS, "int32")
    ids, weights = call(
        "f_moe_redundant_topk_select",
        dict(gating_logits=logits, bias=bias, moe_topk=TOP_K, tokens_per_expert_stats_list=loads),
        dict(expert_id_to_ep_rank_array=copies, expert_in_rank_num_list=counts),
        dict(apply_norm_weight=normalizes, enable_softmax_top_k_fused=fused),
        redundant_ep_rank_num_plus_one=3,
    )
    experts, expected = best(softmax(wide(logits), axis=1), bias, normalizes)
    assert_near(weights, expected, roundings=16)
    has_copies = normalizes and not fused
    turns = np.arange(TOKENS)[:, None] % counts[experts]
    assert_equal(ids, copies[experts, turns] if has_copies else experts, "int64")
    assert_equal(loads, 5 + has_copies * by_expert(experts)[1])


def test_noaux_tc(rng):
    scores = rng.random((TOKENS, 16), "float32")
    biased = scores + rng.random(16, "float32")
    group_scores = np.sort(biased.reshape(TOKENS, 4, 4))[..., -2:].sum(-1)
    allowed = np.repeat(group_scores >= np.sort(group_scores)[:, -2:-1], 4, axis=1)
    kept = wide(scores) * (biased * allowed >= np.sort(biased * allowed)[:, -3:-2])
    options = dict(n_group=4, topk_group=2, topk=3, routed_scaling_factor=2.5)
    (result,) = call("noaux_tc", options, scores=scores, scores_with_bias=biased)
    assert_near(result, 2.5 * kept / kept.sum(1, keepdims=True), roundings=8)
    assert_equal(scores, result, "float32")


def test_counts():
    given = dict(topk_ids=np.repeat([0, 2, 3], [128, 129, 1]).reshape(-1, 2), num_experts=4)
    counts = [128, 0, 129, 1]
    assert_equal(call("count_tokens_per_expert_func", given), [counts, [128, 0, 256, 128]])
    assert call("get_expert_token_num", given) == [counts, [256, 0, 256, 128], [258, 640]]


def test_blocks_for_triton():
    given = dict(topk_ids=np.array([[2, 0], [2, 3], [0, 2]]), num_experts=5, GEMM_BLOCK_SIZE_M=2)
    choices, experts, rows = call("tritonmoe_preprocess_func", given)
    assert_equal(choices, [1, 4, 0, 2, 5, 6, 3, 6, 6, 6, 6])
    assert_equal(experts, [0, 2, 2, 3, -1])
    assert_equal(rows, [8])


def assert_sorted(rows, x, choices, in_scales):
    if in_scales is None:
        return assert_equal(rows, x[choices // TOP_K], x.dtype)
    assert rows.dtype == "int8"
    np.testing.assert_allclose(
        rows, 127 * in_scales[:, None] * wide(x[choices // TOP_K]), atol=0.501
    )


@pytest.mark.parametrize("mode", ["softmax", "group_moe", "topk_only_mode", "w4a8"])
def test_dispatch(rng, mode):
    x, (logits, bias) = normal(rng, TOKENS, HIDDEN), gate(rng)
    scales = rng.uniform(0.1, 0.2, EXPERTS).astype("float32") if mode == "w4a8" else None
    given = dict(input=x.reshape(3, 3, -1), gating_output=logits, gating_correction_bias=bias)
    results = call("moe_expert_dispatch", given, {mode: True}, moe_topk=TOP_K, w4a8_in_scale=scales)
    scores = wide(logits) if mode == "topk_only_mode" else softmax(wide(logits), axis=1)
    ids, weights = best_of_groups(wide(logits)) if mode == "group_moe" else best(scores, bias)
    choices, counts = by_expert(ids)
    experts = ids.ravel()[choices]
    assert_sorted(results[0], x, choices, None if scales is None else scales[experts])
    assert_equal(results[1], counts.cumsum(), "int64")
    assert_equal(results[2], np.argsort(choices).reshape(TOKENS, TOP_K).T)
    assert_near(results[3], weights, roundings=16)
    assert_equal(results[4], ids)
    assert_equal(results[5], experts)


@pytest.mark.parametrize("normalizes", [False, True])
def test_reduce(rng, normalizes):
    y, bias = normal(rng, TOKENS * TOP_K, HIDDEN), normal(rng, EXPERTS, 1, HIDDEN)
    rows = rng.permutation(len(y)).astype("int32").reshape(TOP_K, TOKENS)
    ids, weights = rng.integers(EXPERTS, size=rows.T.shape, dtype="int32"), local_choices(rng)[1]
    given = dict(ffn_out=y, top_k_weight=weights, permute_indices_per_token=rows, top_k_indices=ids)
    options = dict(down_proj_bias=bias, norm_topk_prob=normalizes, routed_scaling_factor=2.5)
    factors = 2.5 * weights / (weights.sum(1, keepdims=True) if normalizes else 1)
    expected = np.einsum("tj,tjh->th", factors, wide(y)[rows.T] + bias[ids, 0])
    assert_near(call("moe_expert_reduce", given, options), expected)


def assert_maps(ids, weights, rows, rows_by_expert, row_weights, experts_by_token):
    choices, _ = by_expert(ids)
    pairs, expected = (ids.ravel()[choices], choices // TOP_K), np.full((EXPERTS, TOKENS), -1)
    expected[pairs] = rows
    assert_equal(rows_by_expert, expected)
    assert_equal(row_weights[rows], weights.ravel()[choices], "float32")
    assert_equal(experts_by_token.T[pairs], pairs[0])


@pytest.mark.parametrize("kind", ["w16a16", "w4a8"])
def test_expert_parallel_dispatch_and_combine(rng, kind):
    x, (ids, weights) = normal(rng, TOKENS, HIDDEN), local_choices(rng)
    scales = rng.uniform(0.1, 0.2, EXPERTS).astype("float32") if kind == "w4a8" else None
    choices, counts = by_expert(ids)
    rows, rows_by_expert, ends, row_weights, experts_by_token, taken, experts = call(
        "ep_moe_expert_dispatch",
        dict(input=x, topk_ids=ids, topk_weights=weights, up_gate_proj_in_scale=scales),
        dict(token_nums_per_expert=counts.tolist(), token_nums_this_rank=len(choices)),
        moe_quant_type=kind,
    )
    assert_equal(experts, ids.ravel()[choices], "int64")
    assert_sorted(rows, x, choices, None if scales is None else scales[experts])
    assert_maps(
        ids, weights, np.arange(len(choices)), rows_by_expert, row_weights, experts_by_token
    )
    assert_equal(ends, counts.cumsum(), "int64")
    assert_equal(taken, counts)

    y, bias = normal(rng, len(choices), HIDDEN), normal(rng, EXPERTS, HIDDEN)
    (out,) = call(
        "ep_moe_expert_combine",
        dict(ffn_out=y, expert_scales_float=row_weights, permute_indices_per_token=rows_by_expert),
        dict(top_k_indices=experts_by_token, down_proj_bias=bias, routed_scaling_factor=9.0),
    )
    expected = np.zeros((TOKENS, HIDDEN))
    np.add.at(expected, choices // TOP_K, wide(y) * row_weights[:, None] + bias[experts])
    assert_near(out, expected)


@pytest.mark.parametrize("use_in_ep", [False, True])
def test_fp8_dispatch(rng, use_in_ep):
    x, scales = normal(rng, TOKENS, 256, dtype="float8_e4m3fn"), rng.random((TOKENS, 2), "float32")
    ids, weights = local_choices(rng)
    choices, counts = by_expert(ids)
    padded = ints(*(-(-counts // 128) * 128))
    codes, row_scales, rows_by_expert, ends, padded_ends, *maps, taken, experts = call(
        "ep_moe_expert_dispatch_fp8",
        dict(input=x, scale=scales, topk_ids=ids, topk_weights=weights, use_in_ep=use_in_ep),
        dict(token_nums_per_expert=ints(*counts), token_nums_per_expert_padded=padded),
        token_nums_this_rank_padded=int(padded.sum()),
    )
    rows = np.concatenate([np.arange(n) for n in counts]) + np.repeat(
        padded.cumsum() - padded, counts
    )
    expected = np.full(padded.sum() if use_in_ep else ids.size + EXPERTS * 127, -1)
    expected[rows] = ids.ravel()[choices]
    assert_equal(experts, expected)
    assert_equal(codes[rows], x[choices // TOP_K], x.dtype)
    assert_equal(row_scales[rows], scales[choices // TOP_K], "float32")
    assert_maps(ids, weights, rows, rows_by_expert, *maps)
    assert_equal(np.stack([ends, padded_ends]), [counts.cumsum(), padded.cumsum()], "int64")
    assert_equal(taken, counts)


def test_slabs(rng):
    x, (ids, weights) = normal(rng, TOKENS, HIDDEN), local_choices(rng)
    given = dict(x=x, topk_idx=ids, topk_weights=weights, num_experts=EXPERTS)
    slabs, counts, places = call("moe_deepgemm_permute", given, max_tokens_per_expert=TOKENS)
    choices, expected_counts = by_expert(ids)
    assert_equal(counts, expected_counts)
    assert_equal(places.ravel()[choices], np.concatenate([np.arange(n) for n in counts]))
    assert_equal(slabs[ids, places].reshape(-1, HIDDEN)[choices], x[choices // TOP_K], x.dtype)

    y = normal(rng, *slabs.shape)
    (out,) = call("moe_deepgemm_depermute", given, ffn_out=y, permute_indices_per_token=places)
    assert_near(out, np.einsum("tj,tjh->th", weights * (ids >= 0), wide(y)[ids, places]))


def test_a_rank_without_tokens():
    x, ids = np.zeros((0, HIDDEN), "float16"), np.zeros((0, TOP_K), "int64")
    rows, rows_by_expert, ends, row_weights, experts_by_token, *_ = call(
        "ep_moe_expert_dispatch",
        dict(input=x, topk_ids=ids, topk_weights=ids.astype("float32")),
        dict(token_nums_per_expert=[0] * EXPERTS, token_nums_this_rank=0),
    )
    assert_equal(ends, [0] * EXPERTS, "int64")
    (out,) = call(
        "ep_moe_expert_combine",
        dict(ffn_out=rows, expert_scales_float=row_weights, top_k_indices=experts_by_token),
        permute_indices_per_token=rows_by_expert,
    )
    assert out.shape == (0, HIDDEN)
    assert_equal(call("count_tokens_per_expert_func", topk_ids=ids, num_experts=3), [[0] * 3] * 2)
