"""Block-scaled formats, their layouts, and matrix products."""

import dataclasses

import numpy as np
import pytest
import torch

import rtkernels as rk
from rtkernels.compat import flashinfer
from rtkernels.compat.flashinfer.testing import utils as testing
from tests.compat.flashinfer.requests import WORKSPACE, offsets
from tests.compat.sgl_kernel.operands import FP8, assert_product, from_bytes
from tests.compat.support import assert_close, host, ints, normal, tensor
from tests.reference import quant as reference

GLOBAL_SCALE = 64.0


def quantized(x, format, layout="swizzled_128x4"):
    scale = 1 / GLOBAL_SCALE if format == rk.NVFP4 else None
    return reference.quantize(
        host(x), dataclasses.replace(format, scale_layout=layout), scale=scale
    )


def assert_same_bytes(tensors, q):
    for found, wanted in zip(tensors, (q.values, q.scales), strict=True):
        np.testing.assert_array_equal(
            host(found.view(torch.uint8)).ravel(), wanted.view("u1").ravel()
        )


@pytest.mark.parametrize("layout", ["plain", "swizzled_128x4", "swizzled_8x4"])
def test_nvfp4(rng, layout):
    x, scale = normal(rng, 5, 64), tensor([GLOBAL_SCALE], torch.float32)
    q, flags = quantized(x, rk.NVFP4, layout), (layout != "plain", layout == "swizzled_8x4")
    codes, scales = flashinfer.fp4_quantize(x, scale, 16, False, *flags)
    assert (codes.shape, scales.shape, scales.dtype) == ((5, 32), q.scales.shape, torch.uint8)
    assert_same_bytes((codes, scales), q)
    assert_same_bytes([y.T for y in flashinfer.fp4_quantize(x.T, scale, 16, False, *flags)], q)
    if layout != "plain":
        named = flashinfer.SfLayout[layout.replace("swizzled", "layout")]
        assert_same_bytes(flashinfer.nvfp4_quantize(x, scale, named), q)
    if layout != "swizzled_8x4":
        y = flashinfer.e2m1_and_ufp8sf_scale_to_float(
            codes.cpu(), scales.cpu(), 1 / scale, 16, 1, flags[0]
        )
        assert y.is_cpu
        assert_close(y, reference.dequantize(q))


def test_mxfp4(rng):
    x = normal(rng, 5, 128)
    found, plain = flashinfer.mxfp4_quantize(x), quantized(x, rk.MXFP4, "plain")
    assert_same_bytes(found, quantized(x, rk.MXFP4))
    assert_close(flashinfer.mxfp4_dequantize(*found), reference.dequantize(plain))
    on_host = (torch.from_numpy(y.view("u1")) for y in (plain.values, plain.scales))
    assert_close(flashinfer.mxfp4_dequantize_host(*on_host), reference.dequantize(plain))


@pytest.mark.parametrize("is_swizzled", [False, True])
def test_mxfp8(rng, is_swizzled):
    x = normal(rng, 5, 96)
    padded = torch.nn.functional.pad(x, (0, 32))
    q = quantized(padded, rk.MXFP8, "swizzled_128x4" if is_swizzled else "plain")
    codes, scales = flashinfer.mxfp8_quantize(x, is_swizzled, alignment=64)
    assert (codes.shape, codes.dtype, scales.ndim) == ((5, 128), torch.float8_e4m3fn, 1)
    assert_same_bytes((codes, scales), q)
    y = flashinfer.mxfp8_dequantize_host(codes.cpu(), scales.cpu(), is_swizzled)
    assert_close(y, reference.dequantize(q))


@pytest.mark.parametrize(("name", "layout"), [("8x4", "swizzled_8x4"), ("linear", "plain")])
def test_mxfp8_in_a_named_layout(rng, name, layout):
    x, named = normal(rng, 5, 128), flashinfer.SfLayout[f"layout_{name}"]
    found = flashinfer.mxfp8_quantize(x, backend="cute-dsl", sf_swizzle_layout=named)
    assert_same_bytes(found, quantized(x, rk.MXFP8, layout))


@pytest.mark.parametrize("name", ["block_scale_interleave", "nvfp4_block_scale_interleave"])
def test_interleaving_scales(rng, name):
    scales = rng.integers(0, 256, (2, 130, 5), np.uint8)
    expected = reference.arrange_scales(scales, "swizzled_128x4").ravel()
    np.testing.assert_array_equal(host(getattr(flashinfer, name)(tensor(scales))), expected)


@pytest.mark.parametrize(("tile", "block", "ways"), [(128, 32, 4), (64, 16, 2)])
def test_shuffling_rows(rng, tile, block, ways):
    x, rows = rng.integers(0, 256, (128, 4), np.uint8), np.arange(128)
    expected, inside = np.empty_like(x), rows % block
    expected[rows - inside + inside % ways * 8 + inside // ways] = x
    np.testing.assert_array_equal(host(flashinfer.shuffle_matrix_a(tensor(x), tile)), expected)
    swizzled = reference.arrange_scales(expected, "swizzled_128x4").ravel()
    np.testing.assert_array_equal(host(flashinfer.shuffle_matrix_sf_a(tensor(x), tile)), swizzled)
    with pytest.raises(ValueError, match=f"a multiple of {block} rows"):
        flashinfer.shuffle_matrix_a(tensor(x[:8]), tile)


def test_interleaving_halves(rng):
    x = normal(rng, 6, 2)
    assert torch.equal(flashinfer.reorder_rows_for_gated_act_gemm(x), x[[0, 3, 1, 4, 2, 5]])


@pytest.mark.parametrize(("backend", "layout"), [("cudnn", 0), ("trtllm", 1)])
def test_fp4_product(rng, backend, layout):
    a, b, scale = normal(rng, 5, 64), normal(rng, 96, 64), tensor(GLOBAL_SCALE, torch.float32)
    a_codes, a_scales = flashinfer.nvfp4_quantize(a, scale, flashinfer.SfLayout(layout))
    b_codes, b_scales = flashinfer.nvfp4_quantize(b, scale, do_shuffle=backend == "trtllm")
    arrays, out = (a_codes, b_codes.T, a_scales, b_scales.T, scale**-2), a.new_empty(5, 96)
    assert flashinfer.mm_fp4(*arrays, torch.bfloat16, out, 16, layout == 1, backend) is out
    a, b = (reference.dequantize(quantized(x, rk.NVFP4)) for x in (a, b))
    assert_close(out, a @ b.T, atol=1e-4)


def test_batched_fp8_product(rng):
    a = normal(rng, 2, 5, 64, dtype=torch.float8_e4m3fn)
    b = normal(rng, 2, 16, 64, dtype=torch.float8_e5m2).mT
    scales = tensor([0.5], torch.float32), tensor(3.0, torch.float32)
    y = flashinfer.bmm_fp8(a, b, *scales, torch.bfloat16)
    assert (y.dtype, y.is_contiguous()) == (torch.bfloat16, True)
    assert_close(y, 1.5 * host(a) @ host(b), atol=0.02)  # FP8 tensor cores truncate their sums


def test_segments(rng):
    x, weights, lengths = normal(rng, 7, 64), normal(rng, 3, 16, 64), [2, 0, 5]
    wrapper = flashinfer.SegmentGEMMWrapper(WORKSPACE)

    def expected(indices):
        return np.einsum("tk,tnk->tn", host(x), host(weights)[np.repeat(indices, lengths)])

    y = wrapper.run(x, weights, 3, True, seg_lens=ints(lengths))
    assert_close(y, expected([0, 1, 2]), atol=1e-4)
    choices = dict(seg_indptr=offsets(lengths), weight_indices=ints([1, 0, 1]))
    y = wrapper.run(x, weights.mT.contiguous(), 3, False, **choices)
    assert_close(y, expected([1, 0, 1]), atol=1e-4)


def in_tiles(rng, shape, tile, mode):
    """FP8 codes, their scales, and the values that they stand for."""
    x = normal(rng, *shape, dtype=torch.float32)
    grid = [size // step for size, step in zip(shape, tile, strict=True)]
    grid[-2:] = grid[-2:] if mode == "K" else grid[:-3:-1]
    codes, scales = testing.quantize_fp8(x, grid, tile, mode)
    values = testing.dequantize_fp8(codes, scales, mode)
    assert_close(values, x, rtol=2**-4, atol=1e-3)
    return codes, scales, host(values)


@pytest.mark.parametrize("mode", ["K", "MN"])
def test_fp8_products_in_blocks(rng, mode):
    a, a_scale, x = in_tiles(rng, (4, 256), (1, 128), mode)
    b, b_scale, w = in_tiles(rng, (2, 128, 256), (1, 128, 128), mode)
    gemm, scales = flashinfer.gemm, (a_scale, b_scale)
    assert_product(gemm.gemm_fp8_nt_groupwise(a, b[1], a_scale, b_scale[1], mode), x @ w[1].T)
    y = gemm.group_gemm_fp8_nt_groupwise(a, b, *scales, offsets([1, 3]), scale_major_mode=mode)
    assert_product(y, np.r_[x[:1] @ w[0].T, x[1:] @ w[1].T])
    if mode == "K":
        assert_product(
            gemm.group_deepgemm_fp8_nt_groupwise(a, b, *scales, ints([1] * 4)), x @ w[1].T
        )
        stacked = a.view(2, 2, -1), b, a_scale.view(2, 2, -1), b_scale
        y = gemm.batch_deepgemm_fp8_nt_groupwise(*stacked, ints([2, 1]), 2)
        assert_product(y.flatten(0, 1)[:3], np.r_[x[:2] @ w[0].T, x[2:3] @ w[1].T])
    else:
        y = gemm.gemm_fp8_nt_blockscaled(b[0], b[1], b_scale[0], b_scale[1])
        assert_product(y, w[0] @ w[1].T)


@pytest.mark.parametrize("rows", [1, 128])
def test_fp8_products_quantize_a_16_bit_input(rng, rows):
    b, b_scale, w = in_tiles(rng, (128, 256), (rows, 128), "K")
    x, product = normal(rng, 4, 256), flashinfer.gemm.fp8_blockscale_gemm_sm90
    rounded = reference.dequantize(quantized(x, rk.FP8_GROUP, "plain"))
    assert_product(product(x, b, None, b_scale), rounded @ w.T)
    a, a_scale, values = in_tiles(rng, (4, 256), (1, 128), "K")
    assert_product(product(a, b, a_scale, b_scale), values @ w.T)
    with pytest.raises(ValueError, match="expected weight_scale"):
        product(x, b)


def test_mxfp4_segments_have_tiles_of_their_own(rng):
    xs = [quantized(normal(rng, rows, 128), rk.MXFP8) for rows in (4, 8)]
    w = quantized(normal(rng, 2, 16, 128), rk.MXFP4)
    a, a_scale = (
        from_bytes(np.concatenate(x)) for x in zip(*[(x.values, x.scales) for x in xs], strict=True)
    )
    y = flashinfer.gemm.group_gemm_mxfp4_nt_groupwise(
        a.view(FP8), from_bytes(w.values), a_scale, from_bytes(w.scales), offsets([4, 8])
    )
    parts = zip(map(reference.dequantize, xs), reference.dequantize(w), strict=True)
    assert_product(y, np.concatenate([x @ matrix.T for x, matrix in parts]))


def test_mm_bf16(rng):
    a, b, bias = normal(rng, 3, 64), normal(rng, 16, 64), normal(rng, 16)
    assert_product(flashinfer.mm_bf16(a, b.T, bias), host(a) @ host(b).T + host(bias))
    out = a.new_full((3, 16), torch.nan)
    flashinfer.gemm.tinygemm_bf16(a, b, out, bias)
    assert_product(out, host(a) @ host(b).T + host(bias))
