"""Filling a batch's drafts: from each request's own tokens, or with a draft model."""

from collections.abc import Iterator

from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import INDICES, A, Array, Device, Launch, Op, Spec
from rtkernels.serving import state
from rtkernels.serving.state import THREADS, Batch, Step, check_count

MAX_NGRAM = 1024
NGRAM_LOADS = 8
LONG_HISTORY_THREADS = 1024


def ngram_draft(batch: Batch[A], *, min_ngram: int = 1, max_ngram: int = 4) -> Batch[A]:
    """Guess that each decoding request goes on as it did where its last tokens came before.

    The longest match wins, in the prompt or the answer, and of those the earliest. If what follows
    it runs into the end, it repeats. A request gets no drafts without a match, and otherwise its
    `draft_limits`, or as many as its `max_lens` leaves room for.

    Args:
        batch: Its `drafts` and `num_drafts` are replaced, in place. Unused drafts are -1.
        min_ngram: The fewest tokens that must match.
        max_ngram: The most that count. Up to 1024.

    Returns:
        `batch`.

    Example:
        >>> pages, prompt = xp.arange(4), xp.asarray([5, 6, 7, 8])
        >>> batch = rk.serving.new_batch(pages, slots=1, max_len=16, page_size=4, max_drafts=2)
        >>> batch = rk.serving.add_requests(batch, prompt, slots=0, ids=0, max_new_tokens=9)
        >>> batch, step = rk.serving.schedule_step(batch, max_tokens=4)
        >>> batch = rk.serving.advance_batch(batch, step, xp.asarray([5]))
        >>> rk.serving.ngram_draft(batch).drafts.tolist()
        [[6, 7]]
    """
    return state.as_batch(NgramDraft.call(batch, min_ngram, max_ngram), batch.page_size)


def begin_draft(batch: Batch[A], step: Step, *, shifted: bool = True) -> Step[A]:
    """The first pass of a draft model, after `advance_batch`.

    An MTP or EAGLE model pairs the target's hidden state at a position with the token at the next.
    This pass has the rows of the target's step, so it takes the target's hidden states as they are.
    The model keeps its own cache, under the batch's block table.

    Args:
        batch: As `advance_batch` left it.
        step: The target's.
        shifted: False is for a plain language model, which takes each token at its own position.
            Run it on the target's step too, to fill its cache.

    Returns:
        That step, with each row's token replaced by the next, or by -1 for a rejected draft. It has
        one output for each request that can take drafts: the row of its last token. If it is not
        shifted, it has only those tokens, with a row for each slot.

    Example:
        >>> pages, prompt = xp.arange(4), xp.asarray([5, 6, 7])
        >>> batch = rk.serving.new_batch(pages, slots=1, max_len=16, page_size=4, max_drafts=2)
        >>> batch = rk.serving.add_requests(batch, prompt, slots=0, ids=0, max_new_tokens=9)
        >>> batch, step = rk.serving.schedule_step(batch, max_tokens=4)
        >>> batch = rk.serving.advance_batch(batch, step, xp.asarray([8]))
        >>> step = rk.serving.begin_draft(batch, step)
        >>> step.tokens.tolist(), step.output_rows.tolist()
        ([6, 7, 8, -1], [[2]])
    """
    return _first_pass(step, BeginDraft.call(batch, step, shifted), shifted)


def _first_pass(step: Step, arrays: tuple[Array, ...], shifted: bool) -> Step:
    if not shifted:
        return Step(*arrays)
    tokens, output_rows = arrays
    places = step.requests, step.positions, step.kv_slots, step.cu_seqlens_q, step.seq_lens
    return Step(tokens, *places, output_rows)


def advance_draft(batch: Batch[A], step: Step, tokens: Array) -> tuple[Batch[A], Step[A]]:
    """Append a draft model's tokens to the drafts, and make its next pass.

    That pass has a row for each slot. Its hidden states are the last pass's at
    `step.output_rows[:, 0]`. A request drops out once it has all the drafts that it can take.

    Args:
        batch: Its `drafts` and `num_drafts` are updated in place.
        step: The pass that gave the tokens, from `begin_draft` or from this function.
        tokens: `[slots]`, int32 or int64. A negative token makes its request drop out.

    Returns:
        `batch`, and the next `Step`.

    Example:
        >>> pages, prompt = xp.arange(4), xp.asarray([5, 6, 7])
        >>> batch = rk.serving.new_batch(pages, slots=1, max_len=16, page_size=4, max_drafts=2)
        >>> batch = rk.serving.add_requests(batch, prompt, slots=0, ids=0, max_new_tokens=9)
        >>> batch, step = rk.serving.schedule_step(batch, max_tokens=4)
        >>> batch = rk.serving.advance_batch(batch, step, xp.asarray([8]))
        >>> step = rk.serving.begin_draft(batch, step)
        >>> batch, step = rk.serving.advance_draft(batch, step, xp.asarray([9]))
        >>> batch.drafts.tolist(), step.tokens.tolist(), step.positions.tolist()
        ([[9, -1]], [9], [3])
    """
    return state.as_batch_and_step(AdvanceDraft.call(batch, step, tokens), batch.page_size)


class NgramDraft(Op):
    batch: Batch
    min_ngram: int
    max_ngram: int

    def check(self) -> tuple[Spec, ...]:
        check_count("max_ngram", self.max_ngram, 1, MAX_NGRAM)
        check_count("min_ngram", self.min_ngram, 1, self.max_ngram)
        return state.check_batch(self.batch)

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        return state.batch_ranges(self.batch)

    def plan(self, arrays: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        slots, max_len = self.batch.tokens.shape
        threads = THREADS if max_len <= THREADS * NGRAM_LOADS else LONG_HISTORY_THREADS
        constants = dict(THREADS=threads, LOADS=NGRAM_LOADS)
        yield state.launch("ngram_draft", slots, constants, **vars(self))


class BeginDraft(Op):
    batch: Batch
    step: Step
    shifted: bool

    def check(self) -> tuple[Spec, ...]:
        state.check_batch(self.batch)
        state.check_step(self.step, self.batch)
        slots = self.batch.tokens.shape[0]
        if self.shifted:
            return state.new_arrays([self.step.tokens.shape, (slots, 1)])
        return state.new_arrays(state.step_shapes(slots, slots, 1))

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        return state.batch_ranges(self.batch)

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        step = _first_pass(self.step, results, self.shifted)
        blocks = ceil_div(max(step.tokens.size, step.cu_seqlens_q.size), THREADS)
        yield state.launch("begin_draft", blocks, **vars(self), next=step)


class AdvanceDraft(Op):
    batch: Batch
    step: Step
    tokens: Spec

    def check(self) -> tuple[Spec, ...]:
        arrays = state.check_batch(self.batch)
        state.check_step(self.step, self.batch)
        (slots,) = self.tokens.require(INDICES, self.batch.lengths.shape).shape
        return arrays + state.new_arrays(state.step_shapes(slots, slots, 1))

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        return state.batch_ranges(self.batch)

    def plan(self, arrays: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        _, step = state.as_batch_and_step(arrays, self.batch.page_size)
        blocks = ceil_div(step.cu_seqlens_q.size, THREADS)
        yield state.launch("advance_draft", blocks, **vars(self), next=step)
