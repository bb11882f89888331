"""`torch.ops.sgl_kernel` against the functions, and the functions of later releases."""

import numpy as np
import pytest
import torch

from rtkernels.compat import sgl_kernel
from rtkernels.compat.sgl_kernel import _torch_ops
from rtkernels.compat.sgl_kernel.scalar_type import ScalarType, scalar_types
from tests.compat.sgl_kernel.operands import FP8, assert_product, filled, floats
from tests.compat.sgl_kernel.test_packed import marlin_weight
from tests.compat.support import assert_close, compiled, host, ints, normal


@pytest.fixture(scope="module")
def ops():
    _torch_ops.register()
    return torch.ops.sgl_kernel


def test_a_compiled_layer_sees_what_the_ops_write(rng, ops):
    def layer(x, residual, weight):
        normed, half, scales = torch.empty_like(x), x.new_empty(3, 32), x.new_empty(3, 1).float()
        ops.fused_add_rmsnorm.default(x, residual, weight, 1e-6, False)
        ops.rmsnorm.default(normed, x, weight, 1e-6, False)
        ops.silu_and_mul.default(half, normed)
        codes = torch.empty_like(half, dtype=FP8)
        ops.sgl_per_token_quant_fp8.default(half, codes, scales)
        return ops.fp8_scaled_mm.default(codes, codes.T, scales, scales, x.dtype, None)

    x, residual, weight = normal(rng, 3, 64), normal(rng, 3, 64), normal(rng, 64)
    total = x + residual
    half = host(
        sgl_kernel.silu_and_mul(sgl_kernel.rmsnorm(sgl_kernel.rmsnorm(total, weight), weight))
    )
    expected = half @ half.T
    assert_close(compiled(layer)(x, residual, weight), expected, atol=0.1 * expected.max())
    assert torch.equal(residual, total)


def test_rope_into_a_cache(rng, ops):
    (q, k, v), table, positions = normal(rng, 3, 2, 2, 32), normal(rng, 4, 32).float(), ints([3, 1])
    q_rope, k_rope, (k_cache, v_cache) = q.clone(), k.clone(), normal(rng, 2, 4, 2, 32)
    rest = table, positions, False, False, 0, v, k_cache, v_cache, ints([2, 0])
    ops.apply_rope_pos_ids_cos_sin_cache(q, k, q_rope, k_rope, *rest)
    sgl_kernel.rotary_embedding(positions[None], q[None], k[None], 32, table)
    for found, expected in (q_rope, q), (k_rope, k), (k_cache[[2, 0]], k), (v_cache[[2, 0]], v):
        assert_close(found, expected, rtol=2**-7)


def test_sampling_takes_an_array_or_a_number(ops):
    probs, tokens = floats([[0.1, 0.6, 0.3]] * 2), filled(2)
    ops.top_k_top_p_sampling_from_probs(
        probs, tokens, None, None, 1.0, floats([1, 1]), 0, True, None
    )
    kept = torch.empty_like(probs)
    ops.top_k_renorm_probs(probs, kept, ints([1, 2]), 0)
    assert tokens.tolist() == [1, 1]
    assert_close(kept, [[0, 1, 0], [0, 2 / 3, 1 / 3]])


def test_fp4_into_buffers_of_words(rng, ops):
    x, scale, mask = normal(rng, 2, 3, 64), floats([64, 32]), ints([3, 3])
    codes, words = filled(6, 32, dtype=torch.uint8), filled(256, 1)
    ops.silu_and_mul_scaled_fp4_experts_quant(codes, words, x.view(6, 64), scale, mask, False)
    own_codes, own_words = filled(3, 32, dtype=torch.uint8), filled(128, 1)
    ops.scaled_fp4_quant(own_codes, x[1], own_words, scale[1])
    assert torch.equal(codes[3:], own_codes)
    assert torch.equal(words[128:140:4], own_words[:12:4])


def test_marlin_products_by_block(rng, ops):
    values, *parts = zip(*(marlin_weight(rng, "awq", 4, 64) for _ in range(2)), strict=True)
    words, scales, zeros, _, _ = map(torch.stack, parts)
    x, ids, weights = (
        normal(rng, 2, 64, dtype=torch.half),
        [[1, 0], [-1, 1]],
        floats([[1, 2], [3, 4]]),
    )
    order = filled(32), filled(4), filled(1)
    ops.moe_align_block_size(ints(ids), 3, 8, *order, filled(4), False)
    rest = scalar_types.uint4.id, 2, 64, 64, True, False, True, False
    y = ops.moe_wna16_marlin_gemm(
        x, None, words, scales, zeros, None, None, x, *order, weights, 8, 2, True, True, *rest
    )
    products = np.einsum("tk,ekn->ten", host(x), values)
    expected = [products[0, 1], 2 * products[0, 0], np.zeros(64), 4 * products[1, 1]]
    assert_product(y, np.array(expected), torch.half)
    y = ops.gptq_marlin_gemm(x, None, words[1], scales[1], None, zeros[1], None, None, x, *rest)
    assert_product(y, products[:, 1], torch.half)


def test_types_have_the_originals_ids():
    assert scalar_types.uint4b8.id == 4 << 8 | 8 << 17 | 1 << 50
    assert ScalarType.from_id(scalar_types.float8_e4m3fn.id).max() == 448
    assert scalar_types.float16.max() == 65504


def test_routers_of_later_releases(rng):
    logits, bias = normal(rng, 3, 16), floats(rng.normal(size=16))
    weights, ids = floats(np.zeros((3, 2))), filled(3, 2)
    sgl_kernel.topk_softmax(weights, ids, logits, False, 2.0, bias)
    expected = (2 * torch.tanh(logits.float() / 2) + bias).softmax(1).topk(2)
    assert ids.tolist() == expected.indices.tolist()
    assert_close(weights, expected.values, rtol=1e-5)
    sgl_kernel.topk_sigmoid(weights, ids, logits, False, bias)
    scores = logits.float().sigmoid()
    assert ids.tolist() == (scores + bias).topk(2).indices.tolist()
    assert_close(weights, scores.gather(1, ids.long()), rtol=1e-5)


def test_sums_and_copies_of_later_releases(rng):
    x, out = normal(rng, 3, 2, 64), normal(rng, 3, 64)
    sgl_kernel.moe_sum(x, out)
    assert_close(out, host(x).sum(1))
    sgl_kernel.moe_sum_reduce(x, out, 2.5)
    assert_close(out, 2.5 * host(x).sum(1))
    assert torch.equal(sgl_kernel.concat_mla_absorb_q(x, x[..., :8]), torch.cat([x, x[..., :8]], 2))


def test_groups_after_the_gate_for_experts(rng):
    x, codes, scales = (
        normal(rng, 2, 2, 256),
        filled(2, 2, 128, dtype=FP8),
        floats(np.ones((2, 2, 1))),
    )
    sgl_kernel.sgl_per_token_group_quant_8bit(
        x, codes, scales, 128, 1e-10, -448, 448, False, True, ints([2, 1])
    )
    found, expected = (
        y.flatten(0, 1)[:3] for y in (codes.float() * scales, sgl_kernel.silu_and_mul(x))
    )
    assert_close(found, expected, rtol=2**-4, atol=1e-3)
