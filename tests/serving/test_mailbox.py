import collections
import contextlib
import tempfile
import threading

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.serving import Status, TokenReader, publish_tokens
from tests.serving.support import add, answers, batch_of, decoding
from tests.support import ON_GPU, assign, device, output_of, start_python, xp


def mailbox_for(batch):
    slots, max_len = batch.tokens.shape
    mailbox = rk.serving.pinned_empty((slots, max_len + 2), "int32")
    mailbox[...] = 0x7777777
    return mailbox, TokenReader(mailbox)


def wait():
    if ON_GPU:
        xp.cuda.get_current_stream().synchronize()


def run_step(batch, mailbox, tokens):
    batch, step = rk.serving.schedule_step(batch, max_tokens=256)
    publish_tokens(rk.serving.advance_batch(batch, step, tokens), mailbox)


def test_each_token_and_each_end_comes_once():
    batch = batch_of([[1], [2], [], [3] * 40], max_new_tokens=[9, 2, 9, 9])
    mailbox, reader = mailbox_for(batch)

    def news_after(*steps):
        for tokens in steps:
            run_step(batch, mailbox, device(tokens))
        wait()
        return reader.poll()

    running, at_limit = Status.RUNNING, Status.AT_LIMIT
    assert news_after() == []
    first = [(0, 0, [4], running), (1, 1, [5], running), (3, 3, [], Status.REFUSED)]
    assert news_after([4, 5, 0, 0]) == first
    assert news_after() == []
    assert news_after([6] * 4, [7] * 4) == [(0, 0, [6, 7], running), (1, 1, [6], at_limit)]
    add(batch, [[], [8]], slots=[0, 1], ids=[0, 41], max_new_tokens=2)
    assert news_after([1] * 4, [2] * 4, [3] * 4) == [(41, 1, [1, 2], at_limit)]


def news(reader):
    wait()
    return [(update.id, update.tokens) for update in reader.poll()]


def test_readers_may_start_at_any_time():
    batch = add(batch_of([[], []]), [[1], [2]], slots=[0, 1], ids=[7, 8])
    mailbox, first = mailbox_for(batch)
    run_step(batch, mailbox, device([3, 4]))
    wait()
    second = TokenReader(mailbox)
    assert news(first) == [(7, [3]), (8, [4])]
    run_step(batch, mailbox, device([5, 6]))
    assert news(first) == [(7, [5]), (8, [6])]
    assert news(second) == [(7, [3, 5]), (8, [4, 6])]


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_new_priority_leaves_the_reported_id(steps_before):
    batch = add(batch_of([[], []]), [[1]], slots=[0], ids=[7])
    mailbox, reader = mailbox_for(batch)
    for _ in range(steps_before):
        run_step(batch, mailbox, device([3, 0]))
    add(batch, [[2]], slots=[1], ids=[2**31 - 1])
    assign(batch.ids, [8, 7])
    run_step(batch, mailbox, device([3, 4]))
    assert news(reader) == [(7, [3] * (steps_before + 1)), (2**31 - 1, [4])]


def test_an_id_may_come_again_in_its_slot_or_in_a_new_batch():
    batch = batch_of([[1]], max_new_tokens=1)
    mailbox, reader = mailbox_for(batch)
    for token in (4, 5):
        run_step(add(batch, [[1]], slots=[0], max_new_tokens=1), mailbox, device([token]))
        assert news(reader) == [(0, [token])]
    late_reader = TokenReader(mailbox)
    assert news(late_reader) == []
    run_step(batch_of([[1]], max_new_tokens=1), mailbox, device([6]))
    assert news(reader) == news(late_reader) == [(0, [6])]


def test_the_longest_answer_fits():
    batch = batch_of([[1]], max_len=3)
    mailbox, reader = mailbox_for(batch)
    for token in (4, 5, 6):
        run_step(batch, mailbox, device([token]))
    assert news(reader) == [(0, [4, 5])]


def test_a_request_with_a_bad_id_or_place_takes_nothing_of_another():
    batch = rk.serving.add_requests(
        batch_of([[]] * 4),
        device([1, 2, 3]),
        cu_seqlens=device([-1, 1, 2, 3, 4]),
        slots=device(range(4)),
        ids=device([5, 2**32 + 7, 7, 8]),
        max_new_tokens=9,
    )
    mailbox, reader = mailbox_for(batch)
    run_step(batch, mailbox, device([4] * 4))
    assert news(reader) == [(5, []), (-1, []), (7, [4]), (8, [])]


def test_a_mailbox_that_missed_tokens_is_an_error():
    batch = batch_of([[1]])
    mailbox, reader = mailbox_for(batch)
    run_step(batch, mailbox, device([4]))
    wait()
    mailbox[...] = 0
    run_step(batch, mailbox, device([5]))
    with pytest.raises(ValueError, match="serves one mailbox"):
        news(reader)


def test_many_accepted_drafts_come_together():
    batch = decoding([[1]], [range(70)], max_len=99)
    mailbox, reader = mailbox_for(batch)
    run_step(batch, mailbox, device([range(71)]))
    wait()
    assert [update.tokens for update in reader.poll()] == answers(batch) == [list(range(71))]


def test_a_reader_that_races_the_steps_never_mixes_requests():
    slots, rounds, steps = 64, 40 if ON_GPU else 4, 12
    batch = batch_of([[]] * slots, pages=4 * slots)
    mailbox, reader = mailbox_for(batch)

    def serve():
        for ids in np.arange(rounds * slots).reshape(rounds, slots):
            add(batch, [[1]] * slots, range(slots), ids, max_new_tokens=steps)
            for tokens in device(ids * steps + np.arange(steps)[:, None]):
                run_step(batch, mailbox, tokens)
        wait()

    received, server, was_alive = (
        collections.defaultdict(list),
        threading.Thread(target=serve),
        True,
    )
    server.start()
    while was_alive:
        was_alive = server.is_alive()
        for update in reader.poll():
            received[update.id] += update.tokens
        server.join(1e-4)
    for id, tokens in received.items():
        assert tokens == list(range(id * steps, id * steps + len(tokens)))
    assert [len(received[rounds * slots - 1 - slot]) for slot in range(slots)] == [steps] * slots


def test_another_process_reads_a_mailbox_in_shared_memory():
    batch = batch_of([[1]], max_new_tokens=2)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file, contextlib.ExitStack() as cleanup:
        mailbox = np.memmap(file, "int32", "w+", shape=(1, 34)).view(np.ndarray)
        if ON_GPU:
            xp.cuda.runtime.hostRegister(mailbox.ctypes.data, mailbox.nbytes, 0)
            cleanup.callback(xp.cuda.runtime.hostUnregister, mailbox.ctypes.data)
        reader = start_python(f"""
            import time, numpy, rtkernels as rk
            reader = rk.serving.TokenReader(numpy.memmap({file.name!r}, "int32", shape=(1, 34)))
            print("ready", flush=True)
            tokens, deadline = [], time.monotonic() + 60
            while len(tokens) < 2 and time.monotonic() < deadline:
                tokens += [token for update in reader.poll() for token in update.tokens]
                time.sleep(0.001)
            assert tokens == [4, 5]
        """)
        assert reader.stdout.readline() == "ready\n"
        for token in (4, 5):
            run_step(batch, mailbox, device([token]))
        wait()
        output_of(reader)


def test_wrong_mailboxes():
    with pytest.raises(ValueError, match=r"mailbox has shape \[1, 32\]; expected \[1, 34\]"):
        publish_tokens(batch_of([[1]]), rk.serving.pinned_empty((1, 32), "int32"))
    with pytest.raises(TypeError, match="mailbox has dtype int64"):
        TokenReader(np.zeros((1, 34), "int64"))
    with pytest.raises(ValueError, match=r"mailbox has shape \[34\]"):
        TokenReader(np.zeros(34, "int32"))
