"""Random requests in FlashInfer's layouts, and what attention should make of them."""

import numpy as np
import torch

from tests.compat.support import DEVICE, assert_close, host, ints, normal
from tests.reference import attention as reference
from tests.reference import rope

WORKSPACE = torch.empty(0, dtype=torch.uint8, device=DEVICE)
HEADS, KV_HEADS, PAGE_SIZE = 6, 2, 4


def offsets(lengths):
    return ints(np.cumsum([0, *lengths]))


def rotated(x, end, theta=1e4, scale=1, interleaved=False):
    """`[tokens, heads, dim]` at the positions before `end`."""
    inv_freq = theta ** -np.arange(0, 1, 2 / x.shape[-1]) / scale
    table = rope.cos_sin_table(np.arange(end - len(x), end), inv_freq)
    return rope.rope(x, table, interleaved=interleaved)


def assert_attention(actual, expected):
    """`expected` is the reference's; `actual` is a result, or a pair with a base-2 lse."""
    out, lse = actual if isinstance(actual, tuple) else (actual, None)
    values, natural_lse, magnitude = expected
    error = np.abs(host(out).reshape(values.shape) - values)
    assert (error <= 3 * torch.finfo(out.dtype).eps * magnitude + 1e-6).all()
    if lse is not None:
        assert lse.shape == out.shape[:-1]
        assert_close(lse, natural_lse.reshape(lse.shape) / np.log(2), rtol=1e-5, atol=0.02)


def joined(results):
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


class Requests:
    """`lengths` has a (queries, keys) pair for each. Pages are shuffled, and unused slots NaN."""

    def __init__(self, rng, lengths, *, heads=(HEADS, KV_HEADS), dim=32, page_size=PAGE_SIZE):
        self.queries, self.keys = map(list, zip(*lengths, strict=True))
        self.q = normal(rng, sum(self.queries), heads[0], dim)
        self.k, self.v = normal(rng, 2, sum(self.keys), heads[1], dim)
        self.qo_indptr, self.kv_indptr = offsets(self.queries), offsets(self.keys)
        self.sizes = *heads, dim, page_size
        counts = [-(-keys // page_size) for keys in self.keys]
        order = rng.permutation(sum(counts) + 1)
        self.pages = np.split(order, np.cumsum(counts))[:-1]
        last = [keys and (keys - 1) % page_size + 1 for keys in self.keys]
        self.table = offsets(counts), ints(order[:-1]), ints(last)
        slots = [
            own[key // page_size] * page_size + key % page_size
            for own, keys in zip(self.pages, self.keys, strict=True)
            for key in range(keys)
        ]
        rows = self.k.new_full((2, len(order) * page_size, heads[1], dim), np.nan)
        rows[:, slots] = torch.stack([self.k, self.v])
        self.cache = rows.unflatten(1, (-1, page_size)).transpose(0, 1).contiguous()

    def dense_table(self):
        width = max(map(len, self.pages))
        return ints([[*own, *[0] * (width - len(own))] for own in self.pages])

    def each(self):
        """Each request's q, k and v on the host."""
        tensors = self.q.split(self.queries), self.k.split(self.keys), self.v.split(self.keys)
        return [tuple(map(host, qkv)) for qkv in zip(*tensors, strict=True)]

    def expected(self, *, masks=None, rope=None, **options):
        results = []
        for i, (q, k, v) in enumerate(self.each()):
            if rope:
                q, k = rotated(q, len(k), *rope), rotated(k, len(k), *rope)
            if masks:
                options["modify"] = lambda scores, *_, i=i: np.where(masks[i], scores, -np.inf)
            results.append(reference.attention(q, k, v, **options))
        return joined(results)
