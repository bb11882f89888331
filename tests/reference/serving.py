"""The batch loop, one request after another. A batch is a namespace of NumPy arrays."""

import itertools
from types import SimpleNamespace

import numpy as np

EMPTY, RUNNING, STOPPED, AT_LIMIT, REFUSED = range(5)


def draft_limit(b, slot):
    room = b.max_lens[slot] - b.lengths[slot] - 1
    return min(b.draft_limits[slot], room) if b.status[slot] == RUNNING else 0


def pages_granted(b, queue, reserve_pages):
    granted, before = np.zeros_like(b.num_held), 0
    for slot in queue:
        reach = min(b.lengths[slot] + 2 * b.drafts.shape[1], b.max_lens[slot])
        need = -(-reach // b.page_size)
        reserve = reserve_pages if before and b.cached_lens[slot] == 0 else 0
        before += need
        granted[slot] = need if before + reserve <= len(b.free_pages) else 0
    return granted


def exchange_pages(b, granted):
    stack = b.free_pages[: b.num_free[0]].tolist()
    for table, held, kept in zip(b.block_table, b.num_held, granted, strict=True):
        stack += table[kept:held].tolist()
        table[kept:held] = -1
    b.free_pages[: len(stack)] = stack
    for table, held, kept in zip(b.block_table, b.num_held, granted, strict=True):
        for column in range(held, kept):
            table[column] = stack.pop()
    b.num_free[0], b.num_held[:] = len(stack), granted
    b.cached_lens[granted == 0] = 0


def rows_granted(b, queue, rows):
    pending, granted = b.lengths - b.cached_lens, np.zeros_like(b.lengths)
    decodes = [slot for slot in queue if b.num_held[slot] and pending[slot] == 1]
    prefills = [slot for slot in queue if b.num_held[slot] and pending[slot] > 1]
    wishes = [(slot, pending[slot]) for slot in decodes + prefills]
    wishes += [(slot, min(b.num_drafts[slot], draft_limit(b, slot))) for slot in decodes]
    for slot, wish in wishes:
        granted[slot] += min(wish, rows)
        rows -= min(wish, rows)
    return granted


def schedule_step(b, max_tokens, reserve_pages=0):
    """Updates `b`, and gives the step."""
    queue = [slot for slot in np.argsort(b.ids, kind="stable") if b.status[slot] == RUNNING]
    exchange_pages(b, pages_granted(b, queue, reserve_pages))
    counts = rows_granted(b, queue, max_tokens)
    seq_lens = np.where(counts, b.cached_lens + counts, 0)
    b.num_drafts[:] = np.maximum(seq_lens - b.lengths, 0)

    rows, output_rows = [], np.full((len(counts), b.drafts.shape[1] + 1), -1)
    for slot, length in enumerate(b.lengths):
        b.tokens[slot, length : length + b.num_drafts[slot]] = b.drafts[slot, : b.num_drafts[slot]]
        for position in range(b.cached_lens[slot], seq_lens[slot]):
            if position >= length - 1:
                output_rows[slot, position - length + 1] = len(rows)
            page, offset = divmod(position, b.page_size)
            kv_slot = b.block_table[slot, page] * b.page_size + offset
            rows.append((b.tokens[slot, position], slot, position, kv_slot))
    columns = np.array(rows + [(-1,) * 4] * (max_tokens - len(rows))).T
    return SimpleNamespace(
        **dict(zip(("tokens", "requests", "positions", "kv_slots"), columns, strict=True)),
        cu_seqlens_q=np.cumsum([0, *counts]),
        seq_lens=seq_lens,
        output_rows=output_rows,
    )


def ngram_drafts(history, count, min_ngram, max_ngram):
    for size in range(max_ngram, min_ngram - 1, -1):
        for end in range(size, len(history)):
            if history[end - size : end] == history[-size:]:
                return list(itertools.islice(itertools.cycle(history[end:]), count))
    return []


def answer_alone(next_token, prompt, max_len, stops):
    """The tokens of a request and how it ends, with no batch, cache or drafts."""
    answer = []
    while len(prompt) + len(answer) < max_len:
        answer.append(next_token(prompt + answer))
        if any(answer[-len(stop) :] == stop for stop in stops):
            return answer, STOPPED
    return answer, AT_LIMIT
