import numpy as np


def token_positions(seq_lens, new_tokens, num_tokens):
    pairs = [
        (request, position) if position >= 0 else (-1, -1)
        for request, (length, new) in enumerate(zip(seq_lens, new_tokens, strict=True))
        for position in range(length - new, length)
    ]
    return np.array(pairs + [(-1, -1)] * (num_tokens - len(pairs))).reshape(-1, 2).T


def kv_slots(pages_of_requests, requests, positions, page_size):
    slots = {
        (request, index * page_size + offset): page * page_size + offset
        for request, pages in enumerate(pages_of_requests)
        for index, page in enumerate(pages)
        for offset in range(page_size)
        if page >= 0
    }
    return [slots.get(token, -1) for token in zip(requests, positions, strict=True)]
