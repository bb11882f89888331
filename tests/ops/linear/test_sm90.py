"""The Hopper GEMM in each kind of tile. test_linear.py tests it through the chooser."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.linear import api, choice
from rtkernels.ops.linear.sm90.core import Tiles
from tests.ops.linear import test_linear_quantized as quantized
from tests.ops.linear import test_range
from tests.ops.linear.test_linear import assert_is_product, operands
from tests.reference import linear as reference
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    host,
    huge,
    normal,
    rounding_error,
)

pytestmark = pytest.mark.hopper

SWIGLU = dict(activation="silu", gated=True)


@pytest.fixture
def force(monkeypatch):
    """Makes `linear` use the tiles that it is given."""

    def use(tiles):
        monkeypatch.setattr(choice, "configs", lambda problem, device: [tiles])
        api.Linear._plans.clear()

    return use


@pytest.mark.parametrize(
    ("tiles", "dtype", "options"),
    [
        (Tiles(128, 256, peers=2), "bfloat16", {}),
        (Tiles(128, 192), "float16", SWIGLU),
        (Tiles(128, 96, splits=2), "bfloat16", SWIGLU),
        (Tiles(128, 48), "bfloat16", SWIGLU),
        (Tiles(64, 128, splits=4), "float16", {"activation": "gelu"}),
        (Tiles(160, 128, weights_are_a=True, peers=2), "bfloat16", SWIGLU),
        (Tiles(224, 128, weights_are_a=True, splits=3), "float16", {}),
        (Tiles(128, 256, splits=4), "bfloat16", {}),
    ],
    ids=str,
)
def test_ragged_edges_in_padded_views(rng, force, tiles, dtype, options):
    force(tiles)
    tokens, features, depth = 301, 592, 1096
    outputs = features // 2 if "gated" in options else features
    shapes = (tokens, depth), (features, depth), (tokens, outputs)
    x, weight, out = (Padded(shape, dtype) for shape in shapes)
    for view, values in zip((x, weight), operands(rng, tokens, features, depth), strict=True):
        assign(view.array, host(values))
    bias = normal(rng, features, "float32")
    rk.linear(x.array, weight.array, bias=bias, out=out.array, **options)
    assert_is_product(out.array, x.array, weight.array, bias, **options)
    out.assert_padding_untouched()


@pytest.mark.parametrize("depth", [144, 2192])  # fewer steps than stages, and more
@pytest.mark.parametrize(
    ("tiles", "x_format", "weight_format"),
    [
        (Tiles(64, 32), "bfloat16", "bfloat16"),  # a block has several tiles
        (Tiles(128, 256, peers=2), "bfloat16", "bfloat16"),
        (Tiles(64, 64, splits=2), "float16", "float16"),
        (Tiles(128, 256, peers=2), rk.FP8_GROUP, rk.FP8_BLOCK),
        (Tiles(128, 64, True), "float16", rk.FP8_ROW),
    ],
    ids=lambda value: quantized.name(value) or str(value),
)
def test_constant_weights_give_the_same_bits(rng, force, tiles, x_format, weight_format, depth):
    force(tiles)
    x, _ = quantized.operand(rng, (300, depth), x_format)
    weight, _ = quantized.operand(rng, (1024, depth), weight_format)
    assert_same_bits(rk.linear(x, weight, constant_weight=True), rk.linear(x, weight))


def assert_is_quantized_product(y, x, weight, **options):
    """Each term is off by up to two roundings to bfloat16, and a gate passes its errors on."""
    error = 6 * rounding_error("bfloat16") * np.sqrt(np.square(x) @ np.square(weight).T)
    if options.get("gated"):
        (gate, up), (gate_error, up_error) = np.hsplit(x @ weight.T, 2), np.hsplit(error, 2)
        error = (abs(gate) + gate_error) * (abs(up) + up_error) - abs(gate * up)
    assert_close(y, reference.linear(x, weight, **options), atol=error)


@pytest.mark.parametrize(
    ("tiles", "x_format", "weight_format", "options"),
    [
        (Tiles(128, 256, peers=2), rk.FP8_GROUP, rk.FP8_BLOCK, {}),
        (Tiles(128, 256), quantized.FP8_GROUP_TRANSPOSED, rk.FP8_BLOCK, SWIGLU),
        (Tiles(128, 192, peers=2), rk.FP8_GROUP, rk.FP8_BLOCK, {}),
        (Tiles(128, 256, splits=3), rk.FP8_GROUP, quantized.FP8_E5M2, {}),
        (Tiles(32, 128, weights_are_a=True), rk.FP8_GROUP, rk.FP8_BLOCK, SWIGLU),
        (Tiles(64, 128), rk.INT8_ROW, rk.Format("int8", (128, 256), "bfloat16"), {}),
        (Tiles(128, 256, peers=2), rk.INT8_ROW, rk.INT8_ROW, SWIGLU),
        (Tiles(256, 128, True, peers=2, shares_x=True), "bfloat16", rk.INT4_GROUP, SWIGLU),
        (Tiles(128, 128, True), "float16", quantized.INT4_32_ZEROS, {}),
        (Tiles(64, 64, True, splits=2), "bfloat16", rk.NVFP4, {}),
        (Tiles(256, 128, True), "bfloat16", quantized.INT8_GROUP_ZEROS, {}),
        (Tiles(64, 128, True), "bfloat16", quantized.INT2_ZEROS, {}),
        (Tiles(128, 64, True), "float16", rk.FP8_ROW, {}),
    ],
    ids=lambda value: quantized.name(value) or str(value),
)
def test_quantized(rng, force, tiles, x_format, weight_format, options):
    force(tiles)
    x, x_values = quantized.operand(rng, (300, 1344), x_format)
    weight, weight_values = quantized.operand(rng, (768 if options else 520, 1344), weight_format)
    y = rk.linear(x, weight, **options)
    assert_is_quantized_product(y, x_values, weight_values, **options)
    if (prepared := rk.prepare_weight(weight)) is not weight:
        assert_same_bits(rk.linear(x, prepared, **options), y)


@pytest.mark.parametrize(
    ("tiles", "x_format", "weight_format"),
    [
        (Tiles(128, 256, peers=2), rk.FP8_GROUP, rk.FP8_BLOCK),
        (Tiles(128, 128, True), "float16", quantized.INT4_32_ZEROS),
    ],
    ids=["promoted", "decoded"],
)
@pytest.mark.parametrize("depth", [96, 1120])
def test_scales_keep_step_over_many_tiles(rng, force, tiles, x_format, weight_format, depth):
    force(tiles)
    x, x_values = quantized.operand(rng, (2400, depth), x_format)
    weight, weight_values = quantized.operand(rng, (2056, depth), weight_format)
    assert_is_quantized_product(rk.linear(x, weight), x_values, weight_values)


@pytest.mark.parametrize("tokens", [1300, 1301, 100])  # aligned, not, and fewer than a tile's
@pytest.mark.parametrize(
    "tiles", [Tiles(128, 256, peers=2), Tiles(64, 32), Tiles(128, 64, splits=2)], ids=str
)
def test_both_layouts_of_scales_give_the_same_bits(rng, force, tiles, tokens):
    force(tiles)
    x, weight = operands(rng, tokens, 3840, 2336)
    weight = rk.quantize(weight, rk.FP8_BLOCK)
    by_token, by_group = (
        rk.linear(rk.quantize(x, format), weight)
        for format in (rk.FP8_GROUP, quantized.FP8_GROUP_TRANSPOSED)
    )
    assert_same_bits(by_group, by_token)


@pytest.mark.parametrize("tiles", [Tiles(128, 256, peers=2), Tiles(64, 64, splits=2)], ids=str)
def test_some_warps_overflow_float16_and_others_do_not(rng, force, tiles):
    force(tiles)
    test_range.test_a_residual_brings_a_product_back_into_float16(rng, 200, 512)


def test_each_part_of_a_split_sum_keeps_its_own_units(rng, force):
    force(Tiles(64, 64, True, splits=2))
    test_range.test_scales_keep_their_bits_beside_bfloat16(rng, rk.FP8_BLOCK)


def test_each_head_has_its_own_weight_and_scales(rng):
    x, x_values = quantized.operand(rng, (150, 3, 256), rk.FP8_GROUP)
    weight, weight_values = quantized.operand(rng, (3, 264, 256), rk.FP8_BLOCK)
    y = rk.batched_linear(x, weight)
    for head in range(3):
        assert_is_quantized_product(y[:, head], x_values[:, head], weight_values[head])


def test_rows_beyond_32_bit_offsets(rng):
    x, weight = operands(rng, 40, 40, 64)
    with huge((40, 2**26), "bfloat16") as whole:
        far_x, far_weight = assign(whole[:, :64], host(x)), assign(whole[:, 64:128], host(weight))
        out = rk.linear(far_x, far_weight, out=whole[:, 128:168])
        assert_same_bits(out, rk.linear(x, weight))


@pytest.mark.parametrize("depth", [8, 128, 192, 600])
def test_many_tiles_per_block_however_few_steps(rng, force, depth):
    force(Tiles(128, 256, peers=2))
    x, weight = operands(rng, 4500, 2824, depth)
    bias = normal(rng, 2824, "float32")
    assert_is_product(rk.linear(x, weight, bias=bias), x, weight, bias)


def test_overlapping_tiles_keep_to_blocks_of_scales(rng, force):
    force(Tiles(128, 256, peers=2))
    x, x_values = quantized.operand(rng, (300, 512), rk.FP8_GROUP)
    weight, weight_values = quantized.operand(rng, (640, 512), rk.FP8_BLOCK)
    assert_is_quantized_product(rk.linear(x, weight), x_values, weight_values)


@pytest.mark.parametrize("tiles", [Tiles(128, 128), Tiles(32, 128, weights_are_a=True)], ids=str)
def test_results_that_the_copy_engine_cannot_store(rng, force, tiles):
    force(tiles)
    x, weight = operands(rng, 2500, 1001, 72)
    out = Padded((2500, 1001), "bfloat16", shift=1)
    assert_is_product(rk.linear(x, weight, out=out.array), x, weight)
    out.assert_padding_untouched()


def test_batches_of_tokens(rng):
    x, out = Padded((3, 200, 136), "bfloat16"), Padded((3, 200, 264), "bfloat16")
    assign(x.array, rng.standard_normal(x.array.shape))
    _, weight = operands(rng, 1, 264, 136)
    assert_is_product(rk.linear(x.array, weight, out=out.array), x.array, weight)
    out.assert_padding_untouched()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_batch_invariant_bits_are_those_of_the_portable_core(rng, dtype):
    x, weight = operands(rng, 1100, 2048, 1032, dtype)
    assign(x, host(x) * np.exp(2 * rng.standard_normal(x.shape)).clip(max=100))
    options = dict(batch_invariant=True, out_dtype="float32")
    whole = rk.linear(x, weight, **options)
    for tokens in (1, 40, 130):
        assert_same_bits(rk.linear(x[:tokens], weight, **options), whole[:tokens])
