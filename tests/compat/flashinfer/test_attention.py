"""Decode and prefill. Few shapes are used, since each variant of the kernel takes long to build."""

import numpy as np
import pytest
import torch

from rtkernels.compat import flashinfer
from tests.compat.flashinfer.requests import HEADS, WORKSPACE, Requests, assert_attention
from tests.compat.support import DEVICE, host, ints, normal, tensor
from tests.support import ON_GPU

DECODES = [(1, 9), (1, 0), (1, 4), (1, 30)]
PREFILLS = [(2, 9), (0, 3), (3, 3), (1, 30)]
SLOPES = 2.0 ** -np.array([2, 4, 6, 8, 1, 3])[:, None, None]

# FlashInfer's options, and the reference's.
OPTIONS = {
    "plain": ({}, {}),
    "window": (dict(window_left=3, sm_scale=0.3), dict(window=(3, None), scale=0.3)),
    "cap": (dict(logits_soft_cap=1.5), dict(softcap=1.5)),
    "rope": (
        dict(pos_encoding_mode="ROPE_LLAMA", rope_theta=100, rope_scale=2),
        dict(rope=(100, 2)),
    ),
    "alibi": (
        dict(pos_encoding_mode="ALIBI"),
        dict(
            modify=lambda scores, positions, keys: (
                scores + SLOPES * (keys - positions + positions[:1].sum())
            )
        ),
    ),
}


def decoder(requests, *arguments, **options):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, *arguments)
    wrapper.plan(*requests.table, *requests.sizes, q_data_type=torch.bfloat16, **options)
    return wrapper


def paged_prefill(requests, **options):
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(requests.qo_indptr, *requests.table, *requests.sizes, **options)
    return wrapper, (requests.q, requests.cache)


def ragged_prefill(requests, **options):
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, "HND")
    wrapper.plan(requests.qo_indptr, requests.kv_indptr, *requests.sizes[:3], **options)
    return wrapper, (requests.q, requests.k.transpose(0, 1), requests.v.transpose(0, 1))


@pytest.mark.parametrize(("options", "meaning"), OPTIONS.values(), ids=OPTIONS)
def test_decode(rng, options, meaning):
    requests = Requests(rng, DECODES)
    expected, arrays = requests.expected(**meaning), (requests.q, requests.cache)
    assert_attention(decoder(requests, **options).run_return_lse(*arrays), expected)
    assert_attention(decoder(requests).forward_return_lse(*arrays, **options), expected)


@pytest.mark.parametrize(
    ("make", "case"), [(paged_prefill, case) for case in OPTIONS] + [(ragged_prefill, "window")]
)
def test_prefill(rng, make, case):
    requests, (options, meaning) = Requests(rng, PREFILLS), OPTIONS[case]
    wrapper, arrays = make(requests, causal=True, **options)
    assert_attention(wrapper.run_return_lse(*arrays), requests.expected(causal=True, **meaning))
    assert_attention(wrapper.forward(*arrays, **options), requests.expected(**meaning))


def test_single_requests(rng):
    requests, (options, meaning) = Requests(rng, [(3, 30)]), OPTIONS["window"]
    q, k, v = requests.q, requests.k, requests.v
    expected = requests.expected(causal=True, **meaning)
    prefill = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, causal=True, **options)
    assert_attention(prefill, expected)
    k, v = k.transpose(0, 1), v.transpose(0, 1)
    decode = flashinfer.single_decode_with_kv_cache(q[-1], k, v, "HND", return_lse=True, **options)
    assert decode[0].shape == q[-1].shape
    assert_attention(decode, [x[-1] for x in expected])


def test_alibi_is_scaled_again_under_a_cap(rng):
    requests = Requests(rng, [(1, 30)])
    options = dict(pos_encoding_mode="ALIBI", logits_soft_cap=2.0, sm_scale=0.5)
    out = flashinfer.single_decode_with_kv_cache(requests.q[0], requests.k, requests.v, **options)

    def modify(scores, positions, keys):
        return 2 * np.tanh((scores + SLOPES * keys) * 0.5 / 2)

    assert_attention(out, requests.expected(scale=0.5, modify=modify))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("make", [paged_prefill, ragged_prefill, None])
def test_a_mask_replaces_causal(rng, make, is_packed):
    lengths = PREFILLS if make else [(3, 13)]
    requests, masks = Requests(rng, lengths), [rng.random(shape) < 0.6 for shape in lengths]
    flat = [np.packbits(mask, bitorder="little") if is_packed else mask.ravel() for mask in masks]
    name = "packed_custom_mask" if is_packed else "custom_mask"
    options = {name: tensor(np.concatenate(flat)), "causal": True}
    if make:
        wrapper, arrays = make(requests, **options)
        out = wrapper.run(*arrays)
    else:
        out = flashinfer.single_prefill_with_kv_cache(requests.q, requests.k, requests.v, **options)
    assert_attention(out, requests.expected(masks=masks))


def test_scoring_several_items(rng):
    requests = Requests(rng, [(7, 8), (3, 8)])
    places = tensor([[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 0, 0]], torch.uint16)
    items = [[0, 0, -1, 1, 1, -1, 2, -1], [0, 0, 0, -1, 1, 1, 1, -1]]  # 0 is the prefix
    masks = [(own == 0) | ((own == own[:, None]) & (own > 0)) for own in np.array(items)]
    wrapper, arrays = paged_prefill(
        requests,
        prefix_len_ptr=tensor([2, 3], torch.uint32),
        token_pos_in_items_ptr=places.flatten(),
        token_pos_in_items_len=tensor(6, torch.uint32),
        max_item_len_ptr=tensor([2, 3], torch.uint16),
    )
    expected = requests.expected(masks=[masks[0][-7:], masks[1][-3:]], causal=True)
    assert_attention(wrapper.run(*arrays), expected)


def test_fp8_caches_with_scales_into_given_arrays(rng):
    requests = Requests(rng, DECODES)
    cache = requests.cache.to(torch.float8_e4m3fn).transpose(2, 3).contiguous()
    requests.k, requests.v = (
        x.to(torch.float8_e4m3fn).float() * 3 for x in (requests.k, requests.v)
    )
    sinks = normal(rng, HEADS, dtype=torch.float32)
    out, lse = torch.empty_like(requests.q), requests.q.new_empty(4, HEADS, dtype=torch.float32)
    options = dict(q_scale=0.5, k_scale=3.0, v_scale=3.0, sinks=sinks, window_left=5)
    wrapper = decoder(requests, "HND")
    assert wrapper.run(requests.q, tuple(cache.unbind(1)), out=out, lse=lse, **options) is out
    expected = requests.expected(scale=0.5 * 32**-0.5, sinks=host(sinks), window=(5, 0))
    assert_attention((out, lse), expected)


@pytest.mark.parametrize("o_dtype", [torch.bfloat16, None])
def test_fp8_prefill_with_scales_for_each_head(rng, o_dtype):
    requests = Requests(rng, [(3, 30)])
    codes = [x.to(torch.float8_e4m3fn) for x in (requests.q, requests.k, requests.v)]
    scales = [tensor(rng.uniform(0.5, 2, x.shape[1]), torch.float32) for x in codes]
    values = (x.float() * scale[:, None] for x, scale in zip(codes, scales, strict=True))
    requests.q, requests.k, requests.v = values
    out = flashinfer.single_prefill_with_kv_cache(*codes, *scales, o_dtype)
    assert out.dtype == (o_dtype or torch.float8_e4m3fn)
    assert_attention(out, requests.expected())


def test_a_dense_table_with_several_queries_for_each_request(rng):
    requests = Requests(rng, [(2, 9), (2, 30)])
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, backend="trtllm-gen")
    unused = (torch.zeros_like(x) for x in requests.table)
    wrapper.plan(
        *unused, *requests.sizes, block_tables=requests.dense_table(), seq_lens=ints(requests.keys)
    )
    out = wrapper.run(requests.q, requests.cache, q_len_per_req=2)
    assert_attention(out, requests.expected(causal=True))


def test_the_rows_say_how_many_queries_a_request_has(rng):
    requests = Requests(rng, [(3, 9), (3, 4)])
    wrapper = decoder(requests)
    assert_attention(wrapper.run(requests.q, requests.cache), requests.expected(causal=True))
    with pytest.raises(ValueError, match="q has 5 rows; expected 2 for each of 2 requests"):
        wrapper.run(requests.q[:5], requests.cache)


def test_alibi_counts_from_each_requests_first_query_in_a_decode_of_several(rng):
    requests, (options, meaning) = Requests(rng, [(2, 9), (2, 4), (2, 30)]), OPTIONS["alibi"]
    results = decoder(requests, **options).run_return_lse(
        requests.q, requests.cache, q_len_per_req=2
    )
    assert_attention(results, requests.expected(causal=True, **meaning))


def test_pages_of_one_token_need_no_axis_and_plans_may_be_on_the_host(rng):
    requests = Requests(rng, DECODES, page_size=1)
    requests.table = [x.cpu() for x in requests.table]
    out = decoder(requests, "HND").run(requests.q, requests.cache[:, :, 0])
    assert_attention(out, requests.expected())


def test_mixed_batch(rng):
    requests, wrapper = Requests(rng, PREFILLS), flashinfer.BatchAttention(device=DEVICE)
    arrays = requests.qo_indptr, *requests.table[:2], ints(requests.keys)
    wrapper.plan(*arrays, *requests.sizes[:3], *requests.sizes[2:], True, logits_soft_cap=1.5)
    results = wrapper.run(requests.q, requests.cache, logits_soft_cap=1.5)
    assert_attention(results, requests.expected(causal=True, softcap=1.5))


def test_prefill_beside_decodes(rng):
    prefill, decodes = Requests(rng, [(3, 30)]), Requests(rng, DECODES)
    wrapper = flashinfer.PODWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(*decodes.table, *decodes.sizes, window_left=3, sm_scale=0.3)
    results = wrapper.run(prefill.q, prefill.k, prefill.v, decodes.q, decodes.cache, causal_p=True)
    assert_attention(results[0], prefill.expected(causal=True))
    assert_attention(results[1], decodes.expected(window=(3, 0), scale=0.3))


def test_cudnn_decode(rng):
    requests = Requests(rng, DECODES)
    out = flashinfer.cudnn_batch_decode_with_kv_cache(
        *(requests.q, *requests.cache.transpose(2, 3).unbind(1), 0.3, WORKSPACE),
        max_sequence_kv=30,
        actual_seq_lens_kv=ints(requests.keys).view(-1, 1, 1, 1),
        block_tables=requests.dense_table(),
    )
    assert_attention(out, requests.expected(scale=0.3))


def test_xqa(rng):
    requests = Requests(rng, DECODES)
    pool = requests.cache.transpose(2, 3).reshape(-1, 32)
    table = torch.stack([2 * requests.dense_table() + half for half in (0, 1)], 1)[:, None]
    q, sinks = requests.q[:, None], normal(rng, 2, 3, dtype=torch.float32)
    out, lengths = torch.empty_like(q), ints(requests.keys)[:, None].view(torch.uint32)
    flashinfer.xqa(
        *(False, 4, 32, 3, True, 6, 132, 2, 2.0, out, q, sinks, pool, table.view(torch.uint32)),
        *(32, lengths, 4, tensor([1.0], torch.float32), WORKSPACE, WORKSPACE),
    )
    expected = requests.expected(scale=2 * 32**-0.5, window=(5, 0), sinks=host(sinks).ravel())
    assert_attention(out, expected)


def replayer(function):
    """Captures a graph; on the simulator, there is only the function to call again."""
    function()
    if not ON_GPU:
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: graph.replay() or result


def buffers(*lengths):
    return [ints(np.zeros(length)) for length in lengths]


def test_a_captured_decode_follows_new_plans(rng):
    given = buffers(3, 16, 2)
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(WORKSPACE, *given)
    first, second = Requests(rng, [(1, 1), (1, 1)]), Requests(rng, [(1, 30), (1, 7)])
    wrapper.plan(*first.table, *first.sizes)
    replay = replayer(lambda: wrapper.run(second.q, second.cache))
    wrapper.plan(*second.table, *second.sizes)
    assert_attention(replay(), second.expected())
    assert wrapper.is_cuda_graph_enabled
    assert torch.equal(given[0], second.table[0])

    for lengths, message in (
        ([(1, 1)] * 3, "kv_indptr has shape"),
        ([(1, 99)] * 2, "kv_indices has"),
    ):
        with pytest.raises(ValueError, match=message):
            wrapper.plan(*Requests(rng, lengths).table, *first.sizes)
    assert_attention(replay(), second.expected())


def test_a_captured_prefill_follows_new_masks(rng):
    mask_buffer = tensor(np.zeros(64), torch.uint8)
    given = *buffers(3, 3, 16, 2), mask_buffer, *buffers(3)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, "NHD", True, *given)

    def plan(lengths):
        requests, masks = Requests(rng, lengths), [rng.random(shape) < 0.6 for shape in lengths]
        mask = tensor(np.concatenate(masks, axis=None))
        wrapper.plan(requests.qo_indptr, *requests.table, *requests.sizes, custom_mask=mask)
        return requests, masks

    first, _ = plan([(2, 30), (2, 9)])
    replay = replayer(lambda: wrapper.run(first.q, first.cache))
    second, masks = plan([(1, 11), (3, 30)])
    first.q[:], first.cache[:] = second.q, second.cache
    assert_attention(replay(), second.expected(masks=masks))


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda r: decoder(r, "DHN"), KeyError, "kv_layout is 'DHN'"),
        (lambda r: decoder(r, pos_encoding_mode="YARN"), KeyError, "pos_encoding_mode is"),
        (lambda r: decoder(r, "NHD", True), ValueError, "no buffer for kv_indptr"),
        (lambda r: decoder(r).run(r.q, r.cache[:, :, :2]), ValueError, "pages of 2; plan.. had 4"),
        (lambda r: paged_prefill(r, custom_mask=r.q[0, 0] > 0), ValueError, "custom_mask has 32"),
        (
            lambda r: flashinfer.BatchAttention(device=DEVICE).run(r.q, r.cache),
            RuntimeError,
            "no plan",
        ),
        (
            lambda r: flashinfer.PODWithPagedKVCacheWrapper(WORKSPACE, jit_args=[]),
            ValueError,
            "take jit_args",
        ),
        (
            lambda r: flashinfer.BatchAttention().plan(*[None] * 9, use_profiler=True),
            ValueError,
            "take use_profiler",
        ),
    ],
)
def test_wrong_arguments_are_named(rng, wrong, error, message):
    with pytest.raises(error, match=message):
        wrong(Requests(rng, DECODES))
