"""The indexers that select runs of tokens, each with attention over what it selects."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.sparse import turns
from tests.ops.attention.batch import spoil_pages
from tests.ops.sparse.test_indexer import index_batch, indexer_call
from tests.reference import attention as reference
from tests.support import assert_close, device, host, normal

MIXED = [(1, 700), (21, 70), (0, 9), (4, 2), (1, 0), (9, 9), (3, 258)]


def tokens_of(batch, lengths):
    """Each token's request, its float64 queries, and how many tokens it sees."""
    for request, (q, (queries, length)) in enumerate(zip(batch.q.values, lengths, strict=True)):
        for i in range(queries):
            yield request, q[i].astype(np.float64), max(length - queries + i + 1, 0)


def best(scores, count):
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def assert_attends_to(rng, selection, slots, unit, cache_slots):
    """`slots` has, for each token and KV head, those of the keys that it is to see."""
    kv_heads = len(slots[0])
    q = normal(rng, (len(slots), 2 * kv_heads, 64), "bfloat16")
    k, v = normal(rng, (2, cache_slots // unit, unit, kv_heads, 64), "bfloat16")
    out = rk.paged_attention(q, k, v, *selection)
    q, k, v = host(q), *(host(x).reshape(cache_slots, kv_heads, 64) for x in (k, v))
    for token, head in np.ndindex(len(slots), kv_heads):
        own, heads = slots[token][head], slice(2 * head, 2 * head + 2)
        keys, values = k[own, head, None], v[own, head, None]
        expected, _, magnitude = reference.attention(q[None, token, heads], keys, values)
        assert_close(out[token, heads], expected[0], atol=2**-7 * magnitude[0] + 1e-6)


@pytest.mark.parametrize("with_tail", [False, True])
def test_compressed_keys(rng, with_tail):
    ratio, top_k, page_size = 4, 6, 4
    keys = [(queries, -(-length // ratio)) for queries, length in MIXED]
    batch = index_batch(rng, keys, heads=16, head_dim=256)
    call = indexer_call(batch, batch.paged(page_size, spare=0))
    call.update(weights=None, seq_lens=device([length for _, length in MIXED], "int32"))
    selection = rk.indexer_select(**call, top_k=top_k, compress_ratio=ratio, with_tail=with_tail)

    table, slots, unit = host(call["block_table"]), [], ratio if with_tail else 1
    for request, q, seen in tokens_of(batch, MIXED):
        scores = (q @ batch.k.values[request][: seen // ratio, 0].T).clip(0).sum(0)
        own = (best(scores, top_k)[:, None] * unit + np.arange(unit)).ravel()
        own = np.r_[own, seen // ratio * ratio : seen] if with_tail else own
        slots.append(
            [
                table[request, own // (page_size * unit)] * page_size * unit
                + own % (page_size * unit)
            ]
            * 2
        )
    assert host(selection[1]).tolist() == [len(own) for own, _ in slots]
    assert_attends_to(rng, selection, slots, unit, len(call["cache"]) * page_size * unit)


@pytest.mark.parametrize(
    ("lengths", "block_size", "page_size", "local", "types"),
    [
        (MIXED, 4, 16, 1, {}),
        (MIXED, 3, 1, 2, {}),
        (
            [(40, 900), (1, 300)],
            128,
            64,
            1,
            dict(quant=("e4m3", "token"), q_quant=("e4m3", "head")),
        ),
        ([(1, 1500), (1, 0), (1, 40)], 32, 32, 3, {}),
        ([(1, 1500), (1, 0), (1, 40)], 32, 32, 1, {}),
    ],
    ids=["small", "odd", "fp8", "all local", "decode"],
)
def test_blocks_of_each_head(rng, monkeypatch, lengths, block_size, page_size, local, types):
    monkeypatch.setattr(turns, "MAX_SCRATCH_SCORES", 10_000)
    heads, top_k, batch = 3, 3, index_batch(rng, lengths, heads=3, **types)
    is_decode = all(queries == 1 for queries, _ in lengths)
    paged = (batch.decode if is_decode else batch.paged)(page_size)
    hide_missing = spoil_pages(rng, paged) if page_size == 1 else lambda _, scores, *rest: scores
    call = {name: x for name, x in indexer_call(batch, paged).items() if name != "weights"}
    selection = rk.indexer_select_blocks(
        **call, block_size=block_size, top_k=top_k, local_blocks=local
    )

    table, slots = host(call["block_table"]), []
    for request, q, seen in tokens_of(batch, lengths):
        keys = np.arange(seen)
        scores = hide_missing(request, q @ batch.k.values[request][:seen, 0].T, None, keys)
        padded = np.pad(scores, [(0, 0), (0, -seen % block_size)])
        blocks = padded.reshape(heads, -(-seen // block_size), block_size).max(-1)
        blocks[:, -local:] = np.inf
        kept = [np.isin(keys // block_size, best(row, top_k)) for row in blocks]
        own = [keys[is_kept & np.isfinite(scores[0])] for is_kept in kept]
        slots.append([table[request, x // page_size] * page_size + x % page_size for x in own])
    cache_slots = call["cache"].shape[0] * page_size
    assert_attends_to(rng, selection, slots, min(page_size, block_size), cache_slots)


def test_wrong_arguments(rng):
    batch = index_batch(rng, [(1, 9)])
    call = indexer_call(batch, batch.paged()) | dict(block_size=8, top_k=4)
    del call["weights"]
    for change, message in [
        (dict(block_size=24), "pages of 16; expected a divisor or a multiple"),
        (dict(block_size=0), "block_size is 0"),
        (dict(local_blocks=0), "local_blocks is 0"),
        (dict(local_blocks=5), "local_blocks is 5"),
        (dict(top_k=1025), "top_k is 1025"),
        (dict(q=normal(rng, (1, 17, 128), "bfloat16")), "q has 17 heads"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.indexer_select_blocks(**call | change)
