"""Grouped products in each kind of the Hopper GEMM's tiles, whatever the chooser prefers."""

import pytest

import rtkernels as rk
from rtkernels.ops.linear.sm90.core import Tiles
from rtkernels.ops.moe import product
from rtkernels.ops.moe.sm90.tiles import SHORT_TILES, TALL_TILES
from tests.ops.linear.test_linear_quantized import FP8_GROUP_TRANSPOSED, INT4_32_ZEROS, operand
from tests.ops.moe.test_fused import EXPERTS, Layer
from tests.ops.moe.test_grouped import assert_groups, offsets_of
from tests.support import assert_same_bits, assign, host, normal

pytestmark = pytest.mark.hopper


@pytest.fixture(autouse=True)
def _forced(monkeypatch, tiles):
    monkeypatch.setattr(product, "choose_tiles", lambda *_: tiles)


@pytest.mark.parametrize(
    "tiles", [Tiles(128, 256, peers=2), Tiles(160, 64, weights_are_a=True, peers=2)], ids=str
)
def test_gathered_groups_of_every_size(rng, tiles):
    layer = Layer(rng, 700, hidden=328, inner=136)
    assign(layer.ids, (rng.geometric(0.45, layer.ids.shape) - 1) % EXPERTS)
    layer.check(down_bias=normal(rng, (EXPERTS, 328), "float32"))


@pytest.mark.parametrize(
    ("tiles", "dtype", "format"),
    [(SHORT_TILES, "float16", INT4_32_ZEROS), (TALL_TILES, "bfloat16", rk.MXFP4)],
    ids=["short", "tall"],
)
def test_4_bit_groups_that_fill_any_part_of_a_tile(rng, tiles, dtype, format):
    layer = Layer(rng, 330, dtype, format, hidden=608, inner=160)
    assign(layer.ids, (rng.geometric(0.4, layer.ids.shape) - 1) % EXPERTS)
    layer.ids[::7, 0] = -1
    layer.check(down_bias=normal(rng, (EXPERTS, 608), "float32"))


@pytest.mark.parametrize("tiles", [Tiles(128, 256)], ids=str)
def test_gathered_scales_give_the_bits_of_those_in_order(rng, tiles):
    layer = Layer(rng, 200, format=rk.FP8_BLOCK, hidden=1152)
    x, order = rk.quantize(layer.x, rk.FP8_GROUP), rk.moe_sort(layer.ids, num_experts=EXPERTS)
    in_order = rk.quantize(rk.gather_rows(layer.x, order.tokens), rk.FP8_GROUP)
    gate_up, down = layer.matrices
    inner = rk.grouped_linear(in_order, gate_up, order.offsets, activation="silu", gated=True)
    y = rk.grouped_linear(rk.quantize(inner, rk.FP8_GROUP), down, order.offsets)
    fused = rk.fused_moe(x, gate_up, down, layer.weights, layer.ids, input_quant=rk.FP8_GROUP)
    assert_same_bits(fused, rk.moe_combine(y, layer.weights, order.rows))


@pytest.mark.parametrize("tiles", [Tiles(128, 256)], ids=str)
def test_rows_that_overflow_float16_beside_rows_that_do_not(rng, tiles):
    layer = Layer(rng, 300, "float16", hidden=136, inner=72)
    assign(layer.x[::40], 2e3 * host(layer.x[::40]))
    assign(layer.weights[::40], 1e-4)
    layer.check()


@pytest.mark.parametrize("tiles", [Tiles(64, 32), Tiles(128, 32, peers=2)], ids=str)
def test_many_draws_of_tiles_with_one_step(rng, tiles):
    sizes = rng.choice([0, 1, 16, 63, 129, 270], 400)
    x, weights = normal(rng, (sizes.sum(), 64), "bfloat16"), normal(rng, (400, 224, 64), "bfloat16")
    y = rk.grouped_linear(x, weights, offsets_of(sizes))
    assert_groups(y, host(x), host(weights), sizes)


@pytest.mark.parametrize("tiles", [Tiles(128, 256, peers=2)], ids=str)
def test_scales_of_aligned_and_other_groups_in_turns(rng, tiles):
    sizes = [256, 130, 40, 302, 0, 129, 3, 388] * 6
    x, x_values = operand(rng, (sum(sizes), 1152), FP8_GROUP_TRANSPOSED)
    weights, weight_values = operand(rng, (len(sizes), 512, 1152), rk.FP8_BLOCK)
    y = rk.grouped_linear(x, weights, offsets_of(sizes))
    assert_groups(y, x_values, weight_values, sizes)
