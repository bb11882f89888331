import numpy as np
import pytest

import rtkernels as rk
from tests.reference import moe as reference
from tests.support import Padded, assert_close, assign, device, host, huge, normal, poisoned

DEEPSEEK = dict(top_k=8, scoring="sigmoid", num_groups=8, top_groups=4, scale=2.5)


def assert_routes(logits, bias=None, out=None, **options):
    weights, ids = rk.moe_route(logits, bias=bias, out=out, **options)
    expected_weights, expected_ids = reference.moe_route(host(logits), bias=host(bias), **options)
    np.testing.assert_array_equal(host(ids), expected_ids)
    assert_close(weights, expected_weights, rtol=4e-6)


@pytest.mark.parametrize(
    ("experts", "dtype", "bias_dtype", "options"),
    [
        (8, "float32", None, dict(top_k=2)),
        (8, "float32", None, dict(top_k=8, renormalize=False)),
        (1, "float32", None, dict(top_k=1)),
        (16, "bfloat16", None, dict(top_k=1, scoring="sigmoid", renormalize=False)),
        (60, "float16", "float16", dict(top_k=4, scale=0.5)),
        (256, "float32", "float32", DEEPSEEK),
        (160, "float32", "float32", DEEPSEEK | dict(num_groups=32, top_groups=3)),
        (160, "float32", None, dict(top_k=6, num_groups=8, top_groups=3, group_score="max")),
        (32, "float32", None, dict(top_k=3, num_groups=32, top_groups=3)),
        (1024, "bfloat16", None, dict(top_k=40, scoring="none", renormalize=False)),
        (256, "float32", "float32", dict(top_k=6, scoring="sqrt_softplus", scale=1.5)),
        (2048, "float32", None, dict(top_k=10)),
    ],
)
def test_matches_reference(rng, experts, dtype, bias_dtype, options):
    logits = assign(Padded((37, experts), dtype, shift=1).array, rng.normal(0, 2, (37, experts)))
    outs = [Padded((37, options["top_k"]), kind, shift=1) for kind in ("float32", "int32")]
    bias = bias_dtype and normal(rng, experts, bias_dtype, 0.1)
    assert_routes(logits, bias, tuple(out.array for out in outs), **options)
    for out in outs:
        out.assert_padding_untouched()


@pytest.mark.parametrize("options", [dict(top_k=8), DEEPSEEK])
def test_ties_go_to_the_lower_index(rng, options):
    logits = rng.integers(0, 2, (9, 256)) * rng.integers(0, 2, (9, 1)) * rng.choice([-1.0, 1], 256)
    assert_routes(device(logits, "float32"), **options)


def test_given_picks_are_only_weighed(rng):
    logits, picks = normal(rng, (5, 40), "float32", 30), rng.integers(0, 40, (5, 3))
    picks[1, 0], picks[2, 2], picks[3] = -1, 40, 2**40
    options = dict(top_k=3, scoring="sqrt_softplus", scale=1.5)
    weights, ids = rk.moe_route(logits, picks=device(picks), **options)
    exists = (picks >= 0) & (picks < 40)
    scores = np.take_along_axis(reference.SCORINGS["sqrt_softplus"](host(logits)), picks % 40, 1)
    totals = (scores * exists).sum(1, keepdims=True)
    np.testing.assert_array_equal(host(ids), np.where(exists, picks, -1))
    assert_close(weights, 1.5 * scores * exists / np.maximum(totals, 1e-99), rtol=4e-6, atol=1e-18)


@pytest.mark.parametrize(("first_id", "shared_ids"), [(None, [8, 9]), (0, [0, 1])])
def test_shared_experts_follow_the_picked_ones(rng, first_id, shared_ids):
    logits, gates = normal(rng, (5, 8), "float32"), normal(rng, 5, "bfloat16")
    options = dict(top_k=3, scale=2.0, valid_tokens=4)
    shared = dict(shared_experts=2, first_shared_id=first_id, shared_weight=gates)
    weights, ids = map(host, rk.moe_route(logits, **options, **shared))
    for found, plain in zip((weights, ids), rk.moe_route(logits, **options), strict=True):
        np.testing.assert_array_equal(found[:, :3], host(plain))
    assert ids[:, 3:].tolist() == 4 * [shared_ids] + [[-1, -1]]
    assert weights[:, 3:].T.tolist() == 2 * [[*host(gates)[:4], 0]]


def test_saturated_scores_keep_the_order_of_their_logits():
    logits = device([[20, 40, 30, -300]], "bfloat16")
    assert host(rk.moe_route(logits, top_k=2, scoring="sigmoid")[1]).tolist() == [[1, 2]]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("options", [dict(top_k=8), DEEPSEEK])
def test_rows_that_are_not_finite(rng, options, has_bias):
    logits = rng.standard_normal((5, 256))
    logits[0], logits[1], logits[2, ::2], logits[3, 77] = np.nan, -np.inf, np.nan, np.inf
    bias = normal(rng, 256, "float32", 0.001) if has_bias else None
    weights, ids = map(host, rk.moe_route(device(logits, "float32"), bias=bias, **options))
    assert all(len(set(row) & set(range(256))) == 8 for row in ids)
    assert np.isfinite(weights).all()
    assert not weights[:2].any()
    assert (ids[2] % 2 == 1).all()
    assert ids[3, 0] == 77


def test_negative_merits_take_nothing_from_rejected_groups(rng):
    assert_routes(normal(rng, (9, 256), "float32"), device([-3] * 256, "float32"), **DEEPSEEK)


@pytest.mark.parametrize("valid", [lambda: 3, lambda: device(3, "int64")])
def test_padded_rows_and_replicas(rng, valid):
    logits, loads = normal(rng, (7, 4), "float32"), device([10, 0, 0, 0], "int32")
    copies = [[0, 4, 5], [1], [6, 2], []]
    replicas = device([(row + [-1] * 3)[:3] for row in copies], "int32")
    weights, ids, counted = rk.moe_route(
        logits, top_k=3, valid_tokens=valid(), replicas=replicas, loads=loads
    )
    expected, logical = reference.moe_route(host(logits)[:3], top_k=3)
    taken = [[np.resize(copies[e] or -1, 3)[t] for e in row] for t, row in enumerate(logical)]
    assert host(ids).tolist() == taken + [[-1] * 3] * 4
    assert_close(weights, np.pad(expected, [(0, 4), (0, 0)]))
    assert counted is loads
    assert (host(loads) == np.bincount(logical.ravel(), minlength=4) + np.eye(4)[0] * 10).all()


def test_far_rows(rng):
    with huge((3, 2**30 + 8), "bfloat16") as whole:
        logits = assign(whole[:, :16], rng.standard_normal((3, 16)))
        assert_routes(logits, top_k=1, scoring="sigmoid")


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"top_k": 0}, ValueError, "top_k is 0; expected 1 to 8"),
        (lambda: {"top_k": 3, "num_groups": 4}, ValueError, "top_k is 3; expected 1 to 2"),
        (lambda: {"num_groups": 3}, ValueError, "num_groups is 3; expected a divisor of 8"),
        (lambda: {"top_groups": 2}, ValueError, "top_groups is 2"),
        (lambda: {"scoring": "tanh"}, ValueError, "scoring is 'tanh'"),
        (lambda: {"logits": poisoned((1, 2049), "float32")}, ValueError, "expected 1 to 2048"),
        (lambda: {"bias": poisoned(7, "float32")}, ValueError, "bias has shape"),
        (lambda: {"loads": poisoned(8, "int64")}, TypeError, "loads has dtype"),
        (lambda: {"valid_tokens": -1}, ValueError, "valid_tokens is -1"),
    ],
)
def test_wrong_arguments(wrong, error, message):
    with pytest.raises(error, match=message):
        rk.moe_route(**{"logits": poisoned((2, 8), "float32"), "top_k": 2, **wrong()})
