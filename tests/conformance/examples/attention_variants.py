import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, distinct, random


def _pages(rng, requests):
    return rng.integers(0, 8, (requests, 6), np.int32), rng.integers(0, 97, requests, np.int32)


def mla_attention(rng, tokens):
    q_nope, q_pe = (random(rng, (tokens, 4, dim)) for dim in (64, 16))
    cache = random(rng, (8, 16, 80))
    return Example(rk.mla_attention, q_nope, q_pe, cache, *_pages(rng, tokens), scale=0.1)


def write_mla_cache(rng, tokens):
    latent, pe = (random(rng, (tokens, dim)) for dim in (64, 16))
    slots = distinct(rng, tokens, 256)
    return Example(rk.write_mla_cache, latent, pe, random(rng, (16, 16, 80)), slots)


def concat_heads(rng, tokens):
    return Example(rk.concat_heads, random(rng, (tokens, 4, 64)), random(rng, (tokens, 1, 16)))


def indexer_select(rng, tokens):
    q, weights, cache = (
        random(rng, shape) for shape in ((tokens, 4, 64), (tokens, 4), (8, 16, 64))
    )
    return Example(rk.indexer_select, q, weights, cache, *_pages(rng, tokens), top_k=9)


def cascade_attention(rng, tokens):
    caches = random(rng, (8, 16, 2, 64)), random(rng, (8, 16, 2, 64))
    tables, seq_lens = zip(_pages(rng, 1), _pages(rng, tokens), strict=True)
    q, groups = random(rng, (tokens, 4, 64)), (np.array([0, tokens], np.int32), None)
    return Example(rk.cascade_attention, q, *caches, tables, seq_lens, cu_seqlens_q=groups)


def sparse_attention(rng, tokens):
    q, k, v = random(rng, (tokens, 4, 64)), random(rng, (48, 2, 64)), random(rng, (48, 2, 64))
    block_mask = rng.random((-(-tokens // 4), 3)) < 0.7
    return Example(rk.sparse_attention, q, k, v, block_mask, block_size=(4, 16))


EXAMPLES = [
    mla_attention,
    write_mla_cache,
    concat_heads,
    indexer_select,
    cascade_attention,
    sparse_attention,
]


def _halves(*shape):
    return rk.Spec(shape, "bfloat16")


_PAGES = rk.Spec((64, 256), "int32"), rk.Spec((64,), "int32")
_CACHE, _KEYS = _halves(16384, 16, 8, 128), _halves(16384, 8, 128)
_INDEX = rk.Quantized(rk.Spec((4096, 64, 128), "uint8"), rk.Spec((4096, 64), "float32"), rk.FP8_ROW)
FULL_SIZE = [
    Example(
        rk.mla_attention,
        _halves(64, 128, 512),
        _halves(64, 128, 64),
        _halves(4096, 64, 576),
        *_PAGES,
        scale=0.07,
    ),
    Example(
        rk.mla_attention,
        _halves(64, 16, 512),
        _halves(64, 16, 64),
        rk.Quantized(
            rk.Spec((16384, 16, 576), "uint8"), rk.Spec((16384, 16), "float32"), rk.FP8_ROW
        ),
        *_PAGES,
        scale=0.07,
    ),
    Example(rk.concat_heads, _halves(4096, 128, 128), _halves(4096, 1, 64)),
    Example(rk.indexer_select, _halves(64, 64, 128), _halves(64, 64), _INDEX, *_PAGES, top_k=2048),
    Example(
        rk.cascade_attention,
        _halves(64, 32, 128),
        _CACHE,
        _CACHE,
        *([x, x] for x in _PAGES),
        cu_seqlens_q=[None, None],
    ),
    Example(
        rk.sparse_attention,
        _halves(16384, 32, 128),
        _KEYS,
        _KEYS,
        rk.Spec((128, 128), "bool"),
        block_size=(128, 128),
    ),
]
