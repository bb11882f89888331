"""The whole loop, under random arrivals and too few pages, with a model that reads its cache."""

import collections
import copy
import zlib

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.serving import Status
from tests.reference import serving as reference
from tests.serving.support import add, assert_each_page_is_in_one_place, assert_equal, on_host
from tests.support import device

VOCABULARY, MAX_LEN, PAGE_SIZE, SLOTS = 6, 40, 3, 6
STOP_TOKEN, STOP_SEQUENCE = 5, [1, 1, 2]


def digest(context):
    return zlib.crc32(np.array(context, "int64").tobytes())


def next_token(context):
    """Mostly predictable, so that drafts pass, but it depends on every token."""
    noise = digest(context)
    return (context[-1] + 1) % 4 if noise % 4 else noise // 4 % VOCABULARY


class Cache:
    def __init__(self, pages):
        self.entries = np.full((max(pages) + 1, PAGE_SIZE), -7)

    def attend(self, b, step, entries):
        """Write each row's entry, and give the entries that each row then sees."""
        rows = np.flatnonzero(step.positions >= 0)
        assert (step.kv_slots[rows] >= 0).all()
        self.entries.reshape(-1)[step.kv_slots[rows]] = np.asarray(entries)[rows]
        seen = {}
        for slot, table in enumerate(b.block_table):
            start, end = step.cu_seqlens_q[slot : slot + 2]
            for row in set(range(start, end)) & set(rows):
                length = step.seq_lens[slot] - (end - row - 1)
                assert (step.requests[row], step.positions[row]) == (slot, length - 1)
                seen[row] = self.entries[table].reshape(-1)[:length].tolist()
        return seen


class Engine:
    def __init__(self, pages, drafter, **options):
        self.pages, self.drafter, self.options = pages, drafter, options
        self.batch = rk.serving.new_batch(
            device(pages),
            slots=SLOTS,
            max_len=MAX_LEN,
            page_size=PAGE_SIZE,
            max_drafts=3 if drafter else 0,
        )
        self.cache, self.draft_cache = Cache(pages), Cache(pages)
        self.events = collections.Counter()

    def schedule(self):
        before = on_host(self.batch)
        expected = copy.deepcopy(before)
        _, step = rk.serving.schedule_step(self.batch, **self.options)
        assert_equal(step, reference.schedule_step(expected, **self.options))
        assert_equal(self.batch, expected)
        assert_each_page_is_in_one_place(expected, self.pages)
        lost_cache = (before.status == Status.RUNNING) & (before.cached_lens > expected.cached_lens)
        self.events["preempted"] += lost_cache.sum()
        return expected, step

    def step(self):
        b, step = self.schedule()
        s = on_host(step)
        contexts = self.cache.attend(b, s, s.tokens)
        drawn = [
            [next_token(contexts[r]) if r >= 0 else 99 for r in rows] for rows in s.output_rows
        ]
        rk.serving.advance_batch(
            self.batch,
            step,
            device(drawn),
            stop_tokens=device([STOP_TOKEN]),
            stop_sequences=device([STOP_SEQUENCE]),
            adapt_drafts=self.drafter == "ngram",
        )
        accepted = np.maximum(on_host(self.batch).lengths - b.lengths - 1, 0)
        self.events.update(accepted=accepted.sum(), rejected=(b.num_drafts - accepted).sum())
        if self.drafter == "ngram":
            rk.serving.ngram_draft(self.batch)
        elif self.drafter == "model":
            hidden = [digest(contexts.get(row, [])) for row in range(len(s.tokens))]
            self.draft(rk.serving.begin_draft(self.batch, step), np.array(hidden))
        elif self.drafter == "plain model":
            self.draft_cache.attend(b, s, s.tokens)
            self.draft(rk.serving.begin_draft(self.batch, step, shifted=False), None)

    def draft(self, step, hidden):
        """The draft model caches each token with the hidden state before it, if it takes those."""
        shifted = hidden is not None
        b = on_host(self.batch)
        texts = [
            tokens[:length].tolist() for tokens, length in zip(b.tokens, b.lengths, strict=True)
        ]
        drafting = on_host(step).output_rows[:, 0] >= 0
        for _ in range(b.drafts.shape[1]):
            s = on_host(step)
            seen = self.draft_cache.attend(
                b, s, hidden * VOCABULARY + s.tokens if shifted else s.tokens
            )
            tokens, hidden = np.full(SLOTS, 99), np.zeros(SLOTS, int)
            for slot in np.flatnonzero(s.output_rows[:, 0] >= 0):
                text = texts[slot]
                pairs = [digest(text[:i]) * VOCABULARY + text[i] for i in range(1, len(text))]
                assert seen[s.output_rows[slot, 0]] == (pairs if shifted else text)
                tokens[slot], hidden[slot] = (text[-1] + 1) % 4, digest(text)
                text.append(tokens[slot])
            _, step = rk.serving.advance_draft(self.batch, step, device(tokens))
        after = on_host(self.batch)
        for slot in np.flatnonzero(drafting):
            assert after.num_drafts[slot] == reference.draft_limit(b, slot)
            assert (
                after.drafts[slot, : after.num_drafts[slot]].tolist()
                == texts[slot][b.lengths[slot] :]
            )


@pytest.mark.parametrize(
    ("drafter", "num_pages", "options"),
    [
        (None, 16, dict(max_tokens=64)),
        (None, 9, dict(max_tokens=2)),
        ("ngram", 22, dict(max_tokens=9)),
        ("ngram", 22, dict(max_tokens=24, reserve_pages=2)),
        ("model", 22, dict(max_tokens=11)),
        ("plain model", 22, dict(max_tokens=11)),
    ],
)
def test_every_request_gets_the_tokens_that_it_gets_alone(rng, drafter, num_pages, options):
    engine = Engine(rng.permutation(50)[:num_pages], drafter, **options)
    longest = min(MAX_LEN, num_pages * PAGE_SIZE)
    waiting = rng.permutation(30).tolist()  # ids out of order: a late request may be urgent
    running, expected, finished = {}, {}, {}
    for _ in range(2000):
        free = sorted(set(range(SLOTS)) - set(running))
        for slot in rng.permutation(free)[: min(rng.poisson(0.7), len(waiting))].tolist():
            id = running[slot] = waiting.pop()
            prompt, most = rng.integers(4, size=rng.integers(1, 14)).tolist(), rng.integers(1, 36)
            stops, max_len = [[STOP_TOKEN], STOP_SEQUENCE], min(len(prompt) + most, longest)
            expected[id] = reference.answer_alone(next_token, prompt, max_len, stops)
            add(engine.batch, [prompt], [slot], [id], most)
        if running and rng.random() < 0.02:
            slot = rng.choice(list(running))
            del expected[running.pop(slot)]
            add(engine.batch, [[]], [slot])
        engine.step()
        b = on_host(engine.batch)
        for slot in [slot for slot in running if b.status[slot] != Status.RUNNING]:
            answer = b.tokens[slot, b.prompt_lens[slot] : b.lengths[slot]].tolist()
            finished[running.pop(slot)] = answer, b.status[slot]
        if not running and not waiting:
            break

    assert finished == expected
    assert not waiting
    assert {status for _, status in finished.values()} == {Status.STOPPED, Status.AT_LIMIT}
    assert engine.events["preempted"] > 0
    assert not drafter or min(engine.events["accepted"], engine.events["rejected"]) > 10
    assert engine.schedule()[0].num_free == num_pages
