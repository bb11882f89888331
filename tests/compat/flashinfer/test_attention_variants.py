"""Merging, shared prefixes, latent attention and sparse attention."""

import numpy as np
import pytest
import torch

from rtkernels.compat import flashinfer
from tests.compat.flashinfer.requests import (
    WORKSPACE,
    Requests,
    assert_attention,
    joined,
    offsets,
    rotated,
)
from tests.compat.support import assert_close, host, ints, normal, tensor
from tests.reference import attention as reference


def test_merging(rng):
    v, s = normal(rng, 4, 2, 6, 32), normal(rng, 4, 2, 6, dtype=torch.float32, scale=3)
    out, lse = reference.merge_states(host(v).swapaxes(0, 1), host(s).swapaxes(0, 1) * np.log(2))
    parts, kept = (v[:, 0].clone(), s[:, 0].clone(), v[:, 1], s[:, 1]), [False, True, True, False]
    for merged in flashinfer.merge_states(v, s), flashinfer.merge_state(*parts):
        assert_close(merged[0], out, atol=1e-5)
        assert_close(merged[1], lse / np.log(2), atol=1e-5)
    flashinfer.merge_state_in_place(*parts, mask=tensor(kept))
    for found, whole, before in zip(parts[:2], merged, (v, s), strict=True):
        assert torch.equal(found[1:3], whole[1:3])
        assert torch.equal(found[::3], before[::3, 0])


def after_prefix(requests, prefix, **options):
    k, v = host(prefix.k), host(prefix.v)
    return joined(
        reference.attention(q, np.concatenate([k, own_k]), np.concatenate([v, own_v]), **options)
        for q, own_k, own_v in requests.each()
    )


def test_levels(rng):
    prefix, own = Requests(rng, [(5, 10)]), Requests(rng, [(2, 9), (3, 3)])
    indptr, indices, last = own.table
    levels = (
        (prefix.qo_indptr, *prefix.table),
        (own.qo_indptr, indptr, indices + len(prefix.cache), last),
    )
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, WORKSPACE)
    wrapper.plan(*zip(*levels, strict=True), *own.sizes, causal=True, sm_scale=0.3)
    out = wrapper.run(own.q, torch.cat([prefix.cache, own.cache]))
    assert_attention(out, after_prefix(own, prefix, causal=True, scale=0.3))


def test_decodes_after_a_dense_prefix(rng):
    prefix, own = Requests(rng, [(0, 10)]), Requests(rng, [(1, 9), (1, 3)])
    wrapper = flashinfer.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(WORKSPACE)
    wrapper.begin_forward(*own.table, *own.sizes)
    assert_attention(
        wrapper.forward(own.q, prefix.k, prefix.v, own.cache), after_prefix(own, prefix)
    )


def test_prefills_after_a_dense_prefix(rng):
    prefix, own = Requests(rng, [(0, 10)]), Requests(rng, [(2, 9), (3, 3)])
    wrapper = flashinfer.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(WORKSPACE)
    wrapper.begin_forward(own.qo_indptr, *own.table, *own.sizes)
    out = wrapper.forward(own.q, prefix.k, prefix.v, own.cache, causal=True, sm_scale=0.3)
    assert_attention(out, after_prefix(own, prefix, causal=True, scale=0.3))


class Latents(Requests):
    """The values are the latents, and the keys their rotary parts."""

    def __init__(self, rng, lengths):
        super().__init__(rng, lengths, heads=(4, 1))
        self.q_nope = normal(rng, *self.q.shape)
        self.arrays = self.q_nope, self.q, self.cache[:, 1, :, 0], self.cache[:, 0, :, 0]

    def expected(self, turn=lambda x, end: x, **options):
        def attend(q_nope, q_pe, pe, latent):
            q = np.concatenate([host(q_nope), turn(q_pe, len(pe))], -1)
            k = np.concatenate([latent, turn(pe, len(pe))], -1)
            return reference.attention(q, k, latent, **options)

        requests = zip(self.q_nope.split(self.queries), self.each(), strict=True)
        return joined(attend(q_nope, *rest) for q_nope, rest in requests)


@pytest.mark.parametrize("causal", [False, True])
def test_latent_attention(rng, causal):
    batch = Latents(rng, [(2, 9), (1, 30)])
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(WORKSPACE)
    arrays = batch.qo_indptr, *batch.table[:2], ints(batch.keys)
    wrapper.plan(*arrays, 4, 32, 32, 4, causal, 0.1, torch.bfloat16, torch.bfloat16)
    results = wrapper.run(*batch.arrays, return_lse=True)
    assert_attention(results, batch.expected(scale=0.1, causal=causal))


def test_latent_attention_planned_as_sglang_does_for_a_replay(rng):
    batch = Latents(rng, [(2, 9), (1, 30)])
    arrays = batch.qo_indptr, *batch.table[:2], ints(batch.keys)
    buffers = [torch.zeros_like(x) for x in arrays]
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(WORKSPACE, True, *buffers)
    wrapper.plan(*buffers, 4, 32, 32, 4, False, 1.0, torch.bfloat16, torch.bfloat16)
    wrapper._causal, wrapper._page_size, wrapper._sm_scale = True, 4, 0.1
    wrapper._kv_indices_buf.copy_(arrays[2])
    on_host = (arrays[i].cpu() for i in (0, 1, 3))
    wrapper._cached_module.plan(*[wrapper._float_workspace_buffer] * 3, *on_host, 4, 32, True)
    assert all(map(torch.equal, buffers, arrays))
    assert_attention(wrapper.run(*batch.arrays), batch.expected(scale=0.1, causal=True))


def test_latent_attention_without_a_plan(rng):
    batch = Latents(rng, [(1, 9), (1, 30)])
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(WORKSPACE, backend="cutlass")
    out = wrapper.run(*batch.arrays, kv_len=ints(batch.keys), page_table=batch.dense_table())
    assert_attention(out, batch.expected(scale=192**-0.5))


def test_latent_decode_rotates(rng):
    batch = Latents(rng, [(1, 9), (1, 30)])
    wrapper = flashinfer.BatchDecodeMlaWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(*batch.table, 4, 32, 4, 0.1, window_left=20, rope_theta=100)
    expected = batch.expected(
        lambda x, end: rotated(x, end, 100, interleaved=True), scale=0.2, window=(20, 0)
    )
    assert_attention(wrapper.run_return_lse(*batch.arrays, k_scale=2.0), expected)


@pytest.mark.parametrize("refinement", [None, "mask", "packed_mask"])
def test_blocks(rng, refinement):
    requests, rows = Requests(rng, [(7, 20)]), [[4, 0], [], [1, 2, 3], [3]]
    within = rng.random((6, 2, 4)) < (0.6 if refinement else 1)
    seen, blocks = np.zeros((4, 2, 5, 4), bool), iter(within)
    for row, columns in enumerate(rows):
        for column in columns:
            seen[row, :, column] = next(blocks)
    bits = [np.packbits(seen[i][: 7 - 2 * i, row], bitorder="little") for i, row in enumerate(rows)]
    options = {"mask": tensor(within), "packed_mask": tensor(np.concatenate(bits))}
    wrapper = flashinfer.BlockSparseAttentionWrapper(WORKSPACE)
    pattern = offsets(map(len, rows)), ints([column for row in rows for column in row]), 7, 20, 2, 4
    options = {refinement: options[refinement]} if refinement else {}
    wrapper.plan(*pattern, *requests.sizes[:3], o_data_type="bfloat16", **options)
    results = wrapper.run(requests.q, requests.k, requests.v, return_lse=True)
    assert_attention(results, requests.expected(masks=[seen.reshape(8, 20)[:7]]))
    with pytest.raises(ValueError, match="indices has 4; N holds 4 blocks"):
        wrapper.plan(*pattern[:3], 16, 2, 4, *requests.sizes[:3])


def test_blocks_of_any_sizes(rng):
    requests, kept = Requests(rng, [(7, 20)]), rng.random((2, 2, 3)) < 0.7
    rows, columns = [[3, 4], [6, 1]], [[5, 5, 10], [1, 17, 2]]
    seen = [own.repeat(r, 0).repeat(c, 1) for own, r, c in zip(kept, rows, columns, strict=True)]
    wrapper = flashinfer.VariableBlockSparseAttentionWrapper(WORKSPACE)
    pattern = tensor(kept), ints(rows), ints(columns), *requests.sizes[:3]
    wrapper.plan(*pattern, sm_scale=0.3)
    by_head = (x.transpose(0, 1).contiguous() for x in (requests.q, requests.k, requests.v))
    results = tuple(x.transpose(0, 1) for x in wrapper.run(*by_head, return_lse=True))
    assert_attention(results, requests.expected(masks=[np.repeat(seen, 3, 0)], scale=0.3))
    with pytest.raises(ValueError, match="does not take causal"):
        wrapper.plan(*pattern, causal=True)
