"""The same calls to FlashInfer and to ours. Few variants are used, as its builds are slow."""

import numpy as np
import pytest
import torch

from rtkernels.compat import flashinfer as ours
from tests.compat.flashinfer.requests import Requests, offsets
from tests.compat.support import DEVICE, host, ints, normal, tensor

BF16 = dict(q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16)
DECODES = [(1, 700), (1, 1), (1, 16), (1, 2500)]
PREFILLS = [(130, 130), (1, 700), (7, 16), (70, 900)]


def workspace():
    return torch.zeros(2**27, dtype=torch.uint8, device=DEVICE)


def requests_of(rng, lengths):
    requests = Requests(rng, lengths, heads=(8, 2), dim=128, page_size=16)
    requests.cache.nan_to_num_()
    return requests


def norms(library, rng):
    weight = normal(rng, 4096)
    for prefix in "", "gemma_":
        x, residual = normal(rng, 2, 9, 4096)
        yield getattr(library, f"{prefix}rmsnorm")(x, weight, 0.1)
        getattr(library, f"{prefix}fused_add_rmsnorm")(x, residual, weight)
        yield from (x, residual)


def activations(library, rng):
    for name in "silu", "gelu", "gelu_tanh":
        yield getattr(library, f"{name}_and_mul")(normal(rng, 9, 2048, scale=2))


def ropes(library, rng):
    for name in "apply_rope", "apply_llama31_rope":
        for options in {}, dict(rotary_dim=64, interleave=True, rope_scale=2, rope_theta=5e4):
            ragged, positions = [offsets([4, 5]), ints([0, 900])], [ints(rng.integers(0, 999, 9))]
            for suffix, where in ("", ragged), ("_pos_ids", positions):
                q, k = normal(rng, 9, 8, 128), normal(rng, 9, 2, 128)
                yield from getattr(library, name + suffix)(q, k, *where, **options)
                getattr(library, f"{name}{suffix}_inplace")(q, k, *where, **options)
                yield from (q, k)
    for is_neox in True, False:
        q, k, table = normal(rng, 9, 1024), normal(rng, 9, 256), normal(rng, 999, 64).float()
        yield from library.apply_rope_with_cos_sin_cache(*positions, q, k, 128, table, is_neox)
        library.apply_rope_with_cos_sin_cache_inplace(*positions, q, k, 128, table, is_neox)
        yield from (q, k)


def paging(library, rng):
    requests = requests_of(rng, PREFILLS)
    (indptr, indices, last), tokens = requests.table, len(requests.q)
    seq_lens = library.get_seq_lens(indptr, last, 16)
    places = library.get_batch_indices_positions(requests.qo_indptr, seq_lens, tokens)
    yield from (seq_lens, *places)
    for layout, cache in (
        ("NHD", requests.cache),
        ("HND", requests.cache.transpose(2, 3).contiguous()),
    ):
        k, v = normal(rng, 2, tokens, 2, 128)
        library.append_paged_kv_cache(k, v, *places, cache, indices, indptr, last, layout)
        yield cache
    rows = [normal(rng, tokens, width) for width in (512, 64)]
    caches = [normal(rng, len(cache), 16, width) for width in (512, 64)]
    library.append_paged_mla_kv_cache(*rows, *places, *caches, indices, indptr, last)
    yield from caches


def packing(library, rng):
    bits = tensor(rng.random(999) < 0.5)
    for order in "big", "little":
        yield library.packbits(bits, order)
        yield from library.segment_packbits(bits, offsets([3, 900, 96]), order)


def single_decodes(library, rng):
    requests = requests_of(rng, [(1, 700)])
    for options in (
        dict(q_scale=0.5, k_scale=3.0, v_scale=2.0),
        dict(pos_encoding_mode="ROPE_LLAMA", rope_scale=2.0, rope_theta=5e4),
        dict(pos_encoding_mode="ALIBI", window_left=99, logits_soft_cap=30.0),
    ):
        arrays = requests.q[0], requests.k, requests.v
        yield from library.single_decode_with_kv_cache(*arrays, return_lse=True, **options)


def decodes(library, rng):
    requests = requests_of(rng, DECODES)
    wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
        workspace(), "HND", use_tensor_cores=True, backend="fa2"
    )
    wrapper.plan(*requests.table, *requests.sizes, sm_scale=0.1, **BF16)
    cache = requests.cache.transpose(2, 3).contiguous()
    yield from wrapper.run(requests.q, cache, return_lse=True)
    yield wrapper.run(requests.q, tuple(cache.unbind(1)), v_scale=2.0)


def single_prefills(library, rng):
    requests, mask = requests_of(rng, [(70, 203)]), tensor(rng.random((70, 203)) < 0.5)
    packed = library.packbits(mask.flatten(), "little")
    for options in {}, dict(causal=True), dict(custom_mask=mask), dict(packed_custom_mask=packed):
        arrays = requests.q, requests.k, requests.v
        yield from library.single_prefill_with_kv_cache_return_lse(
            *arrays, backend="fa2", **options
        )


def prefills(library, rng):
    requests = requests_of(rng, PREFILLS)
    mask = tensor(rng.random(np.dot(requests.queries, requests.keys)) < 0.7)
    for backend, options in (
        ("fa2", {}),
        ("fa3", dict(causal=True)),
        ("fa2", dict(custom_mask=mask)),
    ):
        paged = library.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend=backend)
        paged.plan(requests.qo_indptr, *requests.table, *requests.sizes, **options, **BF16)
        yield from paged.run_return_lse(requests.q, requests.cache)
        ragged = library.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend=backend)
        ragged.plan(requests.qo_indptr, requests.kv_indptr, *requests.sizes[:3], **options, **BF16)
        yield from ragged.run_return_lse(requests.q, requests.k, requests.v)


def several_items(library, rng):
    requests = requests_of(rng, [(40, 40)])
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend="fa2")
    wrapper.plan(
        *(requests.qo_indptr, *requests.table, *requests.sizes),
        causal=True,
        prefix_len_ptr=tensor([19], torch.uint32),
        token_pos_in_items_ptr=tensor([*range(12), *range(8), 0], torch.uint16),
        token_pos_in_items_len=21,
        max_item_len_ptr=tensor([11], torch.uint16),
        **BF16,
    )
    yield from wrapper.run_return_lse(requests.q, requests.cache)


def cascades(library, rng):
    v, s = normal(rng, 9, 3, 8, 128), normal(rng, 9, 3, 8, dtype=torch.float32, scale=3)
    yield from library.merge_states(v, s)
    parts = [x[:, i].contiguous() for i in (0, 1) for x in (v, s)]
    yield from library.merge_state(*parts)
    library.merge_state_in_place(*parts, mask=tensor(rng.random(9) < 0.5))
    yield from parts[:2]

    own, prefix = requests_of(rng, PREFILLS), requests_of(rng, [(208, 512)])
    indptr, indices, last = own.table
    levels = (
        (prefix.qo_indptr, *prefix.table),
        (own.qo_indptr, indptr, indices + len(prefix.cache), last),
    )
    wrapper = library.MultiLevelCascadeAttentionWrapper(2, workspace())
    wrapper.plan(*map(list, zip(*levels, strict=True)), *own.sizes, causal=True, **BF16)
    yield wrapper.run(own.q, torch.cat([prefix.cache, own.cache]))


def sparse_blocks(library, rng):
    requests = requests_of(rng, [(48, 128)])
    pattern = offsets([2, 1, 3]), ints([0, 5, 7, 1, 2, 6]), 48, 128, 16, 16, *requests.sizes[:3]
    for options in {}, dict(causal=True), dict(mask=tensor(rng.random((6, 16, 16)) < 0.7)):
        wrapper = library.BlockSparseAttentionWrapper(workspace(), backend="fa2")
        wrapper.plan(*pattern, o_data_type=torch.bfloat16, **options, **BF16)
        yield from wrapper.run(requests.q, requests.k, requests.v, return_lse=True)


def latent_attention(library, rng):
    requests = requests_of(rng, [(1, 700), (3, 16), (2, 2500)])
    queries = [normal(rng, 6, 16, width) for width in (512, 64)]
    caches = [normal(rng, len(requests.cache), 16, width) for width in (512, 64)]
    wrapper = library.BatchMLAPagedAttentionWrapper(workspace(), backend="fa3")
    for causal in False, True:
        arrays = requests.qo_indptr, *requests.table[:2], ints(requests.keys)
        wrapper.plan(*arrays, 16, 512, 64, 16, causal, 192**-0.5, **BF16)
        yield from wrapper.run(*queries, *caches, return_lse=True)


def filters(library, rng):
    logits = normal(rng, 4, 32000, dtype=torch.float32, scale=3)
    yield from (library.softmax(logits), library.softmax(logits, tensor([0.5, 1, 2, 4]).float()))
    probs = logits.softmax(-1)
    for top_k, top_p in (50, 0.5), (ints([1, 7, 999, 32000]), tensor([0.1, 0.3, 0.5, 0.7]).float()):
        yield library.top_k_mask_logits(logits, top_k)
        yield library.top_k_renorm_probs(probs, top_k)
        yield library.top_p_renorm_probs(probs, top_p)


# With the error allowed: relative, and absolute.
CASES = {
    norms: (2**-6, 1e-6),
    activations: (2**-7, 1e-3),
    ropes: (2**-7, 2e-3),
    paging: (0, 0),
    packing: (0, 0),
    single_decodes: (2**-7, 0.01),
    decodes: (2**-7, 0.01),
    single_prefills: (2**-7, 0.01),
    prefills: (2**-7, 0.01),
    several_items: (2**-7, 0.01),
    cascades: (2**-7, 0.01),
    sparse_blocks: (2**-7, 0.01),
    latent_attention: (2**-7, 0.01),
    filters: (1e-4, 1e-12),
}


@pytest.mark.gpu
@pytest.mark.parametrize("calls", CASES)
def test_results_agree(calls):
    theirs = pytest.importorskip("flashinfer")
    assert theirs is not ours
    results = (calls(library, np.random.default_rng(0)) for library in (ours, theirs))
    for i, (found, expected) in enumerate(zip(*results, strict=True)):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(
            host(found), host(expected), *CASES[calls], err_msg=f"result {i}", strict=True
        )
