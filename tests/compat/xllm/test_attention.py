"""Rope, caches, and what comes before latent attention."""

import numpy as np
import pytest
import torch

from rtkernels.compat import xllm
from tests.compat.support import DEVICE, assert_close, host, ints, normal
from tests.compat.xllm.support import Tables, assert_int8_rows, codes, int8_rows, rounded, scales
from tests.reference import norm
from tests.reference.rope import rope, section_table

DIM, BLOCK = 32, 4
SLOTS = [9, 2, 4]


def at(cache, slots):
    """Of a head-major cache or its scales."""
    return cache[[slot // BLOCK for slot in slots], :, [slot % BLOCK for slot in slots]]


@pytest.mark.parametrize(
    ("shape", "fields", "positions"),
    [
        ((4, 2 * DIM), dict(position_ids=[7, 3, 9, 0]), [7, 3, 9, 0]),
        ((4, 2, DIM), dict(position_ids=[7, 3], cu_query_lens=[0, 3, 4]), [7, 8, 9, 3]),
        ((4, 2, DIM), dict(cu_query_lens=[0, 1, 4]), [0, 0, 1, 2]),
        ((2, 2, 2, DIM), dict(position_ids=[7, 3]), [7, 8, 3, 4]),
        ((4, 2 * DIM), {}, [0, 1, 2, 3]),
    ],
)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_in_place(rng, shape, fields, positions, interleaved):
    tables, fields = Tables(rng, DIM, interleaved), {name: ints(x) for name, x in fields.items()}
    joined = torch.cat([tables.cos, tables.sin], 1)
    for table in (tables.fields, dict(cos_sin=joined), dict(precomputed_cos_sin=tables.halves)):
        both = normal(rng, 2, *shape).unbind()
        expected = [tables.rotate(host(x).reshape(4, 2, DIM), positions) for x in both]
        q, k = (x.clone() for x in both)
        xllm.apply_rotary(q=q, k=k, **fields, **table | dict(interleaved=interleaved))
        assert_close(torch.stack([q, k]), np.reshape(expected, (2, *shape)))


def test_partial_rope(rng):
    tables, q, k = Tables(rng, 16, False), normal(rng, 3, 2 * DIM), normal(rng, 3, DIM)
    results = xllm.partial_rotary_embedding(
        **dict(positions=ints(SLOTS), query=q, key=k, head_size=DIM, rotary_dim=16),
        **dict(cos_sin_cache=tables.halves, is_neox_style=True),
    )
    for x, y in zip((q, k), results, strict=True):
        assert_close(y, tables.rotate(host(x).reshape(3, -1, DIM), SLOTS).reshape(x.shape))


@pytest.mark.parametrize("interleaved", [False, True])
def test_splitting_with_norms_and_multimodal_rope(rng, interleaved):
    x, weights, angles = normal(rng, 3, 6, DIM), normal(rng, 2, DIM), normal(rng, 3, 3, 16)
    assert xllm.has_split_qkv_rmsnorm_mrope_specialization(2, 1, DIM)
    pattern = xllm.build_split_qkv_rmsnorm_mrope_gather_pattern(16, [4, 3, 1], interleaved, DEVICE)
    assert pattern.shape == (128,)
    assert pattern.dtype == torch.uint32
    results = xllm.split_qkv_rmsnorm_mrope(
        **dict(qkvg=x.flatten(1), q_weight=weights[0], k_weight=weights[1], eps=0.1),
        **dict(cos_sin=angles.flatten(1), gather_pattern=pattern),
        **dict(num_q_heads=2, num_kv_heads=1, head_size=DIM),
    )
    table = section_table(host(angles).swapaxes(0, 1), [4, 3, 1], interleaved=interleaved)
    q, gate, k, v = np.split(host(x), [2, 4, 5], 1)
    q, k = (
        rope(norm.rmsnorm(y, w, eps=0.1), table) for y, w in zip((q, k), host(weights), strict=True)
    )
    for result, expected in zip(results, (q, k, v, gate), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("heads", "layout", "is_head_major"), [(2, None, False), (2, None, True), (4, "NHD", False)]
)
def test_writing_a_cache_and_reading_it_back(rng, heads, layout, is_head_major):
    key, value = normal(rng, 2, 3, heads, DIM)
    caches = [normal(rng, 3, heads, BLOCK, DIM) for _ in range(2)]
    expected = np.stack([host(x) for x in caches])
    for token, slot in enumerate(SLOTS):
        expected[:, slot // BLOCK, :, slot % BLOCK] = host(key[token]), host(value[token])
    k, v = (x if is_head_major else x.transpose(1, 2).contiguous() for x in caches)
    fields = dict(k_cache=k, v_cache=v, slot_mapping=ints(SLOTS), layout=layout)
    xllm.reshape_paged_cache(key=key, value=value, **fields)
    found = torch.stack([k, v])
    assert_close(found if is_head_major else found.transpose(2, 3), expected, rtol=0)
    back = torch.empty_like(key), torch.empty_like(key)
    xllm.reshape_paged_cache(key=back[0], value=back[1], direction=True, **fields)
    assert back[0].equal(key)
    assert back[1].equal(value)


def test_a_cache_of_codes_without_values(rng):
    key, cache = codes(rng, 3, 1, DIM), codes(rng, 3, 1, BLOCK, DIM)
    xllm.reshape_paged_cache(key=key, k_cache=cache, slot_mapping=ints(SLOTS))
    assert at(cache, SLOTS).equal(key)
    lengths = dict(context_lengths=ints([1, 0, 2]), cache_seq_offset=ints([3, 0, 1]))
    xllm.reshape_from_cache(key=key, key_cache=cache, **lengths)
    assert key.equal(at(cache, [3, 9, 10]))


def test_requests_are_read_to_their_own_rows(rng):
    caches, outs = normal(rng, 2, 3, 2, BLOCK, DIM), normal(rng, 2, 8, 2, DIM)
    expected = host(outs)
    for which, cache in enumerate(host(caches)):
        expected[which, [3, 4, 5, 6, 7, 0]] = at(cache, [8, 9, 10, 11, 0, 4])
    xllm.reshape_from_cache(
        **dict(key=outs[0], value=outs[1], key_cache=caches[0], value_cache=caches[1]),
        **dict(context_lengths=ints([5, 1]), context_seq_offset=ints([3, 0])),
        block_tables=ints([[2, 0], [1, 0]]),
    )
    assert_close(outs, expected, rtol=0)


def test_an_int8_cache(rng):
    tokens, caches = normal(rng, 2, 3, 2, DIM), [codes(rng, 3, 2, BLOCK, DIM) for _ in range(2)]
    by_token = [scales(rng, 3, 2, BLOCK) for _ in range(2)]
    xllm.quant_to_paged_cache(
        **dict(key=tokens[0], value=tokens[1], k_cache=caches[0], v_cache=caches[1]),
        **dict(k_cache_scale=by_token[0], v_cache_scale=by_token[1], slot_mapping=ints(SLOTS)),
    )
    for x, cache, steps in zip(tokens, caches, by_token, strict=True):
        assert_int8_rows(at(cache, SLOTS), at(steps, SLOTS), host(x))
    for mode, factors in enumerate([scales(rng, 2, 2, DIM), by_token]):
        outs = [normal(rng, 3, 2, DIM) for _ in range(2)]
        xllm.dequant_from_paged_cache(
            **dict(key=outs[0], value=outs[1], key_cache=caches[0], value_cache=caches[1]),
            **dict(key_cache_quant_scale=factors[0], value_cache_quant_scale=factors[1]),
            **dict(context_lengths=ints([2, 1]), block_tables=ints([[2], [1]]), quant_mode=mode),
        )
        for out, cache, factor in zip(outs, caches, map(host, factors), strict=True):
            values = host(cache) * (factor[..., None] if mode else factor[:, None])
            assert_close(out, at(values, [8, 9, 4]))


@pytest.mark.parametrize("mode", ["none", "dynamic_per_token"])
def test_latent_queries(rng, mode):
    tables, q, gamma = Tables(rng, 16, True), normal(rng, 2, 2, 64), normal(rng, 64)
    b, of_b, c = codes(rng, 2 * 48, 64), scales(rng, 2 * 48, around=0.002), normal(rng, 2, 64, DIM)
    out = normal(rng, 2, 2, 2, 80) if mode == "none" else codes(rng, 2, 2, 2, 80)
    smooth, steps, normed = scales(rng, 64, around=1), scales(rng, 2, 2, 2), torch.empty_like(q)
    xllm.fused_mla_q(
        **dict(q=q, output=out, output_scale=steps, output_norm=normed, gamma=gamma, eps=0.1),
        **dict(smooth_quant_scale=smooth, weight_b=b, weight_b_scale=of_b, weight_c=c),
        **dict(position_id=ints([7, 3]), quant_mode=mode, **tables.fields),
    )
    assert_close(normed, norm.rmsnorm(host(q), host(gamma), eps=0.1))
    x = rounded(int8_rows(host(normed) * host(smooth)) @ host(b).T * host(of_b)).reshape(4, 2, 48)
    parts = (
        np.einsum("thn,hrn->thr", x[..., :DIM], host(c)),
        tables.rotate(x[..., DIM:], [7, 8, 3, 4]),
    )
    expected = np.concatenate(parts, -1).reshape(out.shape)
    if mode == "none":
        assert_close(out, expected, atol=0.05)
    else:
        assert_int8_rows(out, steps, expected, slack=2**-6)


@pytest.mark.parametrize("mode", ["none", "static_per_channel", "dynamic_per_token"])
@pytest.mark.parametrize("is_paged", [True, False])
def test_latent_keys(rng, mode, is_paged):
    tables, kv, gamma = Tables(rng, 16, False), normal(rng, 2, 2, 1, 48), normal(rng, DIM)
    cache = (normal if mode == "none" else codes)(rng, 3, 1, BLOCK, 48)
    steps = scales(rng, *((1, 48) if "static" in mode else (3, 1, BLOCK)), around=0.2)
    slots = [9, 10, 2, 3]
    linear = dict(is_paged_cache=False, cache_bs_id=ints([2, 0]), cache_seq_offset=ints([1, 2]))
    xllm.fused_mla_kv(
        **dict(input_kv=kv, position_id=ints([7, 3]), gamma=gamma, **tables.fields),
        **dict(kv_cache=cache, kv_cache_scale=steps, quant_mode=mode),
        **dict(slot_mapping=ints(slots).view(2, 2)) if is_paged else linear,
    )
    latent, pe = np.split(host(kv).reshape(4, 1, 48), [DIM], -1)
    rows = np.concatenate([norm.rmsnorm(latent, host(gamma)), tables.rotate(pe, [7, 8, 3, 4])], -1)
    if mode == "none":
        assert_close(at(cache, slots), rows)
    elif "static" in mode:
        assert_close(at(cache, slots).float(), rows / host(steps), rtol=2**-8, atol=0.501)
    else:
        assert_int8_rows(at(cache, slots), at(steps, slots), rows, slack=2**-7)


@pytest.mark.parametrize("is_plain", [True, False])
def test_the_indexers_queries(rng, is_plain):
    tables, x, mixer = Tables(rng, 16, is_plain), normal(rng, 3, 64), normal(rng, DIM, DIM)
    weight, factors = normal(rng, 2, DIM, 64), scales(rng, 2, DIM)
    fields = dict(input_q=x, hadamard_matrix=mixer, position_id=ints(SLOTS), **tables.fields)
    if is_plain:
        xllm.fused_indexer_q(**fields, w_q=weight, output=(out := normal(rng, 3, 2, DIM)))
        q = tables.rotate(rounded(np.einsum("ti,hdi->thd", host(x), host(weight))), SLOTS)
        assert_close(out, rounded(q) @ host(mixer).T, atol=0.2)
        return
    weight, out, steps = codes(rng, 2, DIM, 64), codes(rng, 3, 2, DIM), scales(rng, 3, 2)
    xllm.fused_indexer_q(
        **dict(w_q=weight, w_q_scale=factors, output=out, output_scale=steps, **fields),
        **dict(quant_mode="dynamic_per_token", rope_at_front=False),
    )
    q = np.einsum("ti,hdi->thd", int8_rows(host(x)), host(weight)) * host(factors)
    q[..., 16:] = tables.rotate(q[..., 16:], SLOTS)
    assert_int8_rows(out, steps, q @ host(mixer).T, slack=2**-6)


def test_the_indexers_keys(rng):
    tables, x, mixer = Tables(rng, 16, True), normal(rng, 3, 64), normal(rng, DIM, DIM)
    wk, wproj, head_weights = normal(rng, DIM, 64), normal(rng, 8, 64), normal(rng, 3, 8)
    gamma, beta = normal(rng, 2, DIM, dtype=torch.float32)
    cache, steps = codes(rng, 3, 1, BLOCK, DIM), scales(rng, 3, 1, BLOCK)
    xllm.fused_indexer_k(
        **dict(x=x, wk=wk, wproj=wproj, sin_table=tables.sin, cos_table=tables.cos),
        **dict(position_id=ints([5, 1, 8]), slot_mapping=ints(SLOTS), head_weights=head_weights),
        **dict(k_cache=cache, k_cache_scale=steps, hadamard_matrix=mixer, gamma=gamma, beta=beta),
    )
    k = norm.layernorm(host(x) @ host(wk).T, host(gamma)) + host(beta)
    k = tables.rotate(k[:, None], [5, 1, 8]) @ host(mixer).T
    assert_int8_rows(at(cache, SLOTS), at(steps, SLOTS), k, slack=2**-6)
    assert_close(head_weights, host(x) @ host(wproj).T, atol=1e-4)


@pytest.mark.parametrize("keys_are", ["packed", "in the main table", "int8 in their own table"])
def test_selecting_keys(rng, keys_are):
    lengths, top_k, is_int8 = [7, 3], 4, "int8" in keys_are
    main = ints([[3, 0], [2, 0]])
    table = ints([[1, 2], [0, 1]]) if is_int8 else main
    draw = codes if is_int8 else normal
    q, cache, weights = draw(rng, 2, 2, 2, DIM), draw(rng, 4, 1, BLOCK, DIM), normal(rng, 2, 2, 2)
    of_q, of_k = scales(rng, 2, 2, 2), scales(rng, 4, 1, BLOCK)
    slots = [
        [int(row[i // BLOCK]) * BLOCK + i % BLOCK for i in range(n)]
        for row, n in zip(table, lengths, strict=True)
    ]
    fields = dict(query=q, k_cache=cache, k_cache_block_table=table, is_prefill=False)
    if keys_are == "packed":
        fields = dict(query=q.flatten(0, 1), k_cache=at(cache, slots[0] + slots[1])[:, 0])
        fields |= dict(
            cu_seq_q_lens=ints([0, 2, 4]), cu_seq_k_lens=ints([0, 7, 10]), is_prefill=True
        )
    found, counts = ints(np.zeros((2, 2, top_k))), ints([0] * 4)
    xllm.masked_indexer_select_paged_kv(
        **dict(weights=weights, k_context_lens=ints(lengths), kv_cache_block_table=main, **fields),
        **dict(index_topk=top_k, kv_cache_block_size=BLOCK, softmax_scale=0.1),
        **dict(q_scale=of_q, k_scale_cache=of_k) if is_int8 else {},
        **dict(sparse_block_table=found, sparse_context_lens=counts),
    )
    assert counts.tolist() == [4, 4, 2, 3]
    queries, keys = host(q), host(cache)
    if is_int8:
        queries, keys = queries * host(of_q)[..., None], keys * host(of_k)[..., None]
    for request, step in np.ndindex(2, 2):
        seen = at(keys, slots[request][: lengths[request] - 1 + step])[:, 0]
        score = host(weights)[request, step] @ np.maximum(queries[request, step] @ seen.T, 0)
        best = np.sort(np.argsort(-score, stable=True)[:top_k])
        expected = (host(main)[request, best // BLOCK] * BLOCK + best % BLOCK).tolist()
        assert found[request, step].tolist() == expected + [-1] * (top_k - len(best))
