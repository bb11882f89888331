import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, distinct, random


def _pages(rng, requests):
    return rng.integers(0, 8, (requests, 6), np.int32), rng.integers(0, 97, requests, np.int32)


def mla_attention(rng, tokens):
    q_nope, q_pe = (random(rng, (tokens, 4, dim)) for dim in (64, 16))
    cache = random(rng, (8, 16, 80))
    return Example(rk.mla_attention, q_nope, q_pe, cache, *_pages(rng, tokens), scale=0.1)


def _packed_rows(rng):
    """Bytes under 64 make finite codes, scales and rotary parts."""
    return rng.integers(0, 64, (8, 16, 656), np.uint8)


def mla_on_packed_rows(rng, tokens):
    q_nope, q_pe = (random(rng, (tokens, 4, dim)) for dim in (512, 64))
    pages = _packed_rows(rng), *_pages(rng, tokens)
    return Example(rk.mla_attention, q_nope, q_pe, *pages, scale=0.1)


def mla_on_compressed_codes(rng, tokens):
    q, cache = (
        rk.Quantized(
            rng.integers(-9, 9, (*rows, 64), "int8"), rng.random(rows, "float32"), rk.INT8_ROW
        )
        for rows in ((tokens, 4), (8, 16))
    )
    pages = cache, *_pages(rng, tokens)
    return Example(rk.mla_attention, q, None, *pages, scale=0.1, compress_ratio=2)


def write_packed_rows(rng, tokens):
    latent, pe = (random(rng, (tokens, dim)) for dim in (512, 64))
    return Example(rk.write_mla_cache, latent, pe, _packed_rows(rng), distinct(rng, tokens, 128))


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


def indexer_select_with_tail(rng, tokens):
    q, pages = random(rng, (tokens, 4, 64)), (random(rng, (8, 16, 64)), *_pages(rng, tokens))
    return Example(rk.indexer_select, q, None, *pages, top_k=9, compress_ratio=4, with_tail=True)


def indexer_select_blocks(rng, tokens):
    q, pages = random(rng, (tokens, 4, 64)), (random(rng, (8, 16, 64)), *_pages(rng, tokens))
    return Example(rk.indexer_select_blocks, q, *pages, block_size=8, top_k=3)


def compress_kv(rng, tokens):
    caches, (table, _) = (random(rng, (8, 16, 64)) for _ in range(2)), _pages(rng, 3)
    requests, positions = (rng.integers(0, end, tokens, np.int32) for end in (3, 96))
    options = dict(compress_ratio=2, bias=random(rng, (2, 64), "float32"), overlap=True)
    return Example(rk.compress_kv, *caches, table, requests, positions, **options)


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
    mla_on_packed_rows,
    mla_on_compressed_codes,
    write_mla_cache,
    write_packed_rows,
    concat_heads,
    indexer_select,
    indexer_select_with_tail,
    indexer_select_blocks,
    compress_kv,
    cascade_attention,
    sparse_attention,
]


def _halves(*shape):
    return rk.Spec(shape, "bfloat16")


def _codes(*shape):
    return rk.Quantized(rk.Spec(shape, "uint8"), rk.Spec((1,), "float32"), rk.FP8_TENSOR)


_PAGES = rk.Spec((64, 256), "int32"), rk.Spec((64,), "int32")
_CACHE, _KEYS = _halves(16384, 16, 8, 128), _halves(16384, 8, 128)
_INDEX = rk.Quantized(rk.Spec((4096, 64, 128), "uint8"), rk.Spec((4096, 64), "float32"), rk.FP8_ROW)
_INDEX_Q = rk.Quantized(
    rk.Spec((2048, 64, 128), "uint8"), rk.Spec((2048, 64), "float32"), rk.FP8_ROW
)
_PACKED, _RAGGED = rk.Spec((4096, 64, 656), "uint8"), dict(cu_seqlens_q=rk.Spec((65,), "int32"))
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
    Example(
        rk.mla_attention,
        _codes(64, 128, 512),
        rk.Spec((64, 128, 64), "uint8"),
        _codes(4096, 64, 576),
        *_PAGES,
        scale=0.07,
    ),
    Example(rk.concat_heads, _halves(4096, 128, 128), _halves(4096, 1, 64)),
    Example(rk.indexer_select, _halves(64, 64, 128), _halves(64, 64), _INDEX, *_PAGES, top_k=2048),
    Example(rk.indexer_select, _INDEX_Q, None, _INDEX, *_PAGES, top_k=2048, **_RAGGED),
    Example(
        rk.mla_attention,
        _halves(64, 64, 512),
        _halves(64, 64, 64),
        _PACKED,
        *_PAGES,
        scale=0.07,
    ),
    Example(
        rk.indexer_select_blocks,
        _halves(2048, 4, 128),
        _halves(4096, 128, 128),
        *_PAGES,
        block_size=128,
        top_k=16,
        **_RAGGED,
    ),
    Example(
        rk.compress_kv,
        *[_halves(4096, 16, 1024)] * 2,
        _PAGES[0],
        _PAGES[1],
        _PAGES[1],
        compress_ratio=4,
        bias=rk.Spec((4, 1024), "float32"),
        overlap=True,
    ),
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
