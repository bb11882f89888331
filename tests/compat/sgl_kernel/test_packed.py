"""Weights packed for AWQ, GPTQ, Marlin and QServe. Here a weight is `[inputs, outputs]`."""

import numpy as np
import pytest
import torch

import rtkernels as rk
from rtkernels.compat import sgl_kernel
from rtkernels.compat.sgl_kernel.scalar_type import scalar_types
from tests.compat.sgl_kernel.operands import (
    FP8,
    assert_product,
    floats,
    from_bytes,
    on_gpu,
    over_rows,
    quantized,
    raw,
)
from tests.compat.support import host, ints, normal, tensor
from tests.ops.linear.test_checkpoints import CASES
from tests.reference import moe, quant
from tests.reference.checkpoints import random_gptq

K, N, GROUP = 96, 64, 32
AWQ_ORDER = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}
GROUPED_ORDER = [i // 8 + i % 8 * 8 for i in range(64)]
SINGLE_ORDER = [i // 8 * 2 + i % 8 // 2 * 8 + i % 2 for i in range(32)]


def checkpoint(case):
    return {name: tensor(array) for name, array in CASES[case].items()}


def halves(values):
    return tensor(values, torch.half)


def test_awq_dequantize():
    c = checkpoint("awq 4")
    weight = sgl_kernel.awq_dequantize(c["qweight"], c["scales"], c["zeros"])
    assert weight.is_contiguous()
    torch.testing.assert_close(weight, c["weight"].T, rtol=0, atol=0)


@pytest.mark.parametrize("use_shuffle", [False, True])
@pytest.mark.parametrize(
    "case", ["gptq 4", "gptq 4 act-order", *map(on_gpu, ["gptq 2", "gptq 3", "gptq 8"])]
)
def test_gptq(rng, case, use_shuffle):
    c, bits, x = checkpoint(case), int(case.split()[1]), normal(rng, 3, K, dtype=torch.half)
    g_idx = c.get("g_idx", torch.empty(0, device="meta"))
    if use_shuffle:
        g_idx = g_idx.argsort().int()
        sgl_kernel.gptq_shuffle(c["qweight"], g_idx, bits)
    y = sgl_kernel.gptq_gemm(x, c["qweight"], c["zeros"], c["scales"], g_idx, use_shuffle, bits)
    assert_product(y, host(x) @ host(c["weight"]).T, torch.half)


@pytest.mark.parametrize("use_shuffle", [False, True])
def test_gptq_with_a_partial_last_group_and_zero_points_that_borrow(rng, use_shuffle):
    g_idx, x = rng.permutation(320) // 128, normal(rng, 3, 320, dtype=torch.half)
    tensors, weight = random_gptq(rng, N, g_idx, source="gptq")
    qweight, scales, zeros = (tensor(np.ascontiguousarray(array)) for array in tensors.values())
    if use_shuffle:
        g_idx = g_idx.argsort()
        sgl_kernel.gptq_shuffle(qweight, ints(g_idx), 4)
    y = sgl_kernel.gptq_gemm(x, qweight, zeros, scales, ints(g_idx), use_shuffle, 4)
    assert_product(y, host(x) @ weight.T, torch.half)


def test_3_bit_gptq_in_act_order(rng):
    """The codes are random, so some zero points are stored as 7, which stands for 0."""

    def fields(words):
        bits = np.unpackbits(raw(words.contiguous()), 1, bitorder="little")
        return bits.reshape(len(words), -1, 3) @ [1, 2, 4]

    qweight, zeros = (ints(rng.integers(2**31, size=shape)) for shape in [(9, N), (3, 6)])
    scales, x = halves(rng.random((3, N))), halves(rng.normal(size=(3, K)))
    perm = rng.permutation(K)
    groups, codes = np.argsort(perm) // GROUP, fields(qweight.T)
    weight = (codes.T - (fields(zeros) + 1)[groups] % 8) * host(scales)[groups]
    sgl_kernel.gptq_shuffle(qweight, ints(perm), 3)
    second_words, codes = host(qweight)[1].view(np.uint32), codes[:, perm]
    for shift, expected in [(0, codes[:, 10]), (12, codes[:, 18]), (16, codes[:, 11])]:
        assert (second_words >> shift & 7 == expected).all()
    assert (second_words >> 31 == codes[:, 31] >> 1 & 1).all()
    y = sgl_kernel.gptq_gemm(x, qweight, zeros, scales, ints(perm), True, 3)
    assert_product(y, host(x) @ weight, torch.half)


def test_a_shuffled_word_has_its_even_codes_first():
    for bits, word, expected in [(4, 0x76543210, 0x75316420), (2, 0x1E4, 0xD0018)]:
        words = ints([[word]])
        sgl_kernel.gptq_shuffle(words, ints([]), bits)
        assert words.item() == expected


def packed(codes, bits):
    """Along the last axis, into words."""
    fields = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype(np.uint32)
    return tensor((fields << np.arange(0, 32, bits, np.uint32)).sum(-1, np.uint32).view(np.int32))


def permuted(x, order):
    return x.reshape(-1, len(order))[:, order].reshape(x.shape)


def marlin_scales(scales):
    return permuted(scales, GROUPED_ORDER if scales.shape[-2] > 1 else SINGLE_ORDER)


def marlin_tiles(codes, bits):
    """Each lane in turn has its fragments of mma's B, for four tiles of 16 x 16."""
    tile, lane, quarter, half, row = np.indices((codes.shape[1] // 64, 32, 4, 2, 4))
    inputs = np.arange(0, len(codes), 16)[:, None] + (lane % 4 * 2 + row % 2 + row // 2 * 8).ravel()
    features = (tile * 64 + quarter * 16 + half * 8 + lane // 4).ravel()
    return packed(permuted(codes[inputs, features], AWQ_ORDER[bits]), bits)


def from_gptq(codes, bits, perm=()):
    words = packed(codes.T, bits).T.contiguous()
    tiles = sgl_kernel.gptq_marlin_repack(words, ints(perm), *codes.shape, bits)
    assert torch.equal(tiles, marlin_tiles(codes[perm] if len(perm) else codes, bits))
    return tiles


def marlin_weight(rng, kind, bits, k=K, n=N, group=GROUP):
    """A weight's values, and its codes, scales, zero points, groups and order for Marlin.

    A "shard" is in act-order, with some of the inputs of each group.
    """
    codes, zeros = rng.integers(2**bits, size=(k, n)), np.full((k // group, n), 2 ** (bits - 1))
    scales = rng.uniform(0.2, 0.4, zeros.shape).astype(np.float16) / 2**bits
    groups, perm, packed_zeros = np.arange(k) // group, [], ints([])
    if kind in ("act-order", "shard"):
        groups = rng.permutation(groups) if kind == "act-order" else rng.choice(groups, k)
        perm = np.argsort(groups)
    if kind == "awq":
        zeros = rng.integers(2**bits, size=zeros.shape)
        packed_zeros = packed(permuted(permuted(zeros, GROUPED_ORDER), AWQ_ORDER[bits]), bits)
        words = packed(permuted(codes, AWQ_ORDER[bits]), bits)
        tiles = sgl_kernel.awq_marlin_repack(words, k, n, bits)
        stack = sgl_kernel.awq_marlin_moe_repack(torch.stack([~words, words]), ints([]), k, n, bits)
        assert torch.equal(stack[1], tiles)
        assert torch.equal(tiles, marlin_tiles(codes, bits))
    else:
        tiles = from_gptq(codes, bits, perm)
    if kind == "hqq":
        zeros = rng.uniform(0, 2**bits, zeros.shape).astype(np.float16).astype(float)
        packed_zeros = halves(marlin_scales(zeros))
    values = (codes - zeros[groups]) * scales[groups].astype(float)
    order = ints(groups[perm]), ints(perm)
    return values, tiles, halves(marlin_scales(scales)), packed_zeros, *order


def marlin_gemm(x, tiles, scales, type, *, global_scale=None, more=(None,) * 3, c=None, **options):
    weight = tiles, scales, global_scale, *more
    return sgl_kernel.gptq_marlin_gemm(x, c, *weight, x[:0], type, len(x), N, K, **options)


@pytest.mark.parametrize(
    ("kind", "type", "group"),
    [
        ("gptq", "uint4b8", GROUP),
        on_gpu("gptq", "uint8b128", K),
        ("act-order", "uint4b8", GROUP),
        ("shard", "uint4b8", GROUP),
        ("awq", "uint4", GROUP),
        on_gpu("awq", "uint8", GROUP),
        ("hqq", "uint4", GROUP),
    ],
)
@over_rows
def test_marlin_integers(rng, kind, type, group, rows):
    type = getattr(scalar_types, type)
    x, c = (normal(rng, rows, width, dtype=torch.half) for width in (K, N))
    values, tiles, scales, *more = marlin_weight(rng, kind, type.size_bits, group=group)
    flags = dict(is_k_full=kind != "shard", is_zp_float=kind == "hqq")
    assert marlin_gemm(x, tiles, scales, type, more=more, c=c, **flags) is c
    assert_product(c, host(x) @ values, torch.half)


@pytest.mark.parametrize(("dtype", "exponent"), [(torch.bfloat16, 120), on_gpu(torch.half, 8)])
def test_marlin_fp8(rng, dtype, exponent):
    q = quant.quantize(rng.normal(size=(N, K)), rk.Format("e4m3", (1, -1), "bfloat16"))
    scales = tensor(marlin_scales(q.scales.T.astype(float)) * 2.0**exponent, dtype)
    x, tiles = normal(rng, 3, K, dtype=dtype), from_gptq(q.values.view(np.uint8).T, 8)
    y = marlin_gemm(x, tiles, scales, scalar_types.float8_e4m3fn)
    assert_product(y, host(x) @ quant.dequantize(q).T, dtype)


def test_marlin_fp4(rng):
    q = quant.quantize(rng.normal(size=(N, K)), rk.NVFP4, scale=2.0**-6)
    scales = marlin_scales(q.scales.T.astype(np.float16))
    scales = permuted(scales.reshape(-1, 2, N // 8, 8).swapaxes(1, 2).reshape(-1, N), [0, 2, 1, 3])
    scales = from_bytes(((scales * 2**7).view(np.uint16) >> 7).astype(np.uint8), FP8)
    tiles = from_gptq(np.stack([q.values & 15, q.values >> 4], -1).reshape(N, K).T, 4)
    x, global_scale = normal(rng, 3, K), tensor([2.0 ** (-6 + 126 - 7)], torch.bfloat16)
    y = marlin_gemm(x, tiles, scales, scalar_types.float4_e2m1f, global_scale=global_scale)
    assert_product(y, host(x) @ quant.dequantize(q).T)


@pytest.mark.parametrize(
    ("type", "options", "message"),
    [
        ("uint4", dict(more=(torch.ones(1, N), None, None)), "but is_zp_float is False"),
        ("uint3b4", {}, "expected one of uint4, "),
        ("uint4", {}, "b_zeros goes with"),
        ("float4_e2m1f", {}, "global_scale goes with"),
    ],
)
def test_marlin_names_wrong_arguments(rng, type, options, message):
    x, scales = normal(rng, 3, K), normal(rng, 1, N)
    with pytest.raises(ValueError, match=message):
        marlin_gemm(x, None, scales, getattr(scalar_types, type), **options)


def test_scalar_types_know_their_range():
    names = "int4", "uint4", "uint8b128", "float4_e2m1f"
    found = [(t.size_bits, t.min(), t.max()) for t in (getattr(scalar_types, x) for x in names)]
    assert found == [(4, -8, 7), (4, 0, 15), (8, -128, 127), (4, -6, 6)]


@pytest.mark.parametrize("kind", ["awq", on_gpu("act-order"), on_gpu("shard")])
def test_marlin_experts(rng, kind):
    x, weights = normal(rng, 3, 64, dtype=torch.half), floats(rng.random((3, 2)))
    ids, values, arguments = np.array([[1, 0], [-1, 1], [0, 1]]), [], {}
    for i, n in [(1, 128), (2, 64)]:
        matrices, *parts = zip(*(marlin_weight(rng, kind, 4, 64, n) for _ in range(2)), strict=True)
        names = f"w{i}", f"w{i}_scale", f"w{i}_zeros", f"g_idx{i}", f"sort_indices{i}"
        arguments.update(zip(names, map(torch.stack, parts), strict=True))
        values.append(np.swapaxes(matrices, 1, 2))
    expected = moe.fused_moe(host(x), *values, host(weights), ids)[0]
    arguments.update(gating_output=weights, topk_weights=weights, topk_ids=ints(ids), num_bits=4)
    y = sgl_kernel.fused_marlin_moe(x, **arguments, is_k_full=kind != "shard", inplace=True)
    assert y is x
    assert_product(y, expected, torch.half)


def test_qserve_takes_the_sums_that_it_is_given(rng):
    c, (codes, scales, x) = checkpoint("qserve 4"), quantized(rng, (3, K), rk.INT8_ROW)
    scales, sums = scales.half(), halves(x.sum(1) + 1)
    y = sgl_kernel.qserve_w4a8_per_chn_gemm(
        codes, c["qweight"], c["scales"], scales, c["zeros"], sums
    )
    unsigned = host(c["weight"]).T + host(c["zeros"])
    expected = host(codes) * host(scales) @ unsigned - np.outer(host(sums), host(c["zeros"]))
    assert_product(y, expected, torch.half)


def test_qserve_groups(rng):
    c, (codes, scales, _) = checkpoint("qserve 4 groups"), quantized(rng, (3, K), rk.INT8_ROW)
    weight, scales = [c[x] for x in ("qweight", "zeros", "group_scales", "scales")], scales.half()
    y = sgl_kernel.qserve_w4a8_per_group_gemm(codes, *weight, scales)
    assert_product(y, host(codes) * host(scales) @ host(c["weight"]).T, torch.half)
