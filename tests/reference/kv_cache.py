import numpy as np


def write_cache(tokens, cache, slots, *, layout="NHD", layer=None):
    """A copy of a cache of keys or of values, after the write."""
    cache = cache.copy()
    pool = cache if layer is None else cache[layer]
    pool = pool if layout == "NHD" else np.swapaxes(pool, 1, 2)
    pages, page_size = pool.shape[:2]
    for token, slot in zip(tokens, slots, strict=True):
        if 0 <= slot < pages * page_size:
            pool[slot // page_size, slot % page_size] = token
    return cache


def read_cache(cache, slots, *, layout="NHD", layer=None):
    pool = cache if layer is None else cache[layer]
    pool = pool if layout == "NHD" else np.swapaxes(pool, 1, 2)
    rows = pool.reshape(-1, *pool.shape[2:])
    tokens = np.zeros((len(slots), *rows.shape[1:]), cache.dtype)
    exists = (slots >= 0) & (slots < len(rows))
    tokens[exists] = rows[slots[exists]]
    return tokens
