import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.linear.test_checkpoints import act_order_stack
from tests.ops.linear.test_linear_quantized import INT2_ZEROS, INT4_16_ZEROS, name
from tests.ops.moe.test_grouped import gpu
from tests.reference import moe as reference
from tests.reference import quant
from tests.support import (
    ON_GPU,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    host,
    huge,
    normal,
    poisoned,
    rounding_error,
    xp,
)

EXPERTS, TOP_K = 8, 2
FP8_MATRIX = rk.Format("e4m3", (-1, -1))
TOKENS = [1, 9, gpu(150), gpu(1100)]  # by choice, sorted, and with ever taller tiles


class Layer:
    """Random arguments, and their exact values."""

    def __init__(
        self, rng, tokens, dtype="bfloat16", format=None, hidden=256, inner=128, gated=True
    ):
        self.x = normal(rng, (tokens, hidden), dtype)
        self.matrices, self.exact = [], []
        for shape in [(EXPERTS, (1 + gated) * inner, hidden), (EXPERTS, hidden, inner)]:
            values = rng.standard_normal(shape) * rng.uniform(0.5, 2, (EXPERTS, 1, 1))
            values = (values / np.sqrt(shape[-1])).astype(dtype)
            q = format and quant.quantize(values, format)
            self.matrices.append(rk.prepare_weight(quant.to_device(q)) if q else device(values))
            self.exact.append(quant.dequantize(q) if q else values.astype(np.float64))
        self.weights = device(rng.uniform(0.2, 1, (tokens, TOP_K)), "float32")
        self.ids = device(rng.random((tokens, EXPERTS)).argsort()[:, :TOP_K], "int32")

    def run(self, tokens=slice(None), **options):
        routing = self.weights[tokens], self.ids[tokens]
        return rk.fused_moe(self.x[tokens], *self.matrices, *routing, **options)

    def assert_gives(self, y, error=None, **options):
        """`error` is the most that each term is off by, relative to it: by default a rounding."""
        options = {k: host(v) if hasattr(v, "shape") else v for k, v in options.items()}
        routing = host(self.weights), host(self.ids)
        expected, terms = reference.fused_moe(host(self.x), *self.exact, *routing, **options)
        assert_close(y, expected, atol=4 * (error or rounding_error(y.dtype)) * terms)

    def check(self, **options):
        self.assert_gives(self.run(**options), **options)


@pytest.mark.parametrize("tokens", [*TOKENS, 330])
def test_matches_reference(rng, tokens):
    layer, out = Layer(rng, tokens, hidden=136, inner=72), Padded((tokens, 136), "bfloat16")
    assert layer.run(out=out.array) is out.array
    layer.assert_gives(out.array)
    out.assert_padding_untouched()
    assert layer.run(out=layer.x) is layer.x
    assert_same_bits(layer.x, out.array)


@pytest.mark.parametrize("tokens", [9, gpu(1100)])
@pytest.mark.parametrize(
    ("activation", "up_first", "shift"), [("clamped_swiglu", True, 0), ("gelu_tanh", False, 1)]
)
def test_options_and_views(rng, tokens, activation, up_first, shift):
    hidden, inner = 64 + shift, 40 + shift
    layer = Layer(rng, tokens, "float16", hidden=hidden, inner=inner)
    layer.x = assign(Padded(layer.x.shape, "float16", shift=shift).array, 3 * host(layer.x))
    layer.ids = assign(Padded(layer.ids.shape, "int64").array, host(layer.ids))
    layer.check(
        activation=activation,
        up_first=up_first,
        gate_up_bias=normal(rng, (EXPERTS, 2 * inner), "float16"),
        down_bias=normal(rng, (EXPERTS, hidden), "float32"),
    )


@pytest.mark.parametrize("tokens", [1, 330])
def test_ungated_experts_on_a_residual(rng, tokens):
    layer = Layer(rng, tokens, hidden=136, inner=72, gated=False)
    residual = normal(rng, (tokens, 136), "bfloat16")
    options = dict(activation="relu2", gated=False, residual=residual)
    y = layer.run(**options)
    layer.assert_gives(y, **options)
    assert_same_bits(layer.run(**options, out=residual), y)


@pytest.mark.parametrize(
    ("tokens", "activation", "limit"), [(330, "silu", 0.5), (9, "clamped_swiglu", 9.0)]
)
def test_a_limit_on_gates_and_ups(rng, tokens, activation, limit):
    layer = Layer(rng, tokens, hidden=136, inner=72)
    assign(layer.x, limit * host(layer.x))
    layer.check(activation=activation, gate_limit=limit)


@pytest.mark.parametrize("tokens", TOKENS)
def test_ids_of_no_expert_here_add_nothing(rng, tokens):
    layer = Layer(rng, tokens)
    ids = rng.integers(-1, 2 * EXPERTS, (tokens, TOP_K))
    ids[0, 0], ids[0, 1], ids[1::4] = 5, 2**31 - 1, -1
    assign(layer.ids, ids)
    assign(layer.weights, np.where(ids < 0, np.nan, host(layer.weights)))
    assign(layer.x[1::4], np.nan)
    layer.check(expert_offset=3)
    assert not host(layer.run(expert_offset=100)).any()


@pytest.mark.parametrize("tokens", TOKENS)
def test_a_map_names_the_experts_here(rng, tokens):
    layer, local = Layer(rng, tokens), np.array([-1, 7, 2, EXPERTS, 0, -5, 2, 5, -1, 1])
    ids = rng.integers(-2, len(local) + 2, (tokens, TOP_K))
    ids[0] = 1, len(local)
    assign(layer.ids, ids)
    y = layer.run(expert_map=assign(Padded(local.shape, "int32").array, local))
    assign(layer.ids, np.where((ids >= 0) & (ids < len(local)), local[ids % len(local)], -1))
    layer.assert_gives(y)


@pytest.mark.parametrize(
    ("input_quant", "format"), [(rk.FP8_TENSOR, FP8_MATRIX), (rk.NVFP4, rk.NVFP4)], ids=name
)
def test_tokens_without_an_expert_here_count_towards_no_scale(rng, input_quant, format):
    layer = Layer(rng, 6, format=format)
    assign(layer.ids[1:4], [[-1, -1], [EXPERTS, -1], [-1, 99]])
    assign(layer.x[1:4], 0)
    expected = layer.run(input_quant=input_quant)
    assign(layer.x[1:4], [[1e7], [np.nan], [np.inf]])
    assert_same_bits(layer.run(input_quant=input_quant), expected)
    assert (host(expected).any(1) == [1, 0, 0, 0, 1, 1]).all()


@pytest.mark.parametrize("tokens", [1, 9, 330])
@pytest.mark.parametrize(
    ("x_size", "down_size", "weight_size"),
    [(1, 1, 1), (1e3, 1e-4, 1), (1e-3, 1e4, 1), (1e2, 1e2, 1e-4)],
    ids=["ordinary", "large between", "small between", "large before the sum"],
)
def test_float16_keeps_its_accuracy_at_any_size(rng, tokens, x_size, down_size, weight_size):
    layer = Layer(rng, tokens, "float16", hidden=136, inner=72)
    for array, size in (
        (layer.x, x_size),
        (layer.matrices[1], down_size),
        (layer.weights, weight_size),
    ):
        assign(array, size * host(array))
    layer.exact[1] = host(layer.matrices[1])
    layer.check()


def test_float16_with_quantized_inputs_does_not_overflow(rng):
    layer = Layer(rng, 9, "float16", FP8_MATRIX)
    assign(layer.x, 1e3 * host(layer.x))
    assign(layer.weights, 1e-4 * host(layer.weights))
    layer.assert_gives(layer.run(input_quant=rk.FP8_ROW), 0.12)


@pytest.mark.parametrize(
    ("tokens", "dtype", "input_quant"),
    [(1, "float16", None), (9, "bfloat16", rk.FP8_TENSOR), gpu(330, "float16", None)],
    ids=name,
)
def test_experts_in_act_order(rng, tokens, dtype, input_quant):
    layer = Layer(rng, tokens, dtype, hidden=96, inner=40)
    for i, shape in enumerate([(80, 96), (96, 40)]):
        matrices, layer.exact[i] = act_order_stack(rng, EXPERTS, *shape)
        layer.matrices[i] = rk.prepare_weight(matrices)
    assign(layer.ids[:1, :1], -1)
    layer.assert_gives(layer.run(input_quant=input_quant), 0.12 if input_quant else 1e-3)


@pytest.mark.parametrize("tokens", [9, gpu(330)])
def test_gates_and_ups_with_global_scales_of_their_own(rng, tokens):
    layer = Layer(rng, tokens, format=rk.NVFP4)
    factors, gate_up = rng.uniform(0.5, 2, (EXPERTS, 2)).repeat(128, 1), layer.matrices[0]
    global_scale = device(factors * host(gate_up.global_scale), "float32")
    layer.matrices[0] = dataclasses.replace(gate_up, global_scale=global_scale)
    layer.exact[0] *= factors[..., None]
    layer.check()


@pytest.mark.parametrize("tokens", TOKENS)
def test_every_choice_is_one_expert(rng, tokens):
    layer = Layer(rng, tokens)
    assign(layer.ids, EXPERTS - 1)
    for matrices in layer.matrices:
        assign(matrices[:-1], np.nan)
    layer.check()


@pytest.mark.parametrize(
    ("format", "tokens"),
    [
        (rk.INT4_GROUP, 9),
        (rk.MXFP4, 1),
        (INT4_16_ZEROS, 9),
        gpu(INT2_ZEROS, 9),
        gpu(rk.INT4_GROUP, 700),
        gpu(rk.NVFP4, 150),
    ],
    ids=name,
)
def test_quantized_weights(rng, tokens, format):
    Layer(rng, tokens, format=format).check()


def from_parts(layer, input_quant, scales):
    order = rk.moe_sort(layer.ids, num_experts=EXPERTS)
    y = rk.gather_rows(layer.x, order.tokens)
    gate = dict(activation="silu", gated=True)
    for matrices, scale, options in zip(layer.matrices, scales, [gate, {}], strict=True):
        y = rk.quantize(y, input_quant, scale=scale)
        y = rk.grouped_linear(y, matrices, order.offsets, **options)
    return rk.moe_combine(y, layer.weights, order.rows)


@pytest.mark.parametrize(
    ("input_quant", "format", "scales", "tokens", "error"),
    [
        (rk.FP8_GROUP, rk.FP8_BLOCK, (None, None), 1, 0.12),
        (rk.FP8_TENSOR, FP8_MATRIX, (None, None), 1, 0.12),
        gpu(rk.FP8_GROUP, rk.FP8_BLOCK, (None, None), 700, 0.12),
        gpu(rk.FP8_ROW, FP8_MATRIX, (None, None), 700, 0.12),
        gpu(rk.FP8_TENSOR, rk.INT4_GROUP, (0.02, 0.2), 150, 0.12),
        gpu(rk.NVFP4, rk.NVFP4, (None, 0.1), 9, 0.45),
    ],
    ids=name,
)
def test_quantized_inputs(rng, tokens, input_quant, format, scales, error):
    """The reference does not quantize, so the close check is against the parts."""
    layer = Layer(rng, tokens, format=format)
    assign(layer.ids[:1, :1], -1)
    y = layer.run(input_quant=input_quant, input_scales=scales)
    layer.assert_gives(y, error)
    assert_same_bits(y, from_parts(layer, input_quant, scales))
    x = rk.quantize(layer.x, input_quant, scale=scales[0])
    options = dict(input_quant=input_quant, input_scales=(None, scales[1]))
    assert_same_bits(rk.fused_moe(x, *layer.matrices, layer.weights, layer.ids, **options), y)


@pytest.mark.parametrize(
    ("format", "input_quant"),
    [(None, None), (rk.INT4_GROUP, rk.FP8_ROW), gpu(rk.FP8_BLOCK, rk.FP8_GROUP)],
    ids=name,
)
def test_batch_invariance(rng, format, input_quant):
    layer = Layer(rng, 900 if ON_GPU else 12, format=format, hidden=1024)
    options = dict(batch_invariant=True, input_quant=input_quant)
    whole = layer.run(**options)
    for tokens in (slice(3, 4), slice(2, 7), slice(5, 150)):
        assert_same_bits(layer.run(tokens, **options), whole[tokens])


@pytest.mark.parametrize("tokens", [9, gpu(1100)])
def test_far_rows(rng, tokens):
    layer = Layer(rng, tokens)
    with huge((tokens, 2**29 // tokens * 5 // 8 * 8), "bfloat16") as whole:
        layer.x = assign(whole[:, :256], host(layer.x))
        layer.check()


def test_experts_of_no_width_give_their_bias(rng):
    Layer(rng, 9, inner=0).check(down_bias=normal(rng, (EXPERTS, 256), "float32"))


def test_no_weights_are_ones(rng):
    layer = Layer(rng, 9)
    assign(layer.weights, 1)
    assert_same_bits(rk.fused_moe(layer.x, *layer.matrices, None, layer.ids), layer.run())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", TOKENS)
def test_a_graph_replays_under_new_routing(rng, tokens):
    layer, logits = Layer(rng, tokens), poisoned((tokens, EXPERTS), "float32")
    out = poisoned(layer.x.shape, "bfloat16")
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        rk.moe_route(logits, top_k=TOP_K, out=(layer.weights, layer.ids))
        layer.run(out=out)
        graph = stream.end_capture()
        for skew in (0, 5, -1):
            assign(logits, rng.standard_normal(logits.shape) + skew * np.arange(EXPERTS))
            graph.launch()
            layer.assert_gives(out)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"down": poisoned((2, 32, 8), "float16")}, ValueError, "gate_up has shape"),
        (lambda: {"down": poisoned((2, 32, 32), "bfloat16")}, TypeError, "down has dtype"),
        (lambda: {"weights": poisoned((3, 1), "float32")}, ValueError, "weights has shape"),
        (lambda: {"expert_ids": poisoned((2, 2), "int32")}, ValueError, "expert_ids has shape"),
        (lambda: {"down_bias": poisoned(32, "float32")}, ValueError, "down_bias has shape"),
        (lambda: {"input_quant": rk.FP8_ROW}, TypeError, "gate_up has dtype float16; with e4m3"),
        (lambda: {"input_quant": rk.FP8_BLOCK}, ValueError, "input_quant has blocks of"),
        (lambda: {"expert_map": poisoned(4, "float32")}, TypeError, "expert_map has dtype"),
        (
            lambda: {"expert_map": poisoned(4, "int32"), "expert_offset": 2},
            ValueError,
            "both given",
        ),
        (lambda: {"gated": False}, ValueError, "gate_up has shape"),
        (lambda: {"gated": False, "up_first": True}, ValueError, "no gates"),
        (lambda: {"gated": False, "gate_limit": 1.0}, ValueError, "gate_limit is 1.0"),
        (lambda: {"gate_limit": 0.0}, ValueError, "gate_limit is 0.0"),
        (lambda: {"residual": poisoned((3, 8), "float32")}, ValueError, "residual has shape"),
        (lambda: {"input_scales": (1.0, None)}, ValueError, "nothing to quantize"),
        (lambda: {"input_quant": rk.NVFP4, "batch_invariant": True}, ValueError, "all tokens"),
    ],
)
def test_wrong_arguments(wrong, error, message):
    shapes = dict(x=(3, 32), gate_up=(2, 64, 32), down=(2, 32, 32), weights=(3, 2))
    arrays = {name: poisoned(shape, "float16") for name, shape in shapes.items()}
    with pytest.raises(error, match=message):
        rk.fused_moe(**{**arrays, "expert_ids": poisoned((3, 2), "int32"), **wrong()})


@pytest.mark.parametrize("format", [None, rk.MXFP4], ids=name)
def test_one_token_of_deep_and_narrow_experts(rng, format):
    """Their usual tiles would leave SMs idle."""
    Layer(rng, 1, format=format, hidden=2304, inner=32).check()
