"""flash-attn's calls, and sgl-kernel's forms of them."""

import numpy as np
import pytest
import torch

from rtkernels.compat import flash_attn
from rtkernels.compat.flash_attn import bert_padding
from rtkernels.compat.flash_attn.layers import rotary
from rtkernels.compat.sgl_kernel import flash_attn as sgl
from tests.compat.flashinfer.requests import HEADS, Requests, assert_attention, joined, rotated
from tests.compat.support import assert_close, host, ints, normal, tensor
from tests.reference import attention as reference
from tests.support import run_python

PREFILLS = [(5, 9), (2, 0), (3, 3)]


def tables(positions=32, dim=32):
    angles = np.arange(positions)[:, None] * 1e4 ** -np.arange(0, 1, 2 / dim)
    return [tensor(f(angles), torch.float32) for f in (np.cos, np.sin)]


def base_2(lse):
    return lse.mT / np.log(2)


def test_batches_with_slopes_for_each(rng):
    qkv, slopes = normal(rng, 2, 5, 3, 2, 32), tensor(rng.random((2, 2)), torch.float32)
    options = dict(window_size=(2, 1), softcap=3.0, alibi_slopes=slopes)
    y, lse, _ = flash_attn.flash_attn_qkvpacked_func(qkv, **options, return_attn_probs=True)
    expected = joined(
        reference.attention(*x.swapaxes(0, 1), window=(2, 1), softcap=3.0, alibi_slopes=own)
        for x, own in zip(host(qkv), host(slopes), strict=True)
    )
    assert_attention((y, base_2(lse)), expected)
    assert torch.equal(
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options), y
    )


@pytest.mark.parametrize("is_paged", [False, True])
def test_packed_requests(rng, is_paged):
    r = Requests(rng, PREFILLS)
    keys, table = (r.cache.unbind(1), r.dense_table()) if is_paged else ((r.k, r.v), None)
    y, lse, _ = flash_attn.flash_attn_varlen_func(
        *(r.q, *keys, r.qo_indptr, r.kv_indptr, 5, 9),
        **dict(causal=True, return_attn_probs=True, block_table=table),
    )
    assert (lse[:, 5:7] == np.inf).all()
    lse[:, 5:7] *= -1
    assert_attention((y, base_2(lse)), r.expected(causal=True))


@pytest.mark.parametrize("library", [flash_attn, sgl])
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, True), (3, False)])
def test_new_keys_are_rotated_and_appended(rng, library, queries, causal):
    q, (k, v) = normal(rng, 2, queries, HEADS, 32), normal(rng, 2, 2, queries, 2, 32)
    caches, lengths, rows, padding = normal(rng, 2, 3, 16, 2, 32), [9, 2], [2, 0], [4, 0]
    expected_caches, expected = host(caches), []
    for i, (row, start) in enumerate(zip(rows, lengths, strict=True)):
        end = start + queries
        expected_caches[:, row, start:end] = rotated(host(k[i]), end), host(v[i])
        own = host(q[i])
        own = (
            rotated(own, end)
            if causal
            else np.concatenate([rotated(x[None], start + 1) for x in own])
        )
        expected.append(
            reference.attention(own, *expected_caches[:, row, padding[i] : end], causal=causal)
        )
    y = library.flash_attn_with_kvcache(
        *(q, caches[0], caches[1], k, v),
        **dict(zip(["rotary_cos", "rotary_sin"], tables(), strict=True)),
        **dict(
            cache_seqlens=ints(lengths), cache_batch_idx=ints(rows), cache_leftpad=ints(padding)
        ),
        **dict(causal=causal, rotary_interleaved=False),
    )
    assert_close(caches, expected_caches, atol=1e-5)
    assert_attention(y, joined(expected))


def test_sglangs_step_over_an_fp8_cache(rng):
    r, scale = Requests(rng, PREFILLS), tensor(2.0, torch.float32).expand(3, 2)
    r.k, r.v = (2 * x.to(torch.float8_e4m3fn).float() for x in (r.k, r.v))
    y, lse = sgl.flash_attn_with_kvcache(
        *(r.q, *r.cache.to(torch.float8_e4m3fn).unbind(1)),
        **dict(cache_seqlens=ints(r.keys), page_table=r.dense_table(), cu_seqlens_q=r.qo_indptr),
        **dict(cu_seqlens_k_new=r.kv_indptr, max_seqlen_q=5, k_descale=scale, v_descale=scale),
        **dict(causal=True, attention_chunk=4, return_softmax_lse=True),
    )
    chunks = [
        np.arange(keys - queries, keys)[:, None] // 4 == np.arange(keys) // 4
        for queries, keys in PREFILLS
    ]
    assert_attention((y, base_2(lse)), r.expected(causal=True, masks=chunks))


def test_the_ends_of_requests_may_be_unused(rng):
    r, used = Requests(rng, [(5, 9), (3, 4)]), [(2, 6), (3, 3)]
    y = sgl.flash_attn_varlen_func(
        r.q, r.k, r.v, r.qo_indptr, r.kv_indptr, 5, 9, *ints(used).T, causal=True
    )
    parts = zip(r.each(), used, strict=True)
    expected = [
        reference.attention(q[:m], k[:n], v[:n], causal=True) for (q, k, v), (m, n) in parts
    ]
    assert_attention(y[[0, 1, 5, 6, 7]], joined(expected))
    assert not y[2:5].any()


def test_qv_meets_the_values(rng):
    q, cache = normal(rng, 2, 1, 4, 96), normal(rng, 2, 7, 2, 96)
    y = sgl.flash_attn_with_kvcache(q[..., 64:], cache[..., 64:], cache[..., :64], qv=q[..., :64])
    parts = zip(host(q), host(cache), strict=True)
    assert_attention(y, joined(reference.attention(x, k, k[..., :64]) for x, k in parts))


def test_only_qv_needs_no_queries_or_keys(rng):
    qv, cache = normal(rng, 2, 1, 4, 64), normal(rng, 2, 7, 1, 64)
    y = sgl.flash_attn_with_kvcache(None, None, cache, qv=qv, only_qv=True)
    parts = zip(host(qv), host(cache), strict=True)
    assert_attention(y, joined(reference.attention(x, k, k) for x, k in parts))


def test_gradients_and_dropout_are_refused(rng):
    q = normal(rng, 1, 3, 2, 32)
    with pytest.raises(ValueError, match="take dropout_p"):
        flash_attn.flash_attn_func(q, q, q, 0.1)
    tracked = q.clone().requires_grad_()
    for call in (
        flash_attn.flash_attn_func,
        flash_attn.flash_attn_with_kvcache,
        rotary.apply_rotary_emb,
    ):
        with pytest.raises(ValueError, match="need a gradient"):
            call(tracked, q, q)
    with torch.no_grad():
        assert torch.equal(
            flash_attn.flash_attn_func(tracked, q, q), flash_attn.flash_attn_func(q, q, q)
        )


def test_sgl_kernel_refuses_only_the_backward_pass(rng):
    r = Requests(rng, PREFILLS)
    arguments = r.k, r.v, r.qo_indptr, r.kv_indptr, 5, 9
    expected = sgl.flash_attn_varlen_func(r.q, *arguments, causal=True)
    y = sgl.flash_attn_varlen_func(r.q.clone().requires_grad_(), *arguments, causal=True)
    assert torch.equal(y, expected)
    with pytest.raises(ValueError, match="take a backward pass"):
        y.sum().backward()


def test_padding_is_taken_off_and_put_back(rng):
    x, mask = normal(rng, 2, 4, 8), ints([[0, 1, 1, 1], [1, 1, 0, 0]])
    rows, indices, starts, longest, lengths = bert_padding.unpad_input(x, mask)
    assert (starts.tolist(), longest, lengths.tolist()) == ([0, 3, 5], 3, [3, 2])
    assert torch.equal(bert_padding.pad_input(rows, indices, 2, 4), x * mask[..., None])
    packed = bert_padding.unpad_input_for_concatenated_sequences(
        x, ints([[1, 2, 0, 0], [2, 0, 0, 0]])
    )
    assert (packed[1].tolist(), packed[2].tolist()) == ([0, 1, 2, 4, 5], [0, 1, 3, 5])


def test_rotary_embedding_in_place(rng):
    qkv, module = normal(rng, 2, 3, 3, 2, 32), rotary.RotaryEmbedding(32, device=ints(0).device)
    expected = host(qkv)
    for request in expected:
        request[:, 0], request[:, 1] = rotated(request[:, 0], 7), rotated(request[:, 1], 7)
    assert module(qkv, seqlen_offset=4) is qkv
    assert_close(qkv, expected, atol=0.02)


def test_rotary_of_packed_tokens_leaves_padding_alone(rng):
    x = normal(rng, 6, 2, 32)
    expected = np.concatenate([rotated(host(x[:2]), 9), rotated(host(x[2:5]), 3), host(x[5:])])
    assert_close(
        rotary.apply_rotary_emb(x, *tables(), False, True, ints([7, 0]), ints([0, 2, 5])),
        expected,
        atol=1e-5,
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_in_torch_has_a_gradient(rng, interleaved):
    x, angles = normal(rng, 1, 3, 2, 40, dtype=torch.float32).requires_grad_(), tables(3)
    order = np.arange(32).reshape(16, 2).T.ravel() if interleaved else np.arange(32)
    expected = host(x)
    expected[0][..., order] = rotated(expected[0][..., order], 3)
    y = rotary.apply_rotary_emb_torch(x, *angles, interleaved)
    assert_close(y, expected, atol=1e-5)
    assert_close(torch.autograd.grad(y.square().sum(), x)[0], 2 * host(x), atol=1e-5)


def test_a_window_may_be_a_tensor_on_the_host(rng):
    r = Requests(rng, [(5, 9)])
    with torch.compiler.set_stance("force_eager"):  # a graph cannot read the tensor
        y = flash_attn.flash_attn_func(
            r.q[None], r.k[None], r.v[None], window_size=torch.tensor([2, 1])
        )
    assert_attention(y, r.expected(window=(2, 1)))


def test_none_is_no_window(rng):
    r = Requests(rng, PREFILLS)
    y, lse = sgl.flash_attn_varlen_func(
        *(r.q, r.k, r.v, r.qo_indptr, r.kv_indptr),
        **dict(causal=True, window_size=(None, None), return_softmax_lse=True, ver=4),
    )
    assert_attention((y, base_2(lse)), r.expected(causal=True))


def test_transformers_generates_through_it():
    run_python("""
        from tests.compat.support import DEVICE
        from rtkernels import compat
        compat.install("flash_attn")
        import torch, transformers
        from transformers.utils import import_utils
        if DEVICE == "cpu":  # transformers wants a GPU for it
            import_utils.is_torch_cuda_available = lambda: True

        torch.manual_seed(0)
        config = dict(hidden_size=192, num_attention_heads=6, num_key_value_heads=2, vocab_size=64)
        config.update(intermediate_size=32, num_hidden_layers=1, initializer_range=0.1)
        model, reference = (
            transformers.AutoModelForCausalLM.from_config(
                transformers.LlamaConfig(**config, eos_token_id=None),
                attn_implementation=implementation,
                dtype=torch.bfloat16,
            ).to(DEVICE).eval()
            for implementation in ("flash_attention_2", "sdpa")
        )
        reference.load_state_dict(model.state_dict())
        ids = torch.randint(64, (2, 5), device=DEVICE)
        for padding in (0, 2):
            mask = (torch.arange(8) >= torch.tensor([[padding], [0]])).long().to(DEVICE)
            options = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
            text = model.generate(ids, attention_mask=mask[:, :5], pad_token_id=0, **options)
            expected = reference(text.sequences, attention_mask=mask).logits[:, 4:7].float()
            torch.testing.assert_close(torch.stack(text.logits, 1), expected, atol=0.15, rtol=0)
    """)
