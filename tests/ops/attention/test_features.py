"""Each feature alone, then in random combinations."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import MIXED, WILD_PAGE, Batch, offsets
from tests.ops.attention.masks import KINDS, packed_mask, random_mask
from tests.support import ON_GPU, assert_close, assign, device, host, normal


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "window", [(0, 0), (70, None), (None, 3), (5, 100), (2**40, 2**40)], ids=str
)
def test_window(rng, window, causal):
    batch = Batch(rng, MIXED)
    batch.check(batch.paged(), window=window, causal=causal)


@pytest.mark.parametrize("queries", [1, 60])
def test_pages_left_of_the_window_may_be_freed(rng, queries):
    batch = Batch(rng, [(queries, 500)])
    arguments, first_seen = batch.paged(), 500 - queries - 99
    page = int(host(arguments["block_table"])[0, first_seen // 16])
    assign(arguments["block_table"][:, : first_seen // 16], WILD_PAGE)
    assign(arguments["v_cache"][page, : first_seen % 16], np.nan)
    batch.check(arguments, window=(99, 0))


@pytest.mark.parametrize("scale", [0.0, 0.01, 30.0])
def test_scale(rng, scale):
    batch = Batch(rng, MIXED)
    batch.check(batch.paged(), scale=scale)


@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_softcap(rng, softcap):
    batch = Batch(rng, [(70, 100)])
    batch.check(batch.paged(), softcap=softcap, scale=2.0)


def test_sinks_count_once_however_keys_are_split(rng):
    batch = Batch(rng, [*MIXED, (1, 2000)])
    batch.check(batch.paged(), sinks=device([8.0, -np.inf, 0.5, 300.0], "float32"))


def test_alibi_with_left_padding(rng):
    batch = Batch(rng, [(40, 100), (40, 30)])
    slopes = device([0.5, 0.1, 0.01, 0.0], "float32")
    batch.check(batch.padded([3, 70], capacity=110), alibi_slopes=slopes)


@pytest.mark.parametrize("new_keys", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_masks_over_pages(rng, kind, new_keys):
    batch = Batch(rng, [(5, 300), (7, 7), (3, 2), (0, 4), (1, 77)])
    batch.check(
        batch.paged(), max_seqlen_q=7, **packed_mask(batch, kind, heads=4, new_keys=new_keys)
    )


@pytest.mark.parametrize("leading", [(), (40,), (4, 1), (2, 1, 1), (2, 4, 40)], ids=str)
def test_masks_broadcast_and_count_padding_among_their_columns(rng, leading):
    batch, starts = Batch(rng, [(40, 90), (40, 33)]), [0, 50]
    mask, added = random_mask(rng, (*leading, 90), "bool")
    added = np.broadcast_to(added, (2, 4, 40, 90))

    def modify(request, scores, positions, keys):
        return scores + added[request][..., starts[request] + keys[0]]

    batch.check(batch.padded(starts, capacity=90), mask=mask, modify=modify, causal=True)


def test_keys_past_a_masks_columns_are_not_seen(rng):
    batch = Batch(rng, [(1, 100), (1, 5)])
    mask, added = random_mask(rng, (2, 20), "bool")
    added = np.pad(added, [(0, 0), (0, 80)], constant_values=-np.inf)
    batch.check(
        batch.decode(), mask=mask, modify=lambda r, scores, _, keys: scores + added[r, keys]
    )


def test_the_least_finite_mask_value_gives_no_nan(rng):
    q, k = normal(rng, (40, 4, 64), "bfloat16"), normal(rng, (9, 2, 64), "bfloat16")
    mask = device(np.full((40, 9), np.finfo("float32").min), "float32")
    assert not host(rk.attention(q, k, k, mask=mask)).any()


CACHES = [("e4m3", "tensor", "bfloat16"), ("e5m2", "token", "float16"), ("int8", "head", "float16")]
MORE_CACHES = [
    ("e4m3", "head", "float16"),
    ("e5m2", "tensor", "bfloat16"),
    ("int8", "token", "bfloat16"),
]


@pytest.mark.parametrize("layout", [{}, dict(layout="HND", layer=1, page_size=5)], ids=str)
@pytest.mark.parametrize(("element", "per", "dtype"), CACHES + (MORE_CACHES if ON_GPU else []))
def test_quantized_caches(rng, element, per, dtype, layout):
    batch = Batch(rng, MIXED, dtype=dtype, quant=(element, per))
    batch.check(batch.paged(**layout))


@pytest.mark.parametrize(("out_dtype", "per"), [(None, "token"), ("float16", "head")])
def test_quantized_queries(rng, out_dtype, per):
    batch = Batch(
        rng, [(70, 70), (70, 150)], dims=(72, 40), quant=("e4m3", per), q_quant=("e4m3", per)
    )
    out, _ = batch.check(batch.padded([9, 0], capacity=150), causal=True, out_dtype=out_dtype)
    assert out.dtype == (out_dtype or "bfloat16")


BUCKETS = 16


def biased_documents(batch, rng):
    """Options for `Batch.check`, with hooks that use every coordinate."""
    bias = normal(rng, (BUCKETS, len(batch.q.values[0][0])), "bfloat16").T
    starts = offsets(batch.query_counts)
    boosts = normal(rng, starts[-1], "float32")
    documents = rng.integers(0, 3, (len(batch.key_counts), max(batch.key_counts)))

    def modify(request, scores, positions, keys):
        scores = scores * 0.5 + host(bias)[:, np.clip(positions - keys, 0, BUCKETS - 1)]
        scores += host(boosts)[starts[request] : starts[request + 1], None]
        own = documents[request]
        return np.where(own[np.maximum(positions, 0)] == own[keys], scores, -np.inf)

    score = "return score * factor + bias(head, query - key) + boosts(token);"
    mask = "return documents(request, query) == documents(request, key);  // one document"
    return dict(
        score_hook=rk.Hook(score, factor=0.5, bias=bias, boosts=boosts),
        mask_hook=rk.Hook(mask, documents=device(documents, "int64")),
        modify=modify,
    )


def test_hooks(rng):
    batch = Batch(rng, MIXED)
    batch.check(batch.paged(), **biased_documents(batch, rng))


def test_a_hook_reads_masks_that_are_flattened_and_packed_by_request(rng):
    batch = Batch(rng, [(5, 30), (3, 7), (40, 41)])
    seen = [
        rng.random(shape) < 0.6 for shape in zip(batch.query_counts, batch.key_counts, strict=True)
    ]
    packed = [np.packbits(mask, bitorder="little") for mask in seen]
    arguments = batch.paged()
    hook = rk.Hook(
        "const int bit = (token - first(request)) * keys(request) + key;"
        "return bits(starts(request) + bit / 8) >> bit % 8 & 1;",
        bits=device(np.concatenate(packed)),
        starts=device(offsets(map(len, packed))),
        first=arguments["cu_seqlens_q"],
        keys=arguments["seq_lens"],
    )
    batch.check(
        arguments, mask_hook=hook, modify=lambda r, scores, *_: np.where(seen[r], scores, -np.inf)
    )


def test_token_counts_along_the_token_axis_of_q(rng):
    """A decode's q has no such axis."""
    batch = Batch(rng, [(1, 30), (1, 7), (1, 41)])
    hook = rk.Hook("return key == token;")
    for arguments, tokens in (batch.paged(), [0, 1, 2]), (batch.decode(), [0, 0, 0]):
        seen = np.stack([v[token] for v, token in zip(batch.v.values, tokens, strict=True)])
        assert_close(rk.paged_attention(**arguments, mask_hook=hook), seen.repeat(2, axis=1))


def test_a_score_hook_cannot_bring_a_masked_key_back(rng):
    q, v = normal(rng, (40, 2, 64), "bfloat16"), normal(rng, (3, 2, 64), "bfloat16")
    mask = device([True, False, True], "bool")
    out = rk.attention(q, v, v, mask=mask, score_hook=rk.Hook("return 1.0f;"))
    assert_close(out, np.broadcast_to(host(v)[::2].mean(axis=0), out.shape), atol=1e-6)


def test_a_hook_that_does_not_compile_says_where(rng):
    q = normal(rng, (40, 2, 64), "bfloat16")
    with pytest.raises(rk.CompileError, match=r"score_hook[(:]2\b.*no_such_name"):
        rk.attention(q, q, q, score_hook=rk.Hook("float x = score;\nreturn no_such_name;"))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def compiled_choices(rng):
    """The choices that each need a kernel of their own."""
    return dict(
        dtype=pick(rng, "float16", "bfloat16"),
        dims=pick(rng, (64, 64), (128, 128), (24, 80), (192, 128), (256, 256)),
        quant=pick(rng, None, (pick(rng, "e4m3", "e5m2", "int8"), pick(rng, "head", "token"))),
        is_paged=pick(rng, True, True, False),
        softcap=pick(rng, None, 3.0),
        has_alibi=pick(rng, False, True),
        mask=pick(rng, None, pick(rng, *KINDS)),
        has_hooks=pick(rng, False, False, True),
    )


def check_random_call(rng, *, is_paged, softcap, has_alibi, mask, has_hooks, **arrays):
    lengths = [
        (pick(rng, 0, 1, 1, 3, rng.integers(100)), pick(rng, 0, 5, *rng.integers(400, size=3)))
        for _ in range(rng.integers(5))
    ]
    kv_heads = pick(rng, 1, 2, 3)
    heads = kv_heads * pick(rng, 1, 2, 5, 8)
    batch = Batch(rng, [(1, 300), *lengths], heads=(heads, kv_heads), **arrays)
    options = dict(
        causal=pick(rng, False, True),
        window=pick(rng, None, (pick(rng, None, 0, 90), pick(rng, None, 0, 20))),
        softcap=softcap,
        sinks=pick(rng, None, normal(rng, heads, "float32", 3)),
        alibi_slopes=device(rng.random(heads) / 8, "float32") if has_alibi else None,
        batch_invariant=pick(rng, False, False, True),
        max_seqlen_q=pick(rng, 1, 100),
    )
    extras = [packed_mask(batch, mask, new_keys=pick(rng, False, True))] if mask else []
    extras += [biased_documents(batch, rng)] if has_hooks else []

    def modify(request, scores, positions, keys):
        for extra in extras:
            scores = extra["modify"](request, scores, positions, keys)
        return scores

    for extra in extras:
        options.update(extra, modify=modify)
    layout = dict(
        page_size=pick(rng, 1, 7, 16, 128),
        layout=pick(rng, "NHD", "HND"),
        layer=pick(rng, None, 1),
        csr=pick(rng, False, True),
    )
    index_dtype = pick(rng, "int32", "int64")
    arguments = (
        batch.paged(**layout, index_dtype=index_dtype) if is_paged else batch.ragged(index_dtype)
    )
    batch.check(arguments, **options)


@pytest.mark.parametrize("seed", range(8 if ON_GPU else 4))
def test_features_in_random_combinations(seed):
    rng = np.random.default_rng(seed)
    choices = compiled_choices(rng)
    for _ in range(6):
        check_random_call(rng, **choices)


def test_a_hooks_numbers_keep_their_types(rng):
    batch = Batch(rng, [(9, 40)])
    source = "return is_on && query / chunk == (key + far % 2) / chunk ? score : -INFINITY;"
    for chunk, divide in (4, np.floor_divide), (4.0, np.divide), (np.int64(7), np.floor_divide):

        def modify(request, scores, positions, keys, chunk=chunk, divide=divide):
            return np.where(divide(positions, chunk) == divide(keys + 1, chunk), scores, -np.inf)

        hook = rk.Hook(source, chunk=chunk, is_on=True, far=2**40 + 1)
        batch.check(batch.ragged(), score_hook=hook, modify=modify)


@pytest.mark.parametrize("role", ["score_hook", "mask_hook"])
def test_a_hook_that_can_fall_off_its_end_is_refused(role):
    q = device(np.ones((1, 1, 64)), "float16")
    with pytest.raises(rk.CompileError, match=f"{role}_can_end_without_a_return"):
        rk.attention(q, q, q, **{role: rk.Hook("if (key < query) return 1;")})
