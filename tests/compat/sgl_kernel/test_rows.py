"""Norms, activations, rope, caches, attention and convolution."""

import numpy as np
import pytest
import torch

from rtkernels.compat import sgl_kernel
from rtkernels.compat.sgl_kernel import musa
from tests.compat.sgl_kernel.operands import FP8, filled, floats, raw
from tests.compat.support import assert_close, host, ints, normal, tensor
from tests.reference import activation, attention, convolution, norm, quant, rope

HEAD = 32
TABLE = rope.cos_sin_table(np.arange(20), 0.5 ** np.arange(8))


@pytest.mark.parametrize(
    ("plain", "fused", "offset"),
    [("rmsnorm", "fused_add_rmsnorm", 0), ("gemma_rmsnorm", "gemma_fused_add_rmsnorm", 1)],
)
def test_norms(rng, plain, fused, offset):
    x, residual, weight = normal(rng, 3, 64), normal(rng, 3, 64), normal(rng, 64)
    total, options = host(x) + host(residual), dict(eps=0.1, weight_offset=offset)
    y = getattr(sgl_kernel, plain)(x, weight, 0.1)
    assert_close(y, norm.rmsnorm(host(x), host(weight), **options))
    assert getattr(sgl_kernel, fused)(x, residual, weight, 0.1) is None
    assert_close(residual, total)
    assert_close(x, norm.rmsnorm(total, host(weight), **options), rtol=0.01)


@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
def test_gated_activations(rng, name):
    x, out = normal(rng, 3, 128), normal(rng, 3, 64)
    assert getattr(sgl_kernel, name)(x, out) is out
    assert_close(out, activation.gated_activation(host(x), activation=name[: -len("_and_mul")]))


def test_gelu_quick(rng):
    x = normal(rng, 3, 64)
    assert_close(sgl_kernel.gelu_quick(x), host(x) / (1 + np.exp(-1.702 * host(x))))


@pytest.mark.parametrize("accurate", [True, False])
def test_fused_mul_add(rng, accurate):
    x, bias = normal(rng, 3, 64), normal(rng, 3, 64)
    expected = host(x) * 0.3 + host(bias)
    y = musa.musa_fused_mul_add(x, bias, 0.3, accurate)
    assert (y is bias) != accurate
    assert_close(y, expected)


def rotated(x, rows, is_neox):
    heads = host(x).reshape(len(x), -1, HEAD)
    return rope.rope(heads, TABLE[rows], interleaved=not is_neox).reshape(x.shape)


@pytest.mark.parametrize(("is_neox", "stores"), [(True, False), (False, True)])
def test_rope(rng, is_neox, stores):
    q, k, v = normal(rng, 3, 8 * HEAD).split([4 * HEAD, 2 * HEAD, 2 * HEAD], 1)
    buffers, positions, slots = normal(rng, 2, 6, 2 * HEAD), [5, 0, 19], [4, 0, 2]
    new_q, new_k = (rotated(x, positions, is_neox) for x in (q, k))
    new_buffers, store = host(buffers), None
    if stores:
        store = sgl_kernel.FusedSetKVBufferArg(v, *buffers, None, None, tensor(slots))
        new_buffers[:, slots] = new_k, host(v)
    sgl_kernel.apply_rope_with_cos_sin_cache_inplace(
        tensor(positions), q, k, HEAD, floats(TABLE), is_neox, store
    )
    for actual, expected in [(q, new_q), (k, new_k), (buffers, new_buffers)]:
        assert_close(actual, expected)


def test_rope_takes_no_scales_for_the_cache(rng):
    x = normal(rng, 1, HEAD)
    store = sgl_kernel.FusedSetKVBufferArg(x, x, x, 2.0, None, tensor([0]))
    with pytest.raises(ValueError, match="k_scale and v_scale"):
        sgl_kernel.apply_rope_with_cos_sin_cache_inplace(x, x, x, HEAD, x, True, store)


@pytest.mark.parametrize("offsets", [None, [10, 0, 10]])
def test_musa_rope(rng, offsets):
    q, k = normal(rng, 3, 6, HEAD).split([4, 2], 1)
    positions = np.array([5, 0, 9])
    expected = [rotated(x, positions + (offsets or 0), True) for x in (q, k)]
    arguments = tensor(positions), q, k, HEAD, floats(TABLE), True
    if offsets:
        musa.musa_batched_rotary_embedding_contiguous(*arguments, 16, tensor(offsets))
    else:
        musa.musa_rotary_embedding_contiguous(*arguments)
    assert_close(q, expected[0])
    assert_close(k, expected[1])


def test_downcast_fp8(rng):
    tokens, caches = normal(rng, 2, 3, 2, HEAD), filled(2, 8, 2, HEAD, dtype=FP8)
    scales, expected = floats([[0.5], [2.0**-8]]), raw(caches)
    expected[:, [7, 1, 3]] = quant.encode(
        host(tokens) / host(scales)[..., None, None], "e4m3"
    ).view(np.uint8)
    sgl_kernel.downcast_fp8(*tokens, *caches, *scales, tensor([3, 0, 1]), 2, 1)
    np.testing.assert_array_equal(raw(caches), expected)


def test_set_kv_buffer(rng):
    tokens, caches = normal(rng, 2, 3, 2, HEAD), normal(rng, 2, 8, 2, HEAD)
    expected = host(caches)
    expected[:, [7, 1, 3]] = host(tokens)
    sgl_kernel.set_kv_buffer_kernel(*caches, tensor([7, 1, 3]), *tokens)
    assert_close(caches, expected, rtol=0)


def test_concat_mla_k(rng):
    k, nope, pe = normal(rng, 2, 4, 192), normal(rng, 2, 4, 256)[..., :128], normal(rng, 2, 1, 64)
    sgl_kernel.concat_mla_k(k, nope, pe)
    assert_close(k, np.concatenate([host(nope), host(pe).repeat(4, 1)], -1), rtol=0)


@pytest.mark.parametrize(("name", "unit"), [("merge_state", np.log(2)), ("merge_state_v2", 1)])
def test_merging(rng, name, unit):
    v, s = normal(rng, 2, 3, 2, HEAD), normal(rng, 2, 3, 2, dtype=torch.float32)
    s[1, 0] = -np.inf
    expected, lse = attention.merge_states(host(v), host(s) * unit)[:2]
    if name == "merge_state_v2":
        s[1, 0] = np.inf
    given = normal(rng, 3, 2, HEAD)
    for out in (None, given):
        merged, s_merged = getattr(sgl_kernel, name)(v[0], s[0], v[1], s[1], out)
        assert_close(merged, expected, atol=1e-5)
        assert_close(s_merged, lse / unit, atol=1e-5)
    assert merged is given


def test_mla_decode(rng):
    q, cache = normal(rng, 2, 4, 576), normal(rng, 4, 16, 576)
    table, lengths = [[2, 0], [3, 1]], [20, 3]
    workspace = filled(sgl_kernel.cutlass_mla_get_workspace_size(32, 2), dtype=torch.uint8)
    assert workspace.numel() == 0
    out = sgl_kernel.cutlass_mla_decode(
        q[..., :512], q[..., 512:], cache, ints(lengths), ints(table), workspace, 0.05
    )
    for request, (pages, length) in enumerate(zip(table, lengths, strict=True)):
        keys = host(cache)[pages].reshape(-1, 1, 576)[:length]
        expected = attention.attention(host(q)[[request]], keys, keys[..., :512], scale=0.05)[0]
        assert_close(out[request], expected[0], atol=0.01)


def test_lightning_attention_decode(rng):
    q, k, v, output = normal(rng, 4, 2, 3, 1, HEAD)
    past, new = normal(rng, 2, 2, 3, HEAD, HEAD, dtype=torch.float32)
    slope, before = floats(rng.random((3, 1, 1))), host(past)
    sgl_kernel.lightning_attention_decode(q, k, v, past, slope, output, new)
    expected = np.exp(-host(slope)) * before + host(k.mT) * host(v)
    assert_close(new, expected, atol=1e-5)
    assert_close(output, host(q) @ expected, atol=1e-4)
    assert_close(past, before, rtol=0)


def convolved(x, weight, bias, history, silu=True):
    """For `[channels, tokens]`: the result and the latest inputs."""
    options = dict(bias=host(bias), activation="silu" if silu else None)
    y = convolution.causal_conv1d(x.T, host(weight), history.T, **options)
    return y.T, np.hstack([history, x])[:, -history.shape[1] :]


def test_convolution_of_packed_requests(rng):
    x, states = normal(rng, 16, 10), normal(rng, 5, 16, 3)
    weight, bias = normal(rng, 16, 4), normal(rng, 16)
    y, after = host(x), host(states)
    y[:, :5], after[2] = convolved(y[:, :5], weight, bias, after[2])
    y[:, 8:], after[0] = convolved(y[:, 8:], weight, bias, 0 * after[0])
    requests = ints([0, 5, 8, 10]), ints([2, 4, 0]), tensor([True, True, False])
    sgl_kernel.causal_conv1d_fwd(x, weight, bias, states, *requests, True, 4)
    assert_close(x, y, atol=1e-5)
    assert_close(states, after, rtol=0)


@pytest.mark.parametrize("has_states", [False, True])
def test_convolution_of_a_batch_starts_from_zeros(rng, has_states):
    x, weight, bias = normal(rng, 2, 16, 10), normal(rng, 16, 4), normal(rng, 16)
    y, after = zip(*(convolved(r, weight, bias, np.zeros((16, 3))) for r in host(x)), strict=True)
    states = normal(rng, 2, 16, 3) if has_states else None
    sgl_kernel.causal_conv1d_fwd(x, weight, bias, states, None, None, None, True, -1)
    assert_close(x, y, atol=1e-5)
    if has_states:
        assert_close(states, after, rtol=0)


@pytest.mark.parametrize("seen", [None, 9])
def test_convolution_update(rng, seen):
    x, states = normal(rng, 2, 16, 2), normal(rng, 3, 16, 5)
    weight, bias = normal(rng, 16, 4), normal(rng, 16)
    y, after = host(x), host(states)
    y[1], latest = convolved(y[1], weight, bias, np.roll(after[2], -(seen or 0), 1), silu=False)
    after[2] = np.roll(latest, seen + 2, 1) if seen else latest
    ring = seen and ints([0, seen])
    sgl_kernel.causal_conv1d_update(x, states, weight, bias, False, ring, ints([-1, 2]), -1)
    assert_close(x, y, atol=1e-5)
    assert_close(states, after, rtol=0)
