import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.serving import Status, advance_batch, schedule_step
from tests.reference import serving as reference
from tests.serving.support import (
    add,
    answers,
    assert_each_page_is_in_one_place,
    assert_equal,
    batch_of,
    decoding,
    on_host,
)
from tests.support import Padded, assign, device, fetch, huge


def advanced(batch, tokens, **options):
    _, step = schedule_step(batch, max_tokens=32)
    return advance_batch(batch, step, device(tokens), **options)


@pytest.mark.parametrize("slots", [1, 33, 300, 4096])
def test_schedule_of_many_requests(rng, slots):
    prompts = [rng.integers(99, size=length) for length in rng.integers(0, 30, slots)]
    pages, drafts = 4 * slots + 5, rng.integers(99, size=(slots, 2))
    batch = decoding(prompts, drafts, pages=pages)
    for max_tokens in (3 * slots, slots // 3 + 1, 9 * slots):
        assign(batch.ids, rng.integers(slots, size=slots))  # ties go by slot
        expected = on_host(batch)
        _, step = schedule_step(batch, max_tokens=max_tokens, reserve_pages=3)
        assert_equal(step, reference.schedule_step(expected, max_tokens, reserve_pages=3))
        assert_equal(batch, expected)
        assert_each_page_is_in_one_place(expected, range(pages))


def test_a_step_agrees_with_the_paging_ops():
    batch, step = schedule_step(batch_of([[1] * 9, [], [2] * 7]), max_tokens=20)
    places = rk.token_positions(step.seq_lens, cu_seqlens_q=step.cu_seqlens_q, num_tokens=20)
    slots = rk.kv_slots(batch.block_table, *places, page_size=batch.page_size)
    ours = step.requests, step.positions, step.kv_slots
    assert [a.tolist() for a in ours] == [a.tolist() for a in (*places, slots)]


def test_rows_go_to_decodes_then_prompts_then_drafts():
    def rows_of_each(max_tokens):
        batch = decoding([[1] * 6, [2] * 3, [3] * 3], drafts=[[4, 4]] * 3)
        assign(batch.cached_lens, [0, 2, 2])
        return np.diff(fetch(schedule_step(batch, max_tokens=max_tokens)[1].cu_seqlens_q)).tolist()

    assert [rows_of_each(n) for n in (1, 5, 11, 20)] == [[0, 1, 0], [3, 1, 1], [6, 3, 2], [6, 3, 3]]


def test_the_reserve_holds_back_only_a_request_that_has_not_started():
    for cached, held in ([0, [2, 0]], [1, [2, 2]]):
        batch = batch_of([[1] * 8, [2] * 8], pages=4)
        assign(batch.cached_lens, [0, cached])
        assert schedule_step(batch, max_tokens=4, reserve_pages=9)[0].num_held.tolist() == held


@pytest.mark.parametrize(("sizes", "longest"), [(dict(max_len=8), 8), (dict(pages=3), 12)])
def test_requests_that_cannot_run_end_at_once(sizes, longest):
    prompts = [[1] * longest, [1] * (longest - 1), [], [1]]
    batch = batch_of(prompts, max_new_tokens=[5, 5, 5, 0], **sizes)
    assert batch.status.tolist() == [Status.REFUSED, Status.RUNNING, Status.EMPTY, Status.AT_LIMIT]
    assert batch.max_lens.tolist()[1] == longest
    assert schedule_step(batch, max_tokens=32)[1].seq_lens.tolist() == [0, longest - 1, 0, 0]


def test_limits_that_are_changed_still_let_every_request_end():
    batch = decoding([[1] * 5, [2] * 7], pages=2, max_drafts=2)
    assign(batch.max_lens, [4, 32])  # below the length, and above what the cache holds
    advanced(batch, [3, 3])
    assert answers(batch) == [[], [3]]
    assert batch.status.tolist() == [Status.AT_LIMIT] * 2


def test_a_slot_beyond_32_bit_offsets():
    slots, max_len = 129, 2**24
    small = batch_of([[]] * slots, page_size=max_len, max_drafts=1)
    with huge((slots, max_len), "int32") as tokens:
        batch = add(dataclasses.replace(small, tokens=tokens), [[5, 6]], [slots - 1])
        batch = rk.serving.ngram_draft(advanced(batch, [5] * slots))
        assert schedule_step(batch, max_tokens=3)[1].tokens.tolist() == [5, 6, -1]


def test_a_negative_slot_skips_its_prompt():
    batch = add(batch_of([[1, 2, 3], [4]], max_len=4), [[5, 5], [6]], slots=[-1, 0])
    assert batch.tokens.tolist() == [[6, -1, -1, -1], [4, -1, -1, -1]]


def test_tokens_count_as_far_as_they_confirm_the_drafts():
    drafts = [[5, 6, 7]] * 4 + [[5, -1, -1]]
    drawn = [[5, 6, 7, 8], [5, 9, 7, 8], [5, 6, -1, -1], [-1, 6, 7, 8], [5, 6, 7, 8]]
    batch = advanced(decoding([[1, 2]] * 5, drafts), drawn)
    assert answers(batch) == [[5, 6, 7, 8], [5, 9], [5, 6], [], [5, 6]]
    assert batch.cached_lens.tolist() == [5, 3, 3, 1, 3]
    assert batch.num_drafts.tolist() == [0] * 5
    assert (fetch(batch.tokens) >= 0).sum(1).tolist() == batch.lengths.tolist()


def test_a_step_counts_once():
    batch, step = schedule_step(batch_of([[1, 2], [1] * 9]), max_tokens=4)
    for _ in range(2):
        advance_batch(batch, step, device([3, 4]))
        assert (answers(batch), batch.cached_lens.tolist()) == ([[3], []], [2, 2])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("option", "stops", "lengths"),
    [
        ("stop_tokens", [-1, 6], [2, 2]),
        ("stop_tokens", [[9] * 40 + [7], [5] + [-1] * 40], [3, 1]),
        ("stop_sequences", [[-1, -1, -1], [6, 7, -1]], [3, 3]),
        ("stop_sequences", [[2, 5], [5, 7]], [None, None]),  # 2 is in the prompt
        ("stop_sequences", [[[5, 6, 7, 8]], [[5, 6, -1, 3]]], [4, 2]),
    ],
)
def test_a_stop_cuts_the_accepted_drafts(option, stops, lengths, dtype):
    strided = assign(Padded(np.shape(stops), dtype).array, stops)
    batch = decoding([[1, 2]] * 2, [[5, 6, 7]] * 2)
    advanced(batch, [[5, 6, 7, 8]] * 2, **{option: strided})
    assert answers(batch) == [[5, 6, 7, 8][:length] for length in lengths]
    assert batch.status.tolist() == [Status.STOPPED if n else Status.RUNNING for n in lengths]


def test_drafts_stop_short_of_the_limit_where_a_stop_wins():
    batch = decoding([[1]] * 2, [[5, 6, 7]] * 2, max_new_tokens=2)
    advanced(batch, [[5, 6, 7, 8], [5, 0, 7, 8]], stop_tokens=device([0]))
    assert answers(batch) == [[5, 6], [5, 0]]
    assert batch.status.tolist() == [Status.AT_LIMIT, Status.STOPPED]


@pytest.mark.parametrize(("adapt", "limits"), [(False, [1, 3, 3, 1, 2]), (True, [3, 4, 2, 1, 2])])
def test_draft_limits_follow_acceptance(adapt, limits):
    batch = decoding([[1]] * 5, [[5] * 4] * 4 + [[-1] * 4])
    assign(batch.draft_limits, [1, 3, 3, 1, 2])
    advanced(batch, [[5] * 5, [5] * 5, [5, 5, 0, 0, 0], [0] * 5, [0] * 5], adapt_drafts=adapt)
    assert batch.draft_limits.tolist() == limits


def new(**sizes):
    return rk.serving.new_batch(device([0, 1]), **dict(slots=2, max_len=8, page_size=4) | sizes)


def add_one(batch, **options):
    options = dict(slots=0, ids=0, max_new_tokens=1) | options
    return rk.serving.add_requests(batch, device([1, 2]), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, s: new(slots=4097), "slots is 4097; expected 0 to 4096"),
        (lambda b, s: new(max_len=0), "max_len is 0"),
        (lambda b, s: new(page_size=0), "page_size is 0"),
        (lambda b, s: new(max_drafts=256), "max_drafts is 256"),
        (lambda b, s: add_one(b, slots=2), "slots is 2; expected 0 to 1"),
        (lambda b, s: add_one(b, ids=-1), "ids is -1"),
        (lambda b, s: add_one(b, ids=device([1, 2])), r"ids has shape \[2\]"),
        (lambda b, s: add_one(b, cu_seqlens=device([0, 1, 2])), "slots is one value"),
        (lambda b, s: schedule_step(b, max_tokens=0), "max_tokens is 0"),
        (lambda b, s: schedule_step(b, max_tokens=1, reserve_pages=-1), "reserve_pages is -1"),
        (lambda b, s: schedule_step(s, max_tokens=1), "expected a Batch"),
        (lambda b, s: advance_batch(b, s, device([1])), r"tokens has shape \[1\]; expected \[2\]"),
        (lambda b, s: advance_batch(new(slots=3), s, device([1] * 3)), "step.output_rows has"),
        (lambda b, s: advance_batch(b, s, device([1, 1]), stop_tokens=[3]), "stop_tokens is"),
        (lambda b, s: rk.serving.ngram_draft(b, min_ngram=5), "min_ngram is 5; expected 1 to 4"),
        (lambda b, s: add_one(dataclasses.replace(b, page_size=2)), "batch.block_table has shape"),
        (lambda b, s: add_one(dataclasses.replace(b, ids=None)), "batch.ids is a NoneType"),
        (lambda b, s: add_one(dataclasses.replace(b, ids=b.lengths)), "overlap in memory"),
    ],
)
def test_wrong_arguments_change_nothing(call, message):
    batch, step = schedule_step(batch_of([[1, 2], [3]]), max_tokens=4)
    before = on_host(batch)
    with pytest.raises((TypeError, ValueError), match=message):
        call(batch, step)
    assert_equal(batch, before)
