"""Sampling, grammars and draft trees."""

import numpy as np
import pytest
import torch
from scipy import stats

from rtkernels.compat import sgl_kernel
from rtkernels.compat.sgl_kernel import musa
from tests.compat.sgl_kernel.operands import filled, floats, raw
from tests.compat.support import DEVICE, assert_close, host, ints, normal, tensor
from tests.reference import sampling, speculative

PROBS = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
DRAWS = 300
PARENTS = np.array([[-1, 0, 0, 1, 1, 3], [-1, 0, 0, 2, 3, 3]])
NODES = 6
assert_equal = np.testing.assert_array_equal


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (sgl_kernel.top_k_renorm_prob, dict(top_k=2)),
        (sgl_kernel.top_p_renorm_prob, dict(top_p=0.7)),
        (musa.top_k_renorm_probs, dict(top_k=2)),
        (musa.top_p_renorm_probs, dict(top_p=0.7)),
    ],
)
def test_filters(function, options):
    expected = sampling.distribution(PROBS, input="probs", **options)
    assert_close(function(floats([PROBS]), **options), [expected])


def test_top_k_mask_logits():
    masked = sgl_kernel.top_k_mask_logits(floats([PROBS]), 2)
    assert_close(masked, [np.where(PROBS > 0.2, PROBS, -np.inf)])


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (sgl_kernel.min_p_sampling_from_probs, dict(min_p=0.55)),
        (sgl_kernel.top_p_sampling_from_probs, dict(top_p=0.7)),
        (sgl_kernel.top_k_top_p_sampling_from_probs, dict(top_k=3, top_p=0.7)),
        (sgl_kernel.top_k_top_p_sampling_from_logits, dict(top_k=3, top_p=0.7)),
        (musa.min_p_sampling_from_probs, dict(min_p=0.3)),
        (musa.top_p_sampling_from_probs, dict(top_p=0.5)),
        (musa.top_k_top_p_sampling_from_probs, dict(top_k=4, top_p=0.8)),
    ],
)
def test_draws_follow_the_distribution(function, options):
    x = floats([np.log(PROBS) if "logits" in function.__name__ else PROBS] * DRAWS)
    tokens = function(x, generator=torch.Generator(DEVICE).manual_seed(0), **options)
    expected = sampling.distribution(PROBS, input="probs", **options)
    low, high = stats.binom.interval(1 - 1e-6, DRAWS, expected)
    counts = np.bincount(host(tokens), minlength=len(PROBS))
    assert ((low <= counts) & (counts <= high)).all()


@pytest.mark.parametrize(("k", "dim"), [(1, -1), (3, 1)])
def test_fast_topk(rng, k, dim):
    x = normal(rng, 2, 7, 5, dtype=torch.float32)
    found, expected = sgl_kernel.fast_topk(x, k, dim), torch.topk(x, k, dim)
    torch.testing.assert_close(found.values, expected.values, rtol=0, atol=0)
    torch.testing.assert_close(found.indices, expected.indices)


@pytest.mark.parametrize("rows", [None, [2, 0]])
def test_token_bitmask(rng, rows):
    logits, allowed = normal(rng, 3, 64, dtype=torch.float32), rng.random((3, 64)) < 0.5
    bitmask = tensor(np.packbits(allowed, 1, "little").view(np.int32))
    allowed[1] |= rows is not None
    expected = np.where(allowed, host(logits), -np.inf)
    sgl_kernel.apply_token_bitmask_inplace_cuda(logits, bitmask, rows)
    assert_close(logits, expected, rtol=0)


def build(parent_list, selected, mask, mode):
    nodes = len(selected[0]) + 1
    positions, *links = filled(4, 2, nodes, dtype=torch.int64, value=-1)
    inputs = parent_list, tensor(selected), tensor([3, 5])
    sgl_kernel.build_tree_kernel_efficient(
        *inputs, mask, positions.view(-1), *links, 2, 3, nodes, mode
    )
    return positions, *links


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_building_trees(mode):
    masks, depths, *links = map(np.array, zip(*map(speculative.build_tree, PARENTS), strict=True))
    prefixed = [np.hstack([np.ones((NODES, n)), x]) for n, x in zip([3, 5], masks, strict=True)]
    expected = [np.hstack([x.ravel() for x in prefixed]), masks, np.packbits(masks, -1, "little")]
    mask = filled(expected[mode].size + 1, dtype=torch.uint8 if mode == 2 else torch.bool, value=1)
    parent_list = tensor([[-1, 0, 1, 2, 3], [-1, 0, 1, 4, 5]])
    found = build(parent_list, [[0, 1, 2, 3, 6], [0, 1, 4, 6, 7]], mask, mode)
    assert_equal(raw(mask), [*expected[mode].ravel(), 1])
    numbers = np.arange(2 * NODES).reshape(2, NODES)
    assert_equal([host(x) for x in found], [depths + np.c_[[3, 5]], numbers, *links])


def test_a_tree_of_one_step_has_no_parents():
    mask = filled(2, 3, 3, dtype=torch.bool)
    positions, *_ = build(torch.empty(2, 0, device=DEVICE), [[0, 1]] * 2, mask, 1)
    assert_equal(host(positions), [[3, 4, 4], [5, 6, 6]])
    assert_equal(host(mask), [speculative.build_tree([-1, 0, 0])[0]] * 2)


@pytest.mark.parametrize("thresholds", [None, (1.0, 1.0), (0.5, 0.6), (0.0, 0.0)])
def test_verifying_trees(rng, thresholds):
    drafts, numbers = np.array([[0, 1, 2, 0, 3, 1]] * 2), rng.permutation(12).reshape(2, NODES)
    links = np.array([speculative.build_tree(parents)[2:] for parents in PARENTS])
    tree = map(tensor, (drafts, numbers, links[:, 0], links[:, 1]))
    outputs = filled(2 * NODES), filled(2, 4), filled(2)
    coins, finals = rng.random((2, NODES), np.float32), rng.random(2, np.float32)
    if thresholds is None:
        greedy = np.array([[1, 3, 0, 0, 2, 0], [2, 0, 0, 3, 0, 0]])
        target = np.eye(4)[greedy]
        sgl_kernel.verify_tree_greedy(*outputs, *tree, tensor(greedy))
    else:
        target = rng.dirichlet(np.ones(4), (2, NODES))
        random = map(floats, (coins, finals, target, 0 * target))
        sgl_kernel.tree_speculative_sampling_target_only(*outputs, *tree, *random, *thresholds)
    predicts, paths, counts = np.full(2 * NODES, -7), np.full((2, 4), -7), []
    for i, parents in enumerate(PARENTS):
        tokens, path = speculative.verify_tree(
            drafts[i], parents, target[i], coins[i], finals[i], 3, *thresholds or ()
        )
        predicts[numbers[i, path]], paths[i, : len(path)] = tokens, numbers[i, path]
        counts.append(len(path) - 1)
    for actual, expected in zip(outputs, (predicts, paths, counts), strict=True):
        assert_equal(host(actual), expected)


def test_segment_packbits(rng):
    bits, y = rng.random(30) < 0.5, filled(9, dtype=torch.uint8, value=77)
    expected = host(y)
    expected[1:3], expected[5:8] = (np.packbits(x, None, "little") for x in (bits[:11], bits[11:]))
    sgl_kernel.segment_packbits(tensor(bits), ints([0, 11, 11, 30]), ints([1, 4, 5, 8]), y, 3)
    assert_equal(host(y), expected)
