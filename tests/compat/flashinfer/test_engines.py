"""Attention as engines call it: without a plan, with FlashInfer's own variants, and compiled."""

import numpy as np
import pytest
import torch

import rtkernels as rk
from rtkernels.compat import flashinfer
from rtkernels.compat.flashinfer import autotuner
from rtkernels.compat.flashinfer.fused_moe.utils import get_hybrid_num_tokens_buckets
from rtkernels.compat.flashinfer.jit import env
from rtkernels.compat.flashinfer.jit.attention.variants import attention_sink_decl
from tests.compat.flashinfer.requests import (
    HEADS,
    KV_HEADS,
    WORKSPACE,
    Requests,
    assert_attention,
    joined,
    offsets,
)
from tests.compat.sgl_kernel.operands import FP8
from tests.compat.support import assert_close, compiled, host, ints, normal, tensor
from tests.reference import attention as reference
from tests.reference import quant

DECODES, PREFILLS = [(1, 9), (1, 1), (1, 14)], [(5, 9), (1, 6), (3, 3)]


def hnd(requests):
    return requests.cache.transpose(2, 3)


def planned(requests, kind=flashinfer.BatchPrefillWithPagedKVCacheWrapper, **options):
    wrapper = kind(WORKSPACE, **options)
    wrapper.plan(requests.qo_indptr, *requests.table, *requests.sizes, causal=True)
    return wrapper


def graph_decoder(requests):
    buffers = [torch.zeros_like(x) for x in requests.table]
    return flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(WORKSPACE, *buffers), buffers


def test_a_wrapper_from_inference_mode_works_outside_it(rng):
    first, second = (Requests(rng, DECODES) for _ in range(2))
    with torch.inference_mode():
        wrapper, _ = graph_decoder(first)
        wrapper.plan(*first.table, *first.sizes)
        wrapper.run(first.q, first.cache)
    wrapper.plan(*second.table, *second.sizes)
    assert_attention(wrapper.run(second.q, second.cache), second.expected())


def test_a_compiled_run_follows_new_plans(rng):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE)
    run = compiled(wrapper.run_return_lse, "inductor")
    for lengths in DECODES, [(1, 2), (1, 300)]:
        requests = Requests(rng, lengths)
        wrapper.plan(*requests.table, *requests.sizes)
        assert_attention(run(requests.q, requests.cache), requests.expected())


def test_a_fast_plan_reads_the_buffers_that_the_caller_filled(rng):
    requests = Requests(rng, [(2, 9), (2, 2)])
    wrapper, buffers = graph_decoder(requests)
    for buffer, values in zip(buffers, requests.table, strict=True):
        buffer.copy_(values)
    indptr, indices, last = (x.cpu() for x in requests.table)
    flashinfer.fast_decode_plan(
        wrapper, indptr, 0 * indices, last, *requests.sizes, q_len_per_req=2
    )
    assert wrapper._paged_kv_indices_buf is buffers[1]
    assert_attention(wrapper.run(requests.q, requests.cache), requests.expected(causal=True))


def test_a_request_without_pages_reads_nobodys_and_spare_offsets_are_ignored(rng):
    requests = Requests(rng, [(1, 0), (1, 5)])
    indptr, indices, last = requests.table
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(torch.cat([indptr, indptr]), indices, last.clamp(min=1), *requests.sizes)
    assert_attention(wrapper.run(requests.q, requests.cache), requests.expected())


@pytest.mark.parametrize("by_class", [False, True])
def test_the_sink_variant(rng, by_class):
    requests, sinks = Requests(rng, PREFILLS), normal(rng, HEADS, dtype=torch.float32)
    spec = flashinfer.jit.attention.gen_batch_prefill_attention_sink_module("fa2", head_dim_qk=32)
    flashinfer.jit.build_jit_specs([spec])
    if by_class:
        wrapper = planned(
            requests, flashinfer.BatchAttentionWithAttentionSinkWrapper, head_dim_qk=32
        )
    else:
        wrapper = planned(requests, jit_args=("name", "AttentionSink", attention_sink_decl["fa2"]))
    expected = requests.expected(causal=True, sinks=host(sinks), scale=0.3)
    assert_attention(wrapper.run(requests.q, requests.cache, sinks, 0.3), expected)


def test_ranges_that_are_seen_both_ways(rng):
    requests, (query, key) = Requests(rng, [(8, 8)]), np.indices((8, 8))
    ranges = np.where((query[:, :1] >= 2) & (query[:, :1] <= 6), [2, 6], -1)
    in_range = (ranges[:, :1] <= key) & (key <= ranges[:, 1:]) & (query - key < 3)
    mask = in_range | ((key <= query) & (query - key <= 1))
    wrapper = planned(requests, flashinfer.BatchPrefillWithCausalBidirectionalRangesWrapper)
    y = wrapper.run(requests.q, requests.cache, ints(ranges), 1, 3)
    assert_attention(y, requests.expected(masks=[mask]))


def test_cudnn_prefill_counts_elements(rng):
    requests, row = Requests(rng, PREFILLS), HEADS * 32
    keys, queries = (ints(x).view(-1, 1, 1, 1) for x in (requests.keys, requests.queries))
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, backend="cudnn")
    more = dict(causal=True, seq_lens=keys, seq_lens_q=queries, block_tables=requests.dense_table())
    wrapper.plan(requests.qo_indptr * row, *requests.table, *requests.sizes, **more)
    expected = requests.expected(causal=True)
    assert_attention(wrapper.run(requests.q, hnd(requests)), expected)
    y, lse = flashinfer.prefill.cudnn_batch_prefill_with_kv_cache(
        *(requests.q, requests.k, requests.v, 32**-0.5, WORKSPACE),
        **dict(max_token_per_sequence=5, max_sequence_kv=9, causal=True, return_lse=True),
        **dict(actual_seq_lens_q=queries, actual_seq_lens_kv=keys),
        batch_offsets_q=requests.qo_indptr * row,
        batch_offsets_k=requests.kv_indptr * KV_HEADS * 32,
    )
    is_query = np.arange(5) < np.array(requests.queries)[:, None]
    assert_attention((y, lse[tensor(is_query)] / np.log(2)), expected)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_cudnn_prefill_as_in_vllms_image_encoders(rng, is_fp8):
    """The values are a slice of a wider array, and the batch is padded with an empty image."""
    qkv = normal(rng, 7, 3, 2, 32, dtype=FP8 if is_fp8 else torch.bfloat16)
    scales, lengths = [0.5, 0.75, 3.0] if is_fp8 else [1] * 3, ints([4, 3, 0]).view(-1, 1, 1, 1)
    starts, out = ints([0, 4, 7, 7]) * 64, normal(rng, 7, 2, 32)
    flashinfer.prefill.cudnn_batch_prefill_with_kv_cache(
        *(qkv[:, 0].contiguous(), qkv[:, 1].contiguous(), qkv[:, 2], 0.2, WORKSPACE),
        **dict(max_token_per_sequence=4, max_sequence_kv=4, causal=False, return_lse=False),
        **dict(actual_seq_lens_q=lengths, actual_seq_lens_kv=lengths),
        **dict(batch_offsets_q=starts, batch_offsets_k=starts, batch_offsets_v=3 * starts),
        **{
            f"{name}_scale": tensor([[[[scale]]]], torch.float32) if is_fp8 else None
            for name, scale in zip("qkv", scales, strict=True)
        },
        o_data_type=out.dtype,
        out=out,
    )
    images = np.split(host(qkv) * np.reshape(scales, (3, 1, 1)), [4])
    assert_attention(out, joined(reference.attention(*x.swapaxes(0, 1), scale=0.2) for x in images))


def test_trtllm_context_and_ragged(rng):
    r = Requests(rng, PREFILLS)
    lengths, starts = ints(r.keys), (r.qo_indptr, r.kv_indptr)
    values, lse, magnitude = r.expected(causal=True, scale=0.25, window=(4, 0))
    y = flashinfer.prefill.trtllm_batch_context_with_kv_cache(
        r.q, hnd(r), WORKSPACE, r.dense_table(), lengths, 5, 9, 0.25, 2.0, 3, *starts, 4
    )
    assert_attention(y, (2 * values, lse, 2 * magnitude))
    scale = tensor([0.25], torch.float32)
    both = flashinfer.prefill.trtllm_ragged_attention_deepseek(
        r.q, r.k, r.v, WORKSPACE, lengths, 5, 9, scale, 1.0, -1, 3, 4, *starts, False, True, True
    )
    assert_attention(both, (values, lse, magnitude))


def test_xqa_decodes_a_tree_of_drafts(rng):
    r, tree = Requests(rng, [(3, 9), (3, 4)]), np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    mask = tensor([[[1, 0], [3, 0], [5, 0]]] * 2, torch.uint16)
    y = flashinfer.decode.xqa_batch_decode_with_kv_cache(
        r.q, r.cache, WORKSPACE, r.dense_table(), ints(r.keys), 9, 0.2, q_len_per_req=3, mask=mask
    )
    masks = [np.c_[np.ones((3, keys - 3), bool), tree] for keys in r.keys]
    assert_attention(y, r.expected(masks=masks, scale=0.2))


def test_trtllm_decode_into_fp8_and_fp4(rng):
    r = Requests(rng, DECODES)
    arguments = r.q, hnd(r), WORKSPACE, r.dense_table(), tensor(r.keys, torch.uint32), 14, 0.2
    decode, expected = flashinfer.decode.trtllm_batch_decode_with_kv_cache, r.expected(scale=0.2)[0]
    y = decode(*arguments, 400.0, out_dtype=FP8)
    assert_close(y, (400 * expected).clip(-448, 448), rtol=0.07, atol=4)
    tiles = y.new_zeros(128, HEADS * 2)
    out = flashinfer.utils.FP4Tensor(y.new_empty(3, HEADS, 16, dtype=torch.uint8), tiles, 40)
    assert decode(*arguments, out=out, o_sf_scale=100.0) is out
    codes = torch.nn.functional.pad(out.data.flatten(1), (0, 0, 40, 0))
    values = flashinfer.e2m1_and_ufp8sf_scale_to_float(codes, tiles, tensor([0.01]))[40:]
    assert_close(values, expected.reshape(3, -1), rtol=0.3, atol=0.06 * np.abs(expected).max())


def test_trtllm_latent_decode(rng):
    q, cache, keys = normal(rng, 2, 2, 4, 96), normal(rng, 2, 1, 32, 96), [7, 20]
    y = flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla(
        q, cache, WORKSPACE, 128, 64, 32, ints([[1], [0]]), ints(keys), 20, bmm1_scale=0.1
    )
    rows = [host(cache[1 - i, 0, :count, None]) for i, count in enumerate(keys)]
    parts = zip(host(q), rows, strict=True)
    expected = [reference.attention(x, k, k[..., :64], causal=True, scale=0.1) for x, k in parts]
    assert_attention(y, joined(expected))


def test_offsets_of_keys():
    out = ints([-1] * 6)
    pages = ints([4, 2, 7]), offsets([2, 1])
    arguments = *pages, out, offsets([3, 2]), ints([3, 2]), 100, 10, 2
    flashinfer.page.block_sparse_indices_to_vector_sparse_offsets(*arguments)
    assert out.tolist() == [400, 410, 200, 700, 710, -1]


def test_probes_tell_the_truth():
    utils, device = flashinfer.utils, WORKSPACE.device
    assert utils.get_compute_capability(device) == divmod(rk.device_info().capability, 10)
    assert utils.get_device_sm_count(device) == rk.device_info().multiprocessors
    assert utils.is_sm90a_supported(device) == (rk.device_info().capability == 90)


def test_vllms_tuning_at_startup(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuner, counts = autotuner.AutoTuner.get(), get_hybrid_num_tokens_buckets(1100)
    assert counts == (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 1100)
    assert env.FLASHINFER_WORKSPACE_DIR.parent.name
    assert not tuner.load_configs(str(tmp_path / "of_flashinfer.json"))  # so vLLM does tune
    tuner.clear_cache()
    autotuner.set_autotune_process_group(None)
    with autotuner.autotune(tune_mode=True, skip_ops={"fp4_gemm"}):
        with autotuner.autotune(tuning_buckets=counts, round_up=True):
            assert tuner.is_tuning_mode
        assert tuner.is_tuning_mode
    assert not tuner.is_tuning_mode
    assert not tuner._dirty


def test_sglangs_tuning_at_startup(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuner = autotuner.AutoTuner.get()
    with autotuner.autotune(False, cuda_graph_profile_replays=2):
        with flashinfer.autotune_v2(mode="tune", cache_root=tmp_path, skip_ops=set()):
            assert tuner.is_tuning_mode
        with flashinfer.autotune_v2(mode="replay", strict_replay=True) as report:
            assert not tuner.is_tuning_mode
    assert not report.misses
    with pytest.raises(ValueError, match="mode is 'fast'"), flashinfer.autotune_v2("fast"):
        pass


def test_an_nvfp4_cache_is_written_and_read(rng):
    requests, factors = Requests(rng, PREFILLS), dict(k_scale=0.25, v_scale=0.5)
    values = requests.cache.nan_to_num()
    codes, scales = (values.new_zeros(*values.shape[:-1], n, dtype=torch.uint8) for n in (16, 2))
    k, v = (half.flatten(0, 1) for half in values.unbind(1))
    flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
        k, v, ints(np.arange(len(k))), codes, scales.view(torch.float8_e4m3fn), **factors
    )
    for half, factor in zip(values.unbind(1), factors.values(), strict=True):
        rounded = quant.dequantize(quant.quantize(host(half), rk.NVFP4, scale=factor))
        half.copy_(tensor(rounded, half.dtype))
    found = planned(requests).run(requests.q, codes, kv_cache_sf=scales, **factors)
    assert_close(found, host(planned(requests).run(requests.q, values)), rtol=0.02, atol=0.02)


def test_an_fp8_cache_with_a_scale_for_each_head_of_a_token(rng):
    requests = Requests(rng, PREFILLS)
    stored = quant.quantize(np.nan_to_num(host(requests.cache)), rk.FP8_ROW)
    codes, scales = tensor(stored.values.view("u1")).view(FP8), tensor(stored.scales[..., 0])
    values = tensor(quant.dequantize(stored), requests.q.dtype)
    found = planned(requests).run(requests.q, codes, kv_cache_sf=scales.unbind(1))
    assert_close(found, host(planned(requests).run(requests.q, values)), rtol=0.02, atol=0.02)
