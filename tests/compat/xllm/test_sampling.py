import numpy as np
import pytest
import torch
from scipy.special import softmax

from rtkernels.compat import xllm
from tests.compat.support import assert_close, host, ints, normal, tensor


def test_filters(rng):
    logits = normal(rng, 2, 50, dtype=torch.float32)
    heat, counts, masses = [0.5, 2.0], [5, 30], [0.9, 0.5]
    assert xllm.apply_top_k_top_p(logits=logits, temperatures=tensor(heat)).equal(logits)
    found = xllm.apply_top_k_top_p(
        **dict(logits=logits, temperatures=tensor(heat, torch.float32)),
        **dict(top_k=tensor(counts), top_p=tensor(masses, torch.float32)),
    )
    expected = np.full((2, 50), -np.inf)
    for row, x in enumerate(host(logits) / np.c_[heat]):
        best = np.argsort(-x)[: counts[row]]
        best = best[: np.searchsorted(softmax(x[best]).cumsum(), masses[row]) + 1]
        expected[row, best] = x[best]
    assert_close(found, expected)


def test_tokens_follow_their_probabilities_and_torchs_seed():
    probs = tensor([0.1, 0.0, 0.6, 0.3], torch.float32).repeat(20, 20, 1)
    xllm.random_sample(logits=probs[0])
    draws = [(torch.manual_seed(seed), xllm.random_sample(logits=probs))[1] for seed in (1, 1, 2)]
    assert draws[0].equal(draws[1])
    assert not draws[0].equal(draws[2])
    assert draws[0].shape == (20, 20)
    assert draws[0].dtype == torch.int64
    assert_close(draws[0].flatten().bincount() / 400, host(probs[0, 0]), atol=0.08)


@pytest.mark.parametrize("has_draft_probs", [True, False])
def test_rejection(rng, has_draft_probs):
    counts, vocabulary = [3, 0, 1, 2, 3, 1, 2], 4
    total, ends = sum(counts), np.cumsum(counts)
    target, draft = (x.softmax(-1) for x in normal(rng, 2, total, vocabulary, dtype=torch.float32))
    drafts, bonus = rng.integers(0, vocabulary, total), 10 + np.arange(len(counts))
    uniforms, noise = rng.random(total) / 2, rng.exponential(size=(total, vocabulary))
    found = xllm.rejection_sample(
        **dict(draft_token_ids=ints(drafts), bonus_token_ids=ints(bonus), max_spec_len=3),
        **dict(num_draft_tokens=ints(counts), cu_num_draft_tokens=ints(ends)),
        **dict(draft_probs=draft if has_draft_probs else None, target_probs=target),
        uniform_rand=tensor(uniforms, torch.float32),
        uniform_probs=tensor(noise, torch.float32),
    )
    p, q, expected = (
        host(target),
        host(draft) if has_draft_probs else np.eye(vocabulary)[drafts],
        [],
    )
    for count, end, last in zip(counts, ends, bonus, strict=True):
        tokens = []
        for row in range(end - count, end):
            if uniforms[row] > p[row, drafts[row]] / q[row, drafts[row]]:
                last = np.argmax(np.maximum(p[row] - q[row], 0) / noise[row])
                break
            tokens.append(drafts[row])
        expected += [*tokens, last] + [-1] * (count - len(tokens))
    assert found.tolist() == expected
    assert -1 in expected
