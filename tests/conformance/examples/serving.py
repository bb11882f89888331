import numpy as np

import rtkernels as rk
from rtkernels.serving import Batch, Status, Step, state
from tests.conformance.examples import Example
from tests.reference import serving as reference

MAX_LEN, MAX_DRAFTS, PAGE_SIZE, PAGES, ROWS = 12, 2, 4, 45, 40


def integers(rng, below, shape):
    return rng.integers(below, size=shape, dtype="int32")


def decoding_batch(rng, tokens):
    """Requests with a page each, as far as those go."""
    slots = min(tokens, state.MAX_SLOTS)
    shapes = state.batch_shapes(slots, MAX_LEN, MAX_DRAFTS, PAGES, PAGE_SIZE)
    b = Batch(*(integers(rng, 3, shape) for shape in shapes), page_size=PAGE_SIZE)
    b.status[:], b.lengths[:], b.max_lens[:], b.draft_limits[:] = Status.RUNNING, 4, 9, MAX_DRAFTS
    b.num_held[:] = np.arange(slots) < PAGES
    b.cached_lens[:], b.block_table[:] = 3 * b.num_held, -1
    b.block_table[:PAGES, 0] = np.arange(PAGES)[::-1][:slots]
    b.free_pages[:], b.num_free[:] = np.arange(PAGES), PAGES - b.num_held.sum()
    return b


def scheduled(rng, tokens):
    batch = decoding_batch(rng, tokens)
    step = reference.schedule_step(batch, ROWS)
    return batch, Step(**{name: a.astype("int32", order="C") for name, a in vars(step).items()})


def new_batch(rng, tokens):
    pages = rng.permutation(tokens).astype("int32")
    return Example(rk.serving.new_batch, pages, slots=3, max_len=MAX_LEN, page_size=PAGE_SIZE)


def add_requests(rng, tokens):
    batch, prompt = decoding_batch(rng, 7), integers(rng, 99, tokens)
    slots, starts = np.array([4, 1], "int32"), np.array([0, tokens // 3, tokens], "int32")
    options = dict(slots=slots, ids=slots + 9, max_new_tokens=5, cu_seqlens=starts)
    return Example(rk.serving.add_requests, batch, prompt, **options)


def schedule_step(rng, tokens):
    return Example(rk.serving.schedule_step, decoding_batch(rng, tokens), max_tokens=ROWS)


def advance_batch(rng, tokens):
    batch, step = scheduled(rng, tokens)
    drawn, stops = integers(rng, 3, step.output_rows.shape), integers(rng, 3, (2, 2))
    return Example(rk.serving.advance_batch, batch, step, drawn, stop_sequences=stops)


def ngram_draft(rng, tokens):
    return Example(rk.serving.ngram_draft, decoding_batch(rng, tokens))


def begin_draft(rng, tokens):
    batch, step = scheduled(rng, tokens)
    batch.lengths[:] += 1
    return Example(rk.serving.begin_draft, batch, step)


def advance_draft(rng, tokens):
    batch, step = scheduled(rng, tokens)
    return Example(rk.serving.advance_draft, batch, step, integers(rng, 3, batch.lengths.shape))


def publish_tokens(rng, tokens):
    batch = decoding_batch(rng, tokens)
    batch.num_published[:] -= 1
    mailbox = np.zeros((len(batch.tokens), MAX_LEN + 2), "int32")
    return Example(rk.serving.publish_tokens, batch, mailbox)


def modality_rows(rng, tokens):
    return Example(rk.serving.modality_rows, integers(rng, 2, tokens))


EXAMPLES = [
    new_batch,
    add_requests,
    schedule_step,
    advance_batch,
    ngram_draft,
    begin_draft,
    advance_draft,
    publish_tokens,
    modality_rows,
]

_SIZES = dict(slots=256, max_len=32768, max_drafts=4, page_size=16)
_BATCH = state.as_batch(state.new_arrays(state.batch_shapes(pages=50000, **_SIZES)), 16)
_STEP = Step(*state.new_arrays(state.step_shapes(256, 2048, 5)))
_TOKENS = rk.Spec((256,), "int32")
FULL_SIZE = [
    Example(rk.serving.new_batch, rk.Spec((50000,), "int32"), **_SIZES),
    Example(rk.serving.add_requests, _BATCH, _TOKENS, slots=0, ids=0, max_new_tokens=99),
    Example(rk.serving.schedule_step, _BATCH, max_tokens=2048),
    Example(rk.serving.advance_batch, _BATCH, _STEP, _TOKENS),
    Example(rk.serving.ngram_draft, _BATCH),
    Example(rk.serving.begin_draft, _BATCH, _STEP),
    Example(rk.serving.advance_draft, _BATCH, _STEP, _TOKENS),
    Example(rk.serving.publish_tokens, _BATCH, rk.Spec((256, 32770), "int32")),
    Example(rk.serving.modality_rows, _TOKENS),
]
