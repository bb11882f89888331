"""Multimodal rope, against transformers' own in float32."""

import pytest
import torch
import transformers
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

import rtkernels as rk
from tests.support import assert_close, device

TOKENS, HEADS, KV_HEADS, HEAD_DIM, THETA = 11, 4, 2, 64, 1e6
ATOL = 1e-4  # transformers' angles are float32


def config_of(kind, sections):
    parameters = dict(rope_type="default", rope_theta=THETA, mrope_section=sections)
    sizes = dict(hidden_size=HEADS * HEAD_DIM, num_attention_heads=HEADS, head_dim=HEAD_DIM)
    return kind(**sizes, num_key_value_heads=KV_HEADS, rope_parameters=parameters)


def rotated(model, embedding, q, k, positions):
    cos, sin = embedding(q, torch.from_numpy(positions)[:, None])
    return [
        x[0].detach().numpy() for x in model.apply_rotary_pos_emb(q[None], k[None], cos, sin, 2)
    ]


@pytest.fixture
def inputs(rng):
    qkv = rng.standard_normal((TOKENS, HEADS + 2 * KV_HEADS, HEAD_DIM), "float32")
    inv_freq = device(rk.rope_frequencies(HEAD_DIM, theta=THETA))
    return torch.from_numpy(qkv), rng.integers(100, size=(3, TOKENS)), inv_freq


def test_qwen2_vl(inputs):
    (qkv, positions, inv_freq), sections = inputs, [8, 12, 12]
    q, k, _ = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    embedding = qwen2_vl.Qwen2VLRotaryEmbedding(config_of(transformers.Qwen2VLTextConfig, sections))
    arrays = device(q.numpy()), device(k.numpy()), device(positions)
    results = rk.rope(*arrays, inv_freq=inv_freq, sections=sections)
    for result, expected in zip(
        results, rotated(qwen2_vl, embedding, q, k, positions), strict=True
    ):
        assert_close(result, expected, atol=ATOL)


def test_qwen3_vl_with_its_norms(rng, inputs):
    (qkv, positions, inv_freq), sections = inputs, [12, 10, 10]
    config = config_of(transformers.Qwen3VLTextConfig, sections)
    weights = rng.standard_normal((2, HEAD_DIM), "float32")
    q, k, _ = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    norms = [qwen3_vl.Qwen3VLTextRMSNorm(HEAD_DIM) for _ in weights]
    for norm, weight in zip(norms, weights, strict=True):
        norm.weight.data = torch.from_numpy(weight)
    embedding = qwen3_vl.Qwen3VLTextRotaryEmbedding(config)
    expected = rotated(qwen3_vl, embedding, norms[0](q), norms[1](k), positions)
    *results, _ = rk.qk_norm_rope(
        *(device(qkv.numpy()), device(positions)),
        **dict(kv_heads=KV_HEADS, q_weight=device(weights[0]), k_weight=device(weights[1])),
        **dict(inv_freq=inv_freq, sections=sections, interleaved_sections=True),
    )
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, atol=ATOL)
