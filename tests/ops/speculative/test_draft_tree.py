import numpy as np
import pytest

import rtkernels as rk
from tests.ops.sampling.test_sampling import DRAWS
from tests.ops.speculative.test_verify_draft import (
    LAST_UNIFORM,
    assert_follows_model,
    sparse_probs,
    unpadded,
)
from tests.reference import speculative as reference
from tests.support import Padded, assert_close, device, fetch, host, normal, poisoned, xp


def random_parents(rng, batch, nodes):
    return np.array([[-1, *rng.integers(np.arange(1, nodes))] for _ in range(batch)])


def links_of(parents):
    return rk.build_draft_tree(device(parents), device(np.zeros(len(parents), int)))[2:]


def assert_tree(tree, parents, seq_lens):
    masks, depths, *links = map(np.stack, zip(*map(reference.build_tree, parents), strict=True))
    expected = np.concatenate(masks), (depths + seq_lens[:, None]).ravel(), *links
    for got, wanted in zip(tree, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("nodes", [1, 13, 150])
def test_build_from_parents(rng, nodes):
    parents, seq_lens = random_parents(rng, 4, nodes), rng.integers(1000, size=4)
    parents[2] = np.arange(nodes) - 1
    parents[3] = rng.integers(-1, nodes + 1, nodes)  # with orphans and circles
    tree = rk.build_draft_tree(device(parents), device(seq_lens))
    assert_tree(map(fetch, tree), parents, seq_lens)
    packed, *_ = rk.build_draft_tree(device(parents), device(seq_lens), mask_format="packed")
    np.testing.assert_array_equal(fetch(packed), np.packbits(fetch(tree[0]), 1, "little"))


def eagle_draft(rng, top_k, steps, nodes):
    """Each step gives its best `top_k` candidates as many children. The best of all are kept."""
    scores, parent_of, expanded = list(rng.random(top_k)), [-1] * top_k, [-1]
    newest = range(top_k)
    for _ in range(steps - 1):
        best, first = sorted(newest, key=lambda c: -scores[c])[:top_k], len(scores)
        for candidate in best:
            scores += list(scores[candidate] * rng.random(top_k))
            parent_of += [candidate] * top_k
        expanded, newest = expanded + best, range(first, len(scores))
    selected = sorted(np.argsort(scores)[::-1][: nodes - 1])
    return expanded, selected, [-1, *([-1, *selected].index(parent_of[c]) for c in selected)]


@pytest.mark.parametrize("mask_format", ["packed", "ragged"])
def test_build_from_the_lists_of_eagle(rng, mask_format):
    drafts = [eagle_draft(rng, top_k=4, steps=5, nodes=20) for _ in range(3)]
    expanded, selected, parents = map(np.array, zip(*drafts, strict=True))
    seq_lens = np.array([5, 0, 11])
    size = 20 * (seq_lens + 20).sum()
    mask = device(np.ones(size, bool)) if mask_format == "ragged" else poisoned((60, 4), "uint8")
    outs = Padded((60,), "int64"), Padded((3, 20), "int64"), Padded((3, 20), "int32")
    mask, *rest = rk.build_draft_tree(
        *(device(expanded), device(seq_lens)),
        selected=device(selected),
        top_k=4,
        mask_format=mask_format,
        out=(mask, *(out.array for out in outs)),
    )
    if mask_format == "ragged":
        parts = np.split(fetch(mask), np.cumsum(20 * (seq_lens + 20))[:-1])
        assert all(part.reshape(20, -1)[:, :-20].all() for part in parts)
        mask = np.concatenate([part.reshape(20, -1)[:, -20:] for part in parts])
    else:
        mask, spare = np.split(np.unpackbits(fetch(mask), 1, bitorder="little"), [20], axis=1)
        assert not spare.any()
    assert_tree([mask, *map(fetch, rest)], parents, seq_lens)
    for out in outs:
        out.assert_padding_untouched()


@pytest.mark.parametrize("second", [3, 2**31 - 1])
def test_ragged_rows_without_room_are_left_out(second):
    whole = device(np.ones(30, bool))
    out = whole[:9], *(poisoned(shape, "int32") for shape in [(6,), (3, 2), (3, 2)])
    rk.build_draft_tree(
        device([[-1, 0]] * 3), device([1, second, 0]), mask_format="ragged", out=out
    )
    assert np.flatnonzero(~fetch(whole)).tolist() == [2]


@pytest.mark.parametrize("mask_format", ["bool", "packed"])
def test_under_the_mask_each_node_attends_to_its_context_and_ancestors(rng, mask_format):
    parents, seq_lens = random_parents(rng, 2, 11), np.array([40, 3])
    q, (k, v) = normal(rng, (22, 1, 64), "float16"), normal(rng, (2, 2, 64, 1, 64), "float16")
    mask, *_ = rk.build_draft_tree(device(parents), device(seq_lens), mask_format=mask_format)
    out = rk.paged_attention(
        *(q, k, v, device([[0], [1]], "int32"), device(seq_lens + 11, "int32")),
        cu_seqlens_q=device([0, 11, 22], "int32"),
        mask=mask,
        mask_new_keys=True,
    )
    expected = []
    for (request, node), query in zip(np.ndindex(2, 11), host(q)[:, 0], strict=True):
        context = seq_lens[request]
        seen = [
            *range(context),
            *(context + n for n in reference.ancestors(parents[request], node)),
        ]
        weights = np.exp(host(k)[request, seen, 0] @ query / 8)
        expected.append([weights @ host(v)[request, seen, 0] / weights.sum()])
    assert_close(out, expected, atol=2e-3)


def distinct_siblings(rng, parents, tokens):
    drafts = np.zeros_like(parents)
    for request, node in np.ndindex(parents.shape):
        brood = reference.children(parents[request], node)
        drafts[request, brood] = rng.choice(tokens, len(brood), replace=False)
    return drafts


@pytest.mark.parametrize(
    ("target_dtype", "options"),
    [
        ("int64", {}),
        ("int32", {"max_depth": 1}),
        ("float32", {}),
        ("float32", {"max_depth": 1}),
        ("bfloat16", {"threshold_single": 0.125}),
        ("float32", {"threshold_sum": 0.25}),
    ],
)
def test_verify(rng, target_dtype, options):
    batch, nodes = 60, 9
    parents = random_parents(rng, batch, nodes)
    probs, places = sparse_probs(rng, (batch, nodes), 1000, likely=8)
    drafts = distinct_siblings(rng, parents, places)
    uniforms = device(rng.random((batch, nodes)), "float32"), device(rng.random(batch), "float32")
    if target_dtype.startswith("int"):
        target = device(probs.argmax(-1), target_dtype)
        probs = 1.0 * (probs == probs.max(-1, keepdims=True))
    else:
        target, options = device(probs, target_dtype), {**options, "uniforms": uniforms}
        probs = host(target)
    tokens, count, path = rk.verify_draft_tree(
        device(drafts), *links_of(parents), target, **options
    )
    depth = options.get("max_depth", nodes - 1)
    thresholds = options.get("threshold_single", 1), options.get("threshold_sum", 1)
    rows = zip(drafts, parents, probs, *map(host, uniforms), strict=True)
    expected = [reference.verify_tree(*row, depth, *thresholds) for row in rows]
    assert list(zip(unpadded(tokens, count), unpadded(path, count), strict=True)) == expected
    assert tokens.shape == (batch, depth + 1)
    assert fetch(count).max() >= min(depth, 2)


def test_output_has_the_distribution_of_the_target(rng):
    model, drafts = rng.dirichlet(np.full(4, 2), 4), [0, 1, 3, 0, 2, 1, 3]
    arrays = (
        device([drafts]),
        *links_of([[-1, 0, 0, 1, 1, 2, 4]]),
        device([model[drafts]], "float32"),
    )
    repeated = (xp.broadcast_to(array, (DRAWS, *array.shape[1:])) for array in arrays)
    tokens, count, _ = rk.verify_draft_tree(*repeated, seed=1, offset=0)
    assert set(fetch(count)) == {0, 1, 2, 3}
    assert_follows_model(rng, unpadded(tokens, count), model)


@pytest.mark.parametrize("final", [0.0, LAST_UNIFORM])
def test_siblings_that_fall_just_short_still_give_a_possible_token(final):
    target = np.zeros((1, 3, 1000))
    target[0, 0, [300, 700]] = [0.4999, 0.5]
    tokens, count, _ = rk.verify_draft_tree(
        *(device([[0, 300, 700]]), *links_of([[-1, 0, 0]]), device(target, "float32")),
        uniforms=(device([[LAST_UNIFORM] * 3], "float32"), device([final], "float32")),
    )
    assert unpadded(tokens, count) == [[700 if final else 300]]


def test_links_in_a_circle_end():
    drafts, circle = device([[0, 1, 2]]), device([[1, 2, 1]])
    assert fetch(rk.verify_draft_tree(drafts, circle, circle, device([[9, 9, 9]]))[1]) == [0]
    assert fetch(rk.verify_draft_tree(drafts, circle, circle, device([[1, 2, 1]]))[1]) == [2]


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        (0, {}, "parents makes trees of 0 nodes"),
        (1025, {}, "expected 1 to 1024"),
        (4, {"top_k": 2}, "selected and top_k go together"),
        (4, {"mask_format": "ragged"}, "expected an out"),
        (4, {"mask_format": "full"}, "mask_format is 'full'"),
    ],
)
def test_wrong_trees_are_named(nodes, options, message):
    with pytest.raises(ValueError, match=message):
        rk.build_draft_tree(poisoned((2, nodes), "int32"), device([1, 2]), **options)


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        (((2, 3), "int32"), {}, ValueError, r"target has shape \[2, 3\]"),
        (((2, 4), "int32"), {"seed": 1}, ValueError, "seed is given, but target holds tokens"),
        (((2, 4), "int32"), {"max_depth": -1}, ValueError, "max_depth is -1"),
        (((2, 4, 8), "float32"), {}, TypeError, "seed is None"),
        (((2, 4, 8), "float32"), dict(seed=0, offset=0, threshold_sum=2), ValueError, "sum is 2"),
    ],
)
def test_wrong_targets_are_named(target, options, error, message):
    with pytest.raises(error, match=message):
        rk.verify_draft_tree(*[poisoned((2, 4), "int32")] * 3, poisoned(*target), **options)
