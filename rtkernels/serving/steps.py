"""Continuous batching with chunked prefill: choosing a step's rows, and taking in its tokens."""

from collections.abc import Iterator
from typing import Any

from rtkernels.ops.common.ranges import MAX_INT32
from rtkernels.ops.common.table import table
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div
from rtkernels.ops.common.views import broadcast_to, elements_as_rows
from rtkernels.runtime import INDICES, A, Array, Device, Launch, Op, Spec
from rtkernels.serving import state
from rtkernels.serving.state import THREADS, Batch, Step, check_count

SCHEDULE_THREADS = 256


def schedule_step(
    batch: Batch[A], *, max_tokens: int, reserve_pages: int = 0
) -> tuple[Batch[A], Step[A]]:
    """Deal out the cache's pages and the next step's rows, and pack its tokens.

    In the order of their ids, running requests get pages for all their tokens and
    `2 * max_drafts` more, while pages last. The others give up theirs: those that have ended, and
    those that are pre-empted. These keep their tokens, and prefill them again when there is room.

    Rows go first to the requests that decode, then to prefills, which may take several steps, and
    then to drafts. Each time the lower ids come first.

    Args:
        batch: Updated in place. `num_drafts` falls to the drafts that got a row.
        max_tokens: The rows of the step, padding included. Up to 2**24.
        reserve_pages: A request starts only if it leaves so many pages free, or is the first. That
            spares it from being pre-empted as soon as the others grow.

    Returns:
        `batch`, and a `Step` with `max_drafts + 1` outputs for each request.

    Example:
        >>> batch = rk.serving.new_batch(xp.asarray([5, 3]), slots=2, max_len=4, page_size=2)
        >>> prompt = xp.asarray([7, 8, 9])
        >>> batch = rk.serving.add_requests(batch, prompt, slots=1, ids=0, max_new_tokens=9)
        >>> batch, step = rk.serving.schedule_step(batch, max_tokens=4)
        >>> step.tokens.tolist(), step.kv_slots.tolist(), step.output_rows.tolist()
        ([7, 8, 9, -1], [10, 11, 6, -1], [[-1], [2]])
    """
    arrays = ScheduleStep.call(batch, max_tokens, reserve_pages)
    return state.as_batch_and_step(arrays, batch.page_size)


def advance_batch(
    batch: Batch[A],
    step: Step,
    tokens: Array,
    *,
    stop_tokens: Array | None = None,
    stop_sequences: Array | None = None,
    adapt_drafts: bool = False,
) -> Batch[A]:
    """Append a step's tokens, count its rows as cached, and end the requests that are done.

    A request takes its first token, and each further one if the token before it equals its draft.
    So `tokens` may be `rk.sample`'s for every output row, which keeps the model's distribution for
    drafts that were not drawn at random, or the result of `rk.verify_draft`.

    A stop counts only within the answer, and stays at its end. Arrays are int32 or int64.

    Args:
        batch: Updated in place. Its drafts are spent.
        step: From the last `schedule_step`.
        tokens: `[slots]` or `[slots, outputs]`: what follows each of `step.output_rows`. A negative
            token ends the list. Those of requests without output rows are not read.
        stop_tokens: `[stops]` for all requests, or `[slots, stops]`. Negative ones are padding.
        stop_sequences: `[stops, width]` or `[slots, stops, width]`, each padded at its end with -1.
        adapt_drafts: Raise a request's `draft_limits` by 2 if all its drafts passed, and else lower
            it by 1. It stays between 1 and `max_drafts`.

    Returns:
        `batch`.

    Example:
        >>> batch = rk.serving.new_batch(xp.arange(4), slots=1, max_len=4, page_size=2)
        >>> prompt, end = xp.asarray([7, 8]), xp.asarray([2])
        >>> batch = rk.serving.add_requests(batch, prompt, slots=0, ids=0, max_new_tokens=9)
        >>> batch, step = rk.serving.schedule_step(batch, max_tokens=4)
        >>> batch = rk.serving.advance_batch(batch, step, xp.asarray([2]), stop_tokens=end)
        >>> batch.tokens.tolist(), batch.status.tolist() == [rk.serving.Status.STOPPED]
        ([[7, 8, 2, -1]], True)
    """
    arrays = AdvanceBatch.call(batch, step, tokens, stop_tokens, stop_sequences, adapt_drafts)
    return state.as_batch(arrays, batch.page_size)


class ScheduleStep(Op):
    batch: Batch
    max_tokens: int
    reserve_pages: int

    def check(self) -> tuple[Spec, ...]:
        arrays = state.check_batch(self.batch)
        check_count("max_tokens", self.max_tokens, 1, state.MAX_TOKENS)
        check_count("reserve_pages", self.reserve_pages, 0, MAX_INT32)
        slots, max_drafts = self.batch.drafts.shape
        return arrays + state.new_arrays(state.step_shapes(slots, self.max_tokens, max_drafts + 1))

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        return state.batch_ranges(self.batch)

    def plan(self, arrays: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        batch, step = state.as_batch_and_step(arrays, self.batch.page_size)
        constants = dict(THREADS=SCHEDULE_THREADS, MAX_SLOTS=state.MAX_SLOTS)
        yield state.launch(
            "schedule_step", 1, constants, batch=batch, step=step, reserve_pages=self.reserve_pages
        )
        blocks = ceil_div(max(self.max_tokens, step.output_rows.size), THREADS)
        yield state.launch("pack_tokens", blocks, batch=batch, step=step)


class AdvanceBatch(Op):
    batch: Batch
    step: Step
    tokens: Spec
    stop_tokens: Spec | None
    stop_sequences: Spec | None
    adapt_drafts: bool

    def check(self) -> tuple[Spec, ...]:
        arrays = state.check_batch(self.batch)
        state.check_step(self.step, self.batch)
        slots, outputs = self.step.output_rows.shape
        self.tokens.require(INDICES, (slots,) if self.tokens.ndim == 1 else (slots, outputs))
        for stops, axes in (
            (self.stop_tokens, ("stops",)),
            (self.stop_sequences, ("stops", "width")),
        ):
            if stops is not None:
                stops.require(INDICES, axes if stops.ndim <= len(axes) else (slots, *axes))
        return arrays

    def index_ranges(self) -> Iterator[tuple[Spec, int, int]]:
        return state.batch_ranges(self.batch)

    def plan(self, arrays: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        slots, stops = self.batch.lengths.size, self.stop_tokens
        tokens = elements_as_rows(self.tokens) if self.tokens.ndim == 1 else self.tokens
        params: dict[str, Any] = dict(
            vars(self),
            tokens=table(tokens),
            num_tokens=tokens.shape[1],
            stop_tokens=_sequences(stops and elements_as_rows(stops), slots),
            stop_sequences=_sequences(self.stop_sequences, slots),
        )
        blocks = ceil_div(slots * WARP_SIZE, THREADS)
        yield state.launch("advance_batch", blocks, **params)


def _sequences(array: Spec | None, slots: int) -> dict[str, Any]:
    """The `Sequences` of serving/advance_batch.cu."""
    count, width = array.shape[-2:] if array else (0, 0)
    tokens = array and broadcast_to(array, (slots, count, width))
    return dict(tokens=table(tokens), count=count, width=width)
