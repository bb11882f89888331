import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.sparse import turns
from tests.ops.attention.batch import Batch, offsets
from tests.ops.mla.headless import without_heads
from tests.reference import attention as reference
from tests.support import ON_GPU, assert_close, assert_same_bits, assign, device, host, huge, normal

MIXED = [(1, 300), (3, 70), (0, 9), (4, 2), (1, 0), (1, 5), (3, 21)]


def indexer_call(batch, paged):
    tokens, heads, _ = paged["q"].shape
    call = {name: x for name, x in paged.items() if name not in ("k_cache", "v_cache", "layout")}
    weights = normal(batch.rng, (tokens, heads), "float32")
    return call | dict(cache=without_heads(paged["k_cache"]), weights=weights)


def candidates(batch, call):
    """For each token, the slots of the keys that it sees, and their scores."""
    table, page_size = host(call["block_table"]), call["cache"].shape[-2]
    if call.get("page_indptr") is not None:
        table = np.split(table, host(call["page_indptr"])[1:])
    weights = np.split(host(call["weights"]), offsets(batch.query_counts)[1:])
    for q, k, pages, own in zip(batch.q.values, batch.k.values, table, weights, strict=False):
        keys = np.arange(len(k))
        slots = pages[keys // page_size] * page_size + keys % page_size
        scores = np.einsum("th,thk->tk", own, (q.astype(np.float64) @ k[:, 0].T).clip(0))
        for token, row in enumerate(scores):
            seen = max(len(k) - len(q) + token + 1, 0)
            yield slots[:seen], row[:seen]


def check(batch, paged, top_k):
    call = indexer_call(batch, paged)
    results = map(host, rk.indexer_select(**call, top_k=top_k))
    for got, count, (slots, scores) in zip(*results, candidates(batch, call), strict=True):
        is_kept = np.isin(slots, got)
        assert count == is_kept.sum() == min(top_k, len(slots))
        np.testing.assert_array_equal(got, np.r_[slots[is_kept], [-1] * (top_k - count)])
        assert scores[is_kept].min(initial=np.inf) >= scores[~is_kept].max(initial=-np.inf) - 1e-3


def index_batch(rng, lengths, heads=5, head_dim=128, **types):
    return Batch(rng, lengths, heads=(heads, 1), dims=(head_dim, 8), **types)


@pytest.mark.parametrize("quant", [None, ("e4m3", "token"), ("int8", "tensor")])
def test_mixed_batch(rng, quant):
    batch = index_batch(rng, MIXED, quant=quant)
    check(batch, batch.paged(), top_k=20)


@pytest.mark.parametrize(("heads", "head_dim"), [(64, 128), (5, 48)])
def test_fp8_queries(rng, monkeypatch, heads, head_dim):
    """Turns of five tokens cut through the requests, and through the tokens that share a block."""
    monkeypatch.setattr(turns, "MAX_SCRATCH_SCORES", 5 * 320)
    quant = ("e4m3", "token")
    batch = index_batch(rng, [*MIXED, (7, 200)], heads, head_dim, quant=quant, q_quant=quant)
    check(batch, batch.paged(), top_k=20)


def test_fp8_queries_in_a_decode_step(rng):
    types = dict(quant=("e4m3", "tensor"), q_quant=("e4m3", "head"))
    batch = index_batch(rng, [(1, 2500), (1, 0), (1, 40)], 64, **types)
    check(batch, batch.decode(64, layer=1), top_k=30)


def test_fp8_queries_on_mma_sync(rng, simulate):
    """As sm_89 and sm_120 multiply them."""
    if not ON_GPU:
        simulate("sm_89")
    quant = ("e4m3", "token")
    batch = index_batch(rng, MIXED, 20, 48, quant=quant, q_quant=quant)
    check(batch, batch.paged(), top_k=20)


def test_heads_of_an_odd_size(rng):
    batch = index_batch(rng, MIXED[:2], head_dim=37, quant=("e4m3", "token"))
    check(batch, batch.paged(), top_k=20)


@pytest.mark.parametrize("top_k", [20, 64])
def test_keys_of_a_bad_page_are_nobodys(rng, top_k):
    batch = index_batch(rng, [(1, 48)])
    call = indexer_call(batch, batch.paged())
    ((slots, scores),) = candidates(batch, call)
    call["block_table"][0, 1] = -1
    scores[16:32], slots[16:32] = -np.inf, -1
    selected, _ = rk.indexer_select(**call, top_k=top_k)
    expected = slots[np.sort(np.argsort(-scores, kind="stable")[:top_k])]
    np.testing.assert_array_equal(host(selected)[0, : len(expected)], expected)


def test_decode_in_another_layout(rng):
    batch = index_batch(rng, [(1, 1500), (1, 0), (1, 40)], 64, 40, dtype="float16")
    check(batch, batch.decode(7, csr=True, layer=1, index_dtype="int64"), top_k=1100)


def test_tokens_take_turns_at_the_scratch(rng, monkeypatch):
    monkeypatch.setattr(turns, "MAX_SCRATCH_SCORES", 1000)
    batch = index_batch(rng, MIXED)
    check(batch, batch.paged(), top_k=3)


@pytest.mark.gpu
def test_deepseek_sizes(rng):
    batch = index_batch(rng, [(2, 20000), (1, 3000)], 64, quant=("e4m3", "token"))
    check(batch, batch.paged(64), top_k=2048)


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ([5, 4, 4, 4, 0], [0, 1]),
        ([0, 0, 0, 7, 0], [0, 3]),
        ([np.nan, 1, np.nan, 0, np.nan], [1, 3]),
        ([np.nan] * 5, [0, 1]),
    ],
)
def test_ties_nans_and_padding_rows(scores, kept):
    cache = np.zeros((1, 5, 128))
    cache[0, :, 0] = scores
    slots, counts = rk.indexer_select(
        device(np.ones((2, 5, 128)), "bfloat16"),
        device(np.ones((2, 5)), "float32"),
        device(cache, "bfloat16"),
        device([[0]], "int32"),
        device([5], "int32"),
        cu_seqlens_q=device([0, 1], "int32"),
        top_k=2,
    )
    assert host(slots).tolist() == [kept, [-1, -1]]
    assert host(counts).tolist() == [2, 0]


def test_far_pages(rng):
    batch, first = index_batch(rng, [(1, 90)]), 2**21
    call = indexer_call(batch, batch.paged(spare=0)) | dict(top_k=9)
    with huge((first + len(call["cache"]), 16, 128), "bfloat16") as cache:
        assign(cache[first:], host(call["cache"]))
        far = dict(cache=cache, block_table=call["block_table"] + first)
        slots, _ = rk.indexer_select(**call | far)
    assert_same_bits(slots - 16 * first, rk.indexer_select(**call)[0])


def test_latent_attention_over_the_selected_tokens(rng):
    batch = index_batch(rng, [(2, 150), (1, 0), (1, 5)])
    call = indexer_call(batch, batch.paged())
    selected = rk.indexer_select(**call, top_k=70)
    q, cache = (
        normal(rng, (4, 5, 576), "bfloat16"),
        normal(rng, (len(call["cache"]), 16, 576), "bfloat16"),
    )
    out = rk.mla_attention(
        q[..., :512], q[..., 512:], cache.reshape(-1, 1, 576), *selected, scale=0.05
    )
    for token, slots in enumerate(host(selected[0])):
        k = host(cache).reshape(-1, 1, 576)[slots[slots >= 0]]
        expected, _, magnitude = reference.attention(
            host(q[token : token + 1]), k, k[..., :512], scale=0.05
        )
        assert_close(out[token : token + 1], expected, atol=2**-7 * magnitude)


def test_wrong_arguments(rng):
    batch = index_batch(rng, [(1, 9)])
    call = indexer_call(batch, batch.paged()) | dict(top_k=4)
    for change, message in [
        (dict(top_k=0), "top_k is 0"),
        (dict(q=normal(rng, (1, 129, 128), "bfloat16")), "q has 129 heads"),
        (dict(q=normal(rng, (1, 33, 136), "bfloat16")), "heads of 1 to 128"),
        (dict(q=normal(rng, (1, 5, 264), "bfloat16")), "heads of 1 to 256"),
        (dict(q=rk.Quantized(*[device(np.uint8(1))] * 2, rk.FP8_ROW)), r"q\.values"),
        (dict(compress_ratio=0), "compress_ratio is 0"),
        (dict(weights=normal(rng, (1, 4), "float32")), "weights has shape"),
        (dict(cache=call["cache"][..., :64]), "cache has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.indexer_select(**call | change)
