import numpy as np
import pytest

import rtkernels as rk
from tests.reference import serving as reference
from tests.serving.support import answers, batch_of, decoding, on_host
from tests.support import assign, device, fetch


@pytest.mark.parametrize("max_len", [40, 1024, 20_000])
@pytest.mark.parametrize(("min_ngram", "max_ngram"), [(1, 1), (2, 4), (3, 12)])
def test_ngram_drafts(rng, max_len, min_ngram, max_ngram):
    lengths = [0, 1, 2, max_len - 1, max_len - 3, *rng.integers(3, max_len, 7)]
    prompts = [rng.integers(rng.choice([1, 3, 30]), size=length).tolist() for length in lengths]
    batch = decoding(prompts, [[77] * 6] * len(prompts), max_len=max_len, pages=max_len)
    assign(batch.draft_limits, [6] * 9 + [0, 1, 4])
    b = on_host(rk.serving.ngram_draft(batch, min_ngram=min_ngram, max_ngram=max_ngram))
    assert b.num_drafts.any()
    for slot, prompt in enumerate(prompts):
        count = reference.draft_limit(b, slot)
        drafts = reference.ngram_drafts(prompt, count, min_ngram, max_ngram)
        assert b.drafts[slot].tolist() == drafts + [-1] * (6 - len(drafts))
        assert b.num_drafts[slot] == len(drafts)


def test_only_requests_that_decode_get_ngram_drafts():
    batch = decoding([[1, 2, 1, 2, 1]] * 3, max_drafts=3)
    assign(batch.cached_lens, [4, 3, 4])
    assign(batch.status, [1, 1, rk.serving.Status.STOPPED])
    assert rk.serving.ngram_draft(batch).drafts.tolist() == [[2, 1, 2], [-1] * 3, [-1] * 3]


def test_a_request_leaves_the_draft_model_at_its_limit_or_a_negative_token():
    batch = decoding([[1, 2]] * 4, max_drafts=3)
    assign(batch.draft_limits, [3, 1, 0, 3])
    _, step = rk.serving.schedule_step(batch, max_tokens=8)
    step = rk.serving.begin_draft(rk.serving.advance_batch(batch, step, device([3] * 4)), step)
    positions = []
    for tokens in ([4, 4, 4, 4], [5, 5, 5, -1], [6, 6, 6, 6], [7, 7, 7, 7]):
        _, step = rk.serving.advance_draft(batch, step, device(tokens))
        positions.append(step.positions.tolist())
    assert batch.drafts.tolist() == [[4, 5, 6], [4, -1, -1], [-1, -1, -1], [4, -1, -1]]
    assert batch.num_drafts.tolist() == [3, 1, 0, 1]
    np.testing.assert_array_equal(
        np.transpose(positions)[[0, 3]], [[2, 3, -1, -1], [2, -1, -1, -1]]
    )


def generate(logits, max_drafts, draw):
    """From a model that looks at the last token alone. Gives the answers and the steps taken."""
    batch, steps = batch_of([[0], [1, 2], [3]], max_drafts=max_drafts), 0
    while rk.serving.Status.RUNNING in batch.status.tolist():
        batch, step = rk.serving.schedule_step(batch, max_tokens=12)
        rows = step.output_rows.reshape(-1)
        tokens = draw(batch, step, rk.gather_rows(rk.gather_rows(logits, step.tokens), rows))
        rk.serving.ngram_draft(rk.serving.advance_batch(batch, step, tokens))
        steps += 1
    return answers(batch), steps


def test_drafts_do_not_change_seeded_samples_under_penalties(rng):
    def draw(batch, step, logits):
        rows = fetch(step.output_rows)
        slots, places = (device(fetch(a)[rows.ravel()]) for a in (step.requests, step.positions))
        rk.apply_penalties(logits, batch.tokens, requests=slots, lengths=places + 1, frequency=0.2)
        return rk.sample(logits, seed=slots, offset=places).reshape(rows.shape)

    logits = device(2 * np.eye(4) + rng.random((4, 4)), "float32")
    (plain, steps), (drafted, fewer_steps) = (generate(logits, n, draw) for n in (0, 3))
    assert drafted == plain
    assert fewer_steps < steps


def test_verify_draft_takes_and_gives_what_the_batch_has():
    def draw(batch, step, probs):
        probs = probs.reshape(*step.output_rows.shape, -1)
        return rk.verify_draft(batch.drafts, probs, num_drafts=batch.num_drafts, seed=0, offset=0)[
            0
        ]

    texts, steps = generate(device(np.roll(np.eye(4), 1, axis=1), "float32"), 3, draw)
    assert texts[0] == [position % 4 for position in range(1, 32)]
    assert steps < 15
