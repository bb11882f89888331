"""The steps of a layer of experts."""

import numpy as np
import pytest
import torch

import rtkernels as rk
from rtkernels.compat import sgl_kernel
from rtkernels.compat.flashinfer.fused_moe import trtllm_mxint4_block_scale_moe
from rtkernels.compat.sgl_kernel import musa
from tests.compat.sgl_kernel.operands import (
    FP8,
    assert_product,
    filled,
    floats,
    from_bytes,
    nvfp4,
    on_gpu,
    quantized,
    raw,
)
from tests.compat.support import DEVICE, assert_close, host, ints, normal
from tests.reference import activation, moe, quant

IDS = np.array([[2, 0], [2, 3], [0, 2]])
EXPERTS = 4
assert_equal = np.testing.assert_array_equal


@pytest.mark.parametrize("options", [{}, dict(renormalize=True)])
def test_topk_softmax(rng, options):
    logits, weights, ids = normal(rng, 3, 16), filled(3, 2, dtype=torch.float32), filled(3, 2)
    sgl_kernel.topk_softmax(weights, ids, logits, **options)
    expected = moe.moe_route(host(logits), top_k=2, renormalize=bool(options))
    assert_close(weights, expected[0])
    assert_equal(host(ids), expected[1])


@pytest.mark.parametrize(("shared", "applies"), [(0, False), (2, False), (1, True)])
def test_fused_gate(rng, shared, applies):
    logits, bias = normal(rng, 3, 16), normal(rng, 16)
    weights, ids = sgl_kernel.moe_fused_gate(logits, bias, 4, 2, 5, shared, 2.5, applies)
    options = dict(scoring="sigmoid", bias=host(bias), num_groups=4, top_groups=2)
    routed, chosen = moe.moe_route(host(logits), top_k=5 - shared, **options)
    assert_close(weights, np.c_[routed, np.full((3, shared), 1 / 2.5)] * (2.5 if applies else 1))
    assert_equal(host(ids), np.c_[chosen, np.tile(16 + np.arange(shared), (3, 1))])


def test_alignment_has_a_bucket_for_no_expert_and_leaves_unused_blocks():
    choices, experts, total = filled(6 + 5 * 3), filled(6), filled(1)
    ids = ints([[2, 0], [2, -1], [0, 2]])
    sgl_kernel.moe_align_block_size(ids, EXPERTS + 1, 4, choices, experts, total, filled(6), True)
    assert choices.tolist() == [3, 6, 6, 6, 1, 4, 6, 6, 0, 2, 5, 6] + [-7] * 9
    assert (experts.tolist(), total.tolist()) == ([-1, 0, 2, -7, -7, -7], [12])
    sgl_kernel.moe_align_block_size(ids, EXPERTS + 1, 4, choices, experts, total, total, True, True)
    assert (choices[:4].tolist(), experts[:2].tolist(), total.item()) == ([1, 4, 6, 6], [0, 2], 8)


def prepared(function=sgl_kernel.prepare_moe_input, *more):
    """The offsets, both sizes and both permutations, for products of n = 16 and k = 96."""
    outputs = filled(EXPERTS + 1), *filled(2, EXPERTS, 3), *filled(2, IDS.size)
    function(ints(IDS), *outputs, EXPERTS, 16, 96, *more)
    return outputs


def test_preparing_inputs():
    counts, offsets, rows, tokens, *_ = moe.moe_sort(IDS, num_experts=EXPERTS)
    scale_offsets = filled(EXPERTS + 1)
    found = [x.tolist() for x in prepared(sgl_kernel.prepare_moe_input, scale_offsets)]
    sizes = [[m, 32, 96] for m in counts], [[m, 96, 16] for m in counts]
    assert found == [offsets, *sizes, list(tokens), list(rows.flat)]
    assert scale_offsets.tolist() == [0, 128, 128, 256, 384]
    found = [x.tolist() for x in prepared(sgl_kernel.get_cutlass_w4a8_moe_mm_data)]
    assert found[:3] == [offsets, [[32, m, 96] for m in counts], [[96, m, 16] for m in counts]]


@pytest.mark.parametrize("is_weighted", [True, False])
def test_shuffling_rows_and_summing_them(rng, is_weighted):
    x, weights, out = normal(rng, 3, 64), normal(rng, 6), normal(rng, 3, 64)
    sources, rows = [0, 2, 0, 1, 2, 1], np.array([[2, 0], [3, 5], [1, 1]])
    y = sgl_kernel.shuffle_rows(x, ints(sources), (6, 64))
    assert_equal(host(y), host(x)[sources])
    sgl_kernel.apply_shuffle_mul_sum(y, out, ints(rows.ravel()), weights if is_weighted else None)
    factors = host(weights) if is_weighted else np.ones(6)
    assert_close(out, moe.moe_combine(host(y), factors.reshape(3, 2), rows))


def test_no_tokens(rng):
    ids, x, offsets = filled(0, 2), normal(rng, 0, 96), filled(2, EXPERTS + 1)
    sizes, (tokens, rows) = filled(2, EXPERTS, 3), filled(2, 0)
    sgl_kernel.prepare_moe_input(ids, offsets[0], *sizes, tokens, rows, EXPERTS, 16, 96, offsets[1])
    assert not offsets.any()
    codes, _ = sgl_kernel.scaled_fp4_experts_quant(x, floats([1] * EXPERTS), *offsets, 2, tokens)
    assert codes.shape == (0, 48)
    sgl_kernel.apply_shuffle_mul_sum(x, torch.empty_like(x), rows, None)


def by_expert(x, weights, experts):
    """A row of no expert keeps the value that it was filled with."""
    return np.array(
        [
            weights[e] @ row if e >= 0 else [-7] * weights.shape[1]
            for row, e in zip(x, experts, strict=True)
        ]
    )


def test_fp8_grouped_product_skips_gaps(rng):
    a, scales_a, x = quantized(rng, (6, 256), rk.FP8_GROUP)
    b, scales_b, weights = quantized(rng, (3, 128, 256), rk.FP8_BLOCK)
    out, sizes = filled(6, 128, dtype=torch.bfloat16), ints([[m, 128, 256] for m in (2, 0, 2)])
    pointers, layouts = filled(2, 5, 3, dtype=torch.int64)
    operands = a, b.mT, scales_a, scales_b.mT
    sgl_kernel.fp8_blockwise_scaled_grouped_mm(
        out, *pointers, *operands, *layouts, sizes, ints([0, 3, 3]), filled(0)
    )
    assert_product(out, by_expert(x, weights, [0, 0, -1, 2, 2, -1]))
    sgl_kernel.es_fp8_blockwise_scaled_grouped_mm(
        out, *operands, *layouts[:3], sizes, ints([0, 2, 4]), filled(0)
    )
    assert_product(out[4:], x[4:] @ weights[2].T)


def test_w4a8_product(rng):
    a, a_scale, x = quantized(rng, (6, 1024), rk.FP8_TENSOR)
    b, scales, weights = quantized(
        rng, (EXPERTS, 32, 1024), rk.Format("int4", (1, 128), "bfloat16")
    )
    interleaved = scales.bfloat16().view(EXPERTS, 32, 2, 4).transpose(1, 2).reshape(EXPERTS, 2, -1)
    offsets, sizes, *_ = prepared(sgl_kernel.get_cutlass_w4a8_moe_mm_data)
    out, strides = filled(6, 32, dtype=torch.bfloat16), filled(4, EXPERTS, 3)
    sgl_kernel.cutlass_w4a8_moe_mm(
        out, a, b.view(torch.int8), a_scale.view(1), interleaved, offsets[:-1], sizes, *strides
    )
    assert_product(out, by_expert(x, weights, np.sort(IDS, None)))


def test_fp4_experts(rng):
    x, multipliers = normal(rng, 3, 96), np.array([64, 1, 8, 256.0])
    scale_offsets = filled(EXPERTS + 1)
    offsets, sizes, _, tokens, _ = prepared(sgl_kernel.prepare_moe_input, scale_offsets)
    codes, scales = sgl_kernel.scaled_fp4_experts_quant(
        x, floats(multipliers), offsets, scale_offsets, 2, tokens
    )
    values = []
    for e in np.unique(IDS):
        rows, first = slice(*offsets[e : e + 2].tolist()), int(scale_offsets[e])
        q = nvfp4(host(x)[host(tokens)[rows]], multipliers[e])
        is_real = q.scales.view(np.uint8) > 0
        assert_equal(host(codes[rows]), q.values)
        assert_equal(raw(scales[first : first + 128])[is_real], q.scales.view(np.uint8)[is_real])
        values.extend(quant.dequantize(q))

    w = nvfp4(rng.standard_normal((EXPERTS, 32, 96)), 32)
    params = dict(problem_sizes=sizes, expert_offsets=offsets[:-1])
    params.update(blockscale_offsets=scale_offsets[:-1])
    operands = codes, from_bytes(w.values), scales, from_bytes(w.scales, FP8)
    alphas = floats(1 / (32 * multipliers))
    y = sgl_kernel.cutlass_fp4_group_mm(*operands, alphas, torch.bfloat16, DEVICE, params)
    assert_product(y, by_expert(values, quant.dequantize(w), np.sort(IDS, None)))


@pytest.mark.gpu
def test_a_graph_follows_new_choices(rng):
    x, ids, ones = normal(rng, 3, 96), ints(IDS), floats([1] * EXPERTS)
    w = nvfp4(rng.standard_normal((EXPERTS, 32, 96)), 1)
    w_codes, w_scales = from_bytes(w.values), from_bytes(w.scales)
    offsets, sizes, (tokens, rows) = filled(2, EXPERTS + 1), filled(2, EXPERTS, 3), filled(2, 6)
    params = dict(problem_sizes=sizes[0], expert_offsets=offsets[0], blockscale_offsets=offsets[1])
    out, aligned = normal(rng, 3, 32), (filled(21), filled(6), filled(1), filled(6))

    def layer():
        sgl_kernel.moe_align_block_size(ids, EXPERTS + 1, 4, *aligned)
        sgl_kernel.prepare_moe_input(ids, offsets[0], *sizes, tokens, rows, 4, 16, 96, offsets[1])
        codes, scales = sgl_kernel.scaled_fp4_experts_quant(x, ones, *offsets, 2, tokens)
        operands = codes, w_codes, scales, w_scales, ones
        y = sgl_kernel.cutlass_fp4_group_mm(*operands, out.dtype, DEVICE, params)
        sgl_kernel.apply_shuffle_mul_sum(y, out, rows, None)

    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer()
    ids.copy_(ints(3 - IDS))
    graph.replay()
    weights, values = quant.dequantize(w)[3 - IDS], quant.dequantize(nvfp4(host(x), 1))
    assert_product(out, np.einsum("tjnk,tk->tn", weights, values))
    assert aligned[1][:3].tolist() == [0, 1, 3]


@pytest.mark.parametrize("is_gated", [False, True])
def test_fp4_quantization_of_masked_experts(rng, is_gated):
    x, multipliers, counts = normal(rng, 2, 5, 192 if is_gated else 96), [64, 8], [5, 2]
    function, values = sgl_kernel.scaled_fp4_grouped_quant, host(x)
    if is_gated:
        function = sgl_kernel.silu_and_mul_scaled_fp4_grouped_quant
        values = host(sgl_kernel.silu_and_mul(x))
    codes, scales = function(x, floats(multipliers), ints(counts))
    assert (codes.shape, scales.shape, scales.dtype) == ((5, 48, 2), (32, 4, 1, 4, 2, 2), FP8)
    for e, count in enumerate(counts):
        q = nvfp4(values[e, :count], multipliers[e], "plain")
        assert_equal(host(codes[:count, :, e]), q.values)
        by_row = host(scales)[:count, 0, 0, :, :, e].swapaxes(1, 2).reshape(count, 8)
        assert_equal(by_row[:, :6], q.scales.astype(float))


@pytest.mark.parametrize(("is_fp8", "is_weighted", "is_gated"), [(0, 1, 1), on_gpu(1, 0, 0)])
def test_musa_products_by_choice(rng, is_fp8, is_weighted, is_gated):
    if is_fp8:
        a, a_scales, x = quantized(rng, (3, 256), rk.FP8_GROUP)
        b, b_scales, weights = quantized(rng, (3, 128, 256), rk.FP8_BLOCK)
    else:
        a, b, a_scales, b_scales = normal(rng, 3, 256), normal(rng, 3, 128, 256) / 16, None, None
        x, weights = host(a), host(b)
    out, factors = normal(rng, 3, 2, 64 if is_gated else 128), floats(rng.random((3, 2)) + 0.5)
    musa.musa_fused_moe_gemv(
        a, b, out, a_scales, b_scales, factors, ints(IDS), is_weighted, 2, False, is_gated
    )
    expected = np.einsum("tjnk,tk->tjn", np.concatenate([weights, 0 * weights])[IDS], x)
    expected *= host(factors)[..., None] if is_weighted else 1
    assert_product(out, activation.gated_activation(expected) if is_gated else expected)


def test_blackwells_calls_are_there_to_import():
    for call in (
        sgl_kernel.es_sm100_mxfp8_blockscaled_grouped_mm,
        sgl_kernel.es_sm100_mxfp8_blockscaled_grouped_quant,
        trtllm_mxint4_block_scale_moe,
    ):
        with pytest.raises(ValueError, match="does not take any call"):
            call()
