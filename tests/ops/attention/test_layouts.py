"""Plain attention over every way of laying out requests, heads and keys."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import MIXED, Batch
from tests.support import (
    ON_GPU,
    Padded,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
    poisoned,
)


@pytest.mark.parametrize("page_size", [1, 3, 16, 100])
@pytest.mark.parametrize("heads", [(2, 2), (9, 3), (7, 1)])
def test_decode(rng, heads, page_size):
    batch = Batch(rng, [(1, keys) for keys in (1, 5, 0, 64, 65, 700, 129)], heads=heads)
    batch.check(batch.decode(page_size))


@pytest.mark.parametrize("keys", [1, 64, 65, 1000, 131072 if ON_GPU else 3000])
def test_decode_of_one_request(rng, keys):
    batch = Batch(rng, [(1, keys)], heads=(4, 1))
    batch.check(batch.decode())


@pytest.mark.parametrize("spare", [0, 100], ids=["whole tiles", "shares"])
def test_decode_of_more_requests_than_a_block_has_threads(rng, spare):
    batch = Batch(rng, [(1, keys) for keys in rng.integers(0, 90, 300)], heads=(1, 1))
    batch.check(batch.decode(spare=spare))


@pytest.mark.parametrize("heads", [(24, 1), (80, 2)])
def test_decode_with_groups_of_several_warps(rng, heads):
    batch = Batch(rng, [(1, 200), (1, 3)], heads=heads)
    batch.check(batch.decode())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads", [(1, 1), (6, 2)])
def test_mixed_batch(rng, heads, causal):
    batch = Batch(rng, MIXED, heads=heads)
    batch.check(batch.paged(), causal=causal)


def test_short_chunk_over_many_keys(rng):
    batch = Batch(rng, [(50, 900)], heads=(2, 1))
    batch.check(batch.paged())


@pytest.mark.parametrize(
    "layout",
    [
        dict(layout="HND"),
        dict(layer=1),
        dict(csr=True, page_size=1),
        dict(index_dtype="int64"),
        dict(layout="HND", layer=2, csr=True, index_dtype="int64", page_size=5),
    ],
    ids=str,
)
def test_cache_layouts(rng, layout):
    batch = Batch(rng, MIXED)
    batch.check(batch.paged(**layout))


def test_layer_on_the_device(rng):
    batch = Batch(rng, MIXED)
    batch.check(dict(batch.paged(layer=2), layer=device(2, "int32")))


def test_batched_queries_over_pages(rng):
    batch = Batch(rng, [(3, 100), (3, 3), (3, 500)])
    batch.check(dict(batch.decode(), q=batch.q.stored(np.stack)))


@pytest.mark.parametrize("causal", [False, True])
def test_ragged(rng, causal):
    batch = Batch(rng, MIXED)
    batch.check(batch.ragged(), causal=causal)


def test_one_sequence(rng):
    batch = Batch(rng, [(150, 170)])
    batch.check(dict(batch.ragged(), cu_seqlens_q=None, cu_seqlens_k=None), causal=True)


@pytest.mark.parametrize("queries", [1, 90])
def test_batch_with_padded_keys(rng, queries):
    batch = Batch(rng, [(queries, keys) for keys in (200, 0, 77)])
    batch.check(batch.padded(starts=[0, 5, 123], capacity=200), causal=True)


def test_key_bounds_within_ragged_requests(rng):
    batch = Batch(rng, [(2, 100), (5, 40)])
    arguments = dict(batch.ragged(), kv_start=7, kv_end=device([90, 30], "int64"))
    for operand in (batch.k, batch.v):
        operand.values = [operand.values[0][7:90], operand.values[1][7:30]]
    batch.check(arguments)


FEW_DIMS = [((128, 128), 1), ((72, 40), 50), ((512, 512), 50), ((264, 256), 1)]
ALL_DIMS = [(8, 8), (192, 128), (256, 256), (96, 512)]


@pytest.mark.parametrize(
    ("dims", "queries"),
    FEW_DIMS + [pytest.param(d, n, marks=pytest.mark.gpu) for d in ALL_DIMS for n in (2, 200)],
    ids=str,
)
def test_head_sizes(rng, dims, queries):
    batch = Batch(rng, [(queries, 333)], dims=dims, dtype="float16")
    batch.check(batch.paged())


@pytest.mark.parametrize("hint", [1, 3, 20, 10**6])
def test_wrong_hints_do_no_harm(rng, hint):
    batch = Batch(rng, MIXED)
    batch.check(batch.paged(), max_seqlen_q=hint, max_seqlen_k=100 * hint)


@pytest.mark.parametrize("shift", [0, 1, 4] if ON_GPU else [0, 1])
def test_views_with_any_strides_and_alignment(rng, shift):
    batch = Batch(rng, [(1, 150), (1, 20)])
    arguments = batch.decode()
    for name in ("q", "k_cache", "v_cache"):
        view = Padded(arguments[name].shape, batch.dtype, shift=shift).array
        arguments[name] = assign(view, fetch(arguments[name]))
    out = Padded(arguments["q"].shape, batch.dtype, shift=shift)
    assert batch.check(arguments, out=out.array)[0] is out.array
    out.assert_padding_untouched()


def test_rows_past_the_last_request_are_left_alone(rng):
    batch = Batch(rng, MIXED)
    arguments, tokens = batch.paged(), sum(batch.query_counts)
    q, out = (poisoned((tokens + 50, 4, 64), batch.dtype) for _ in range(2))
    assign(q[:tokens], fetch(arguments["q"]))
    rk.paged_attention(**dict(arguments, q=q), out=out)
    assert np.isnan(host(out[tokens:])).all()
    batch.check(dict(arguments, q=q[:tokens]))
    np.testing.assert_allclose(host(out[:tokens]), batch.expected(causal=True)[0], atol=0.03)


@pytest.mark.parametrize("csr", [False, True])
@pytest.mark.parametrize(
    "name", ["block_table", "seq_lens", "cu_seqlens_q", "page_indptr", "layer"]
)
def test_wild_indices_stay_inside_the_arrays(rng, name, csr):
    """The simulator checks each access, and so does compute-sanitizer."""
    batch = Batch(rng, MIXED)
    arguments = dict(batch.paged(csr=csr, layer=0, index_dtype="int64"), layer=device(0, "int64"))
    name = name if name in arguments else "seq_lens"
    wild = rng.choice([-(2**40), -1, 0, 50, 2**31 - 1, 2**40], arguments[name].shape)
    out = Padded(arguments["q"].shape, batch.dtype)
    rk.paged_attention(**{**arguments, name: device(wild, "int64")}, out=out.array)
    out.assert_padding_untouched()


@pytest.mark.parametrize("queries", [1, 80])
def test_pages_beyond_32_bit_offsets(rng, queries):
    batch = Batch(rng, [(queries, 100)])
    arguments = batch.paged()
    near_pages = arguments["k_cache"].shape[0]
    with huge((2**31 // (16 * 2 * 64) + 2 * near_pages, 16, 2, 64), batch.dtype) as pool:
        assign(pool[-2 * near_pages : -near_pages], fetch(arguments["k_cache"]))
        assign(pool[-near_pages:], fetch(arguments["v_cache"]))
        table = host(arguments["block_table"])[:, :-1] + len(pool) - 2 * near_pages
        far = dict(k_cache=pool[:-near_pages], v_cache=pool[near_pages:])
        out = rk.paged_attention(**dict(arguments, **far, block_table=device(table, "int32")))
        arguments["block_table"] = arguments["block_table"][:, :-1]
        assert_same_bits(out, rk.paged_attention(**arguments))


def test_no_tokens(rng):
    arguments = Batch(rng, [(0, 20), (0, 0)]).paged()
    out, lse = rk.paged_attention(**arguments, return_lse=True)
    assert (out.shape, out.dtype, lse.shape) == ((0, 4, 64), "bfloat16", (0, 4))


def test_no_keys_at_all(rng):
    q, cache = normal(rng, (2, 4, 64), "bfloat16"), poisoned((0, 16, 2, 64), "bfloat16")
    table, seq_lens = device([[0], [0]], "int32"), device([0, 9], "int32")
    for out, lse in (
        rk.attention(q, cache.reshape(0, 2, 64), cache.reshape(0, 2, 64), return_lse=True),
        rk.paged_attention(q, cache, cache, table, seq_lens, return_lse=True),
    ):
        assert not host(out).any()
        assert (host(lse) == -np.inf).all()
