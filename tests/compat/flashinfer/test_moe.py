"""Each convention for quantized experts, against one reference on the values they stand for."""

import numpy as np
import pytest
import torch

import rtkernels as rk
from rtkernels.compat import flashinfer
from tests.compat.support import host, ints, normal, tensor
from tests.reference import activation, moe, quant

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 6, 128, 128, 4, 2
FP8_EXPERT = rk.Format("e4m3", (-1, -1))
INNER_QUANT = 3.0  # what a product's result is multiplied by, to be quantized for the next


def floats(values):
    return tensor(values, torch.float32)


class Operand:
    """`values`, and the `codes`, `scales` and `factor` (a global scale) that stand for them."""

    def __init__(self, rng, shape, format):
        x = rng.standard_normal(shape) / (shape[-1] ** 0.5 if len(shape) == 3 else 1)
        if format is None:
            self.codes = tensor(x, torch.bfloat16)
            self.values, self.scales, self.factor = host(self.codes), None, floats(1.0)
            return
        factor = rng.uniform(0.002, 0.004, shape[:-2]) if format == rk.NVFP4 else None
        q = quant.quantize(x, format, scale=factor)
        self.values, self.codes = quant.dequantize(q), tensor(q.values.view("u1"))
        self.scales = tensor(q.scales.view("u1") if q.scales.itemsize == 1 else q.scales)
        self.factor = floats(np.ones(shape[:-2]) if factor is None else factor)
        if format.element == "e4m3":
            self.codes = self.codes.view(torch.float8_e4m3fn)
        if format in (FP8_EXPERT, rk.FP8_TENSOR):
            self.scales, self.factor = None, self.scales.view(shape[:-2])

    def swizzled_scales(self):
        return flashinfer.block_scale_interleave(self.scales)


class Layer:
    """The second half of twice as many experts."""

    def __init__(self, rng, x_format=None, format=None):
        self.x = Operand(rng, (TOKENS, HIDDEN), x_format)
        self.first = Operand(rng, (EXPERTS, 2 * INNER, HIDDEN), format)
        self.second = Operand(rng, (EXPERTS, HIDDEN, INNER), format)
        self.logits = normal(rng, TOKENS, 2 * EXPERTS, dtype=torch.float32)
        self.biases = [normal(rng, EXPERTS, n, dtype=torch.float32) for n in (2 * INNER, HIDDEN)]
        self.swiglu = [floats(rng.uniform(0.5, 2, EXPERTS)) for _ in range(3)]
        self.route()

    def route(self, **options):
        self.weights, self.ids = moe.moe_route(host(self.logits), top_k=TOP_K, **options)

    def factors(self):
        """What undoes the scales of each product's operands."""
        return self.x.factor * self.first.factor, self.second.factor / INNER_QUANT

    def check(self, y, *, biases=(0, 0), kind="silu", weighs_input=False, tolerance=0.02):
        expected = np.zeros((TOKENS, HIDDEN))
        first_bias, second_bias = (host(b) * on for b, on in zip(self.biases, biases, strict=True))
        for token, choice in np.argwhere(self.ids >= EXPERTS):
            expert, weight = self.ids[token, choice] - EXPERTS, self.weights[token, choice]
            x = self.x.values[token] * (weight if weighs_input else 1)
            if kind == "relu2":
                inner = np.maximum(self.first.values[expert] @ x, 0) ** 2
            else:
                gate_up = np.roll(self.first.values[expert] @ x + first_bias[expert], INNER)
                swiglu = [host(constants)[expert] for constants in self.swiglu]
                inner = activation.gated_activation(gate_up, activation=kind, swiglu=swiglu)
            row = self.second.values[expert] @ inner + second_bias[expert]
            expected[token] += row * (1 if weighs_input else weight)
        assert y.dtype == torch.bfloat16
        assert expected.any()
        assert (np.abs(host(y) - expected) <= tolerance * np.abs(expected).max(1)[:, None]).all()

    def cutlass(self, scales, *, dtype=None, **options):
        weights = (w.codes.view(dtype or w.codes.dtype) for w in (self.first, self.second))
        routed = self.x.codes, ints(self.ids), floats(self.weights)
        (y,) = flashinfer.cutlass_fused_moe(
            *routed, *weights, torch.bfloat16, scales, ep_size=2, ep_rank=1, **options
        )
        return y


@pytest.mark.parametrize("tp_rank", [0, 1])
def test_cutlass_with_biases(rng, tp_rank):
    layer, out = Layer(rng), normal(rng, TOKENS, HIDDEN)
    biases = dict(fc1_expert_biases=layer.biases[0], fc2_expert_biases=layer.biases[1])
    assert layer.cutlass(None, tp_size=2, tp_rank=tp_rank, output=out, **biases) is out
    layer.check(out, biases=(1, tp_rank == 0))


def test_cutlass_without_a_gate(rng):
    layer = Layer(rng)
    layer.first = Operand(rng, (EXPERTS, INNER, HIDDEN), None)
    y = layer.cutlass(None, activation_type=flashinfer.fused_moe.ActivationType.Relu2)
    layer.check(y, kind="relu2")


def test_cutlass_mxfp4_interleaved_for_hopper(rng):
    layer, scales = Layer(rng, None, rk.MXFP4), []
    for w in layer.first, layer.second:
        w.codes = flashinfer.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(w.codes)
        scales.append(flashinfer.fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(w.scales))
    layer.check(layer.cutlass([s.view(torch.int32) for s in scales], use_w4_group_scaling=True))


@pytest.mark.parametrize(
    ("row", "column", "byte", "new_row", "word", "bits"),
    [
        (0, 0, 0x81, 0, 0, 1 << 31 | 1 << 6),
        (9, 14, 0x31, 9, 2, 1 << 29 | 1 << 26 | 1 << 13),
        (18, 53, 0x0C, 18, 13, 1 << 9 | 1 << 2),
    ],
)
def test_where_hoppers_interleave_puts_a_byte(row, column, byte, new_row, word, bits):
    codes, expected = np.zeros((1, 32, 64), "u1"), np.zeros((1, 32, 16), "u4")
    codes[0, row, column], expected[0, new_row, word] = byte, bits
    found = flashinfer.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(tensor(codes))
    np.testing.assert_array_equal(found.cpu().numpy().view("u4"), expected)


def test_cutlass_fp8(rng):
    layer = Layer(rng, rk.FP8_TENSOR, FP8_EXPERT)
    first, second = layer.factors()
    layer.check(layer.cutlass([first, floats(INNER_QUANT), second, layer.x.factor]))


def test_cutlass_fp8_blocks(rng):
    layer = Layer(rng, None, rk.FP8_BLOCK)
    y = layer.cutlass([layer.first.scales, layer.second.scales], use_deepseek_fp8_block_scale=True)
    layer.check(y, tolerance=0.1)


@pytest.mark.parametrize("x_format", [None, rk.NVFP4], ids=["bfloat16", "nvfp4"])
def test_cutlass_nvfp4(rng, x_format):
    layer = Layer(rng, x_format, rk.NVFP4)
    x_quant = 1 / layer.x.factor if x_format else floats(7.0)
    first = [x_quant, layer.first.swizzled_scales().view(torch.int32), layer.first.factor / x_quant]
    second = [floats(INNER_QUANT), layer.second.swizzled_scales(), layer.factors()[1]]
    x_scales = x_format and layer.x.swizzled_scales()
    layer.check(layer.cutlass(first + second, dtype=torch.int64, input_sf=x_scales))


def test_cutlass_mxfp4_with_fp8(rng):
    layer = Layer(rng, rk.FP8_TENSOR, rk.MXFP4)
    blocks, factors = [w.swizzled_scales() for w in (layer.first, layer.second)], layer.factors()
    scales = [blocks[0], factors[0], floats(INNER_QUANT), blocks[1], factors[1]]
    layer.check(layer.cutlass(scales, dtype=torch.int64))


def test_cutlass_mxfp4_with_mxfp8(rng):
    layer = Layer(rng, rk.MXFP8, rk.MXFP4)
    scales = [y for w in (layer.first, layer.second) for y in (w.swizzled_scales(), w.factor)]
    options = dict(use_mxfp8_act_scaling=True, input_sf=layer.x.swizzled_scales())
    layer.check(layer.cutlass(scales, dtype=torch.int64, **options))


def test_cutlass_mxfp4_with_swiglu_constants(rng):
    layer = Layer(rng, None, rk.MXFP4)
    scales = [w.scales.view(torch.int32) for w in (layer.first, layer.second)]
    swiglu = dict(zip(("swiglu_alpha", "swiglu_beta", "swiglu_limit"), layer.swiglu, strict=True))
    layer.check(layer.cutlass(scales, use_w4_group_scaling=True, **swiglu), kind="clamped_swiglu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cutlass_int4(rng, dtype):
    """Both products' inputs are rounded to FP8, which the reference does too."""

    def product(x, quants, weight, factor):
        return factor * weight @ quant.decode(quant.encode(x * host(quants), "e4m3"), "e4m3")

    format, hidden, inner = rk.Format("int4", (1, 128), "bfloat16"), 512, 256
    shapes = (EXPERTS, 2 * inner, hidden), (EXPERTS, hidden, inner)
    weights = [quant.quantize(rng.normal(0, 0.05, shape), format) for shape in shapes]
    codes = [tensor(w.values).view(torch.quint4x2) for w in weights]
    runs = [w.scales.reshape(EXPERTS, w.shape[1], -1, 2).swapaxes(1, 2) for w in weights]
    blocks = [tensor(np.float32(run), torch.bfloat16).flatten(2).view(dtype) for run in runs]
    quants = [tensor(rng.uniform(5, 20, width), dtype) for width in (hidden, inner)]
    factors, empty = floats(rng.uniform(0.05, 0.1, (2, EXPERTS))), floats([])
    x, ids = normal(rng, TOKENS, hidden, dtype=dtype), rng.integers(EXPERTS, size=(TOKENS, 1))

    def call(zeros, **options):
        scales = [*blocks, *quants, zeros, zeros, *factors]
        return flashinfer.cutlass_fused_moe(x, ints(ids), None, *codes, dtype, scales, **options)

    (y,), (first, second) = call(empty, use_w4_group_scaling=True), map(quant.dequantize, weights)
    for token, (expert,) in enumerate(ids):
        up_gate = product(host(x)[token], quants[0], first[expert], host(factors)[0, expert])
        rows = activation.gated_activation(np.roll(up_gate, inner))
        expected = product(rows, quants[1], second[expert], host(factors)[1, expert])
        np.testing.assert_allclose(host(y)[token], expected, atol=0.04 * np.abs(expected).max())
    for zeros, is_grouped in [(blocks[0], True), (empty, False)]:
        with pytest.raises(ValueError, match="does not take int4 weights with zeros, or without"):
            call(zeros, use_w4_group_scaling=is_grouped)


def shuffled(stack, tile=128, *, interleaves=False, shuffle=flashinfer.shuffle_matrix_a):
    matrices = stack.view(EXPERTS, stack.shape[1], -1)
    if interleaves:
        matrices = map(flashinfer.reorder_rows_for_gated_act_gemm, matrices)
    return torch.stack([shuffle(matrix, tile) for matrix in matrices]).view(stack.shape)


def sizes(groups=(None, None), scale=None):
    return 2 * EXPERTS, TOP_K, *groups, INNER, EXPERTS, EXPERTS, scale


ROUTERS = {
    "Default": dict(renormalize=False),
    "Renormalize": {},
    "DeepSeekV3": dict(scoring="sigmoid", num_groups=4, top_groups=2, scale=2.5),
    "Llama4": dict(scoring="sigmoid", renormalize=False),
    "RenormalizeNaive": {},
    "TopK": dict(scoring="none", renormalize=False),
}


@pytest.mark.parametrize("router", ROUTERS)
def test_trtllm_fp8_per_tensor(rng, router):
    layer, bias = Layer(rng, rk.FP8_TENSOR, FP8_EXPERT), normal(rng, 2 * EXPERTS, scale=0.3)
    layer.route(**ROUTERS[router], bias=host(bias) if router == "DeepSeekV3" else None)
    first, second = layer.factors()
    y = flashinfer.trtllm_fp8_per_tensor_scale_moe(
        *(layer.logits, bias, layer.x.codes),
        *(shuffled(layer.first.codes, interleaves=True), first * INNER_QUANT, first),
        *(shuffled(layer.second.codes), second, *sizes((4, 2), 2.5), router == "Llama4"),
        routing_method_type=flashinfer.RoutingMethodType[router],
    )
    layer.check(y, weighs_input=router == "Llama4")


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_trtllm_fp8_blocks(rng, is_shuffled):
    layer = Layer(rng, rk.FP8_GROUP, rk.FP8_BLOCK)
    weights = [
        y
        for w in (layer.first, layer.second)
        for y in (shuffled(w.codes, 64) if is_shuffled else w.codes, w.scales)
    ]
    x = layer.x.codes, layer.x.scales.T.contiguous()
    arguments = layer.logits, None, *x, *weights, *sizes(), 8, 1, is_shuffled
    y = flashinfer.trtllm_fp8_block_scale_moe(*arguments)
    layer.check(y, tolerance=0.1)
    with pytest.raises(ValueError, match="weight_layout is 1; expected 0 or 2"):
        flashinfer.trtllm_fp8_block_scale_moe(*arguments, weight_layout=1)

    weights[::2] = [torch.stack(codes.split(64, dim=2), dim=1) for codes in weights[::2]]
    arguments = layer.logits, None, *x, *weights, *sizes(), 8, 1, is_shuffled
    assert torch.equal(flashinfer.trtllm_fp8_block_scale_moe(*arguments, weight_layout=2), y)


def fp4_arguments(layer, has_constants):
    """Those after the routing's first. Biases, beta and limit are in the units of the sums."""
    first, second = layer.factors()
    alpha, beta, limit = layer.swiglu
    constants = [alpha, beta / first, limit / first] if has_constants else [None] * 3

    def product(w, bias, factor, **order):
        scales = shuffled(w.scales, shuffle=flashinfer.shuffle_matrix_sf_a, **order)
        bias = shuffled(bias / factor[:, None], **order)
        return shuffled(w.codes, **order), scales.view(torch.float8_e4m3fn), bias

    return (
        *(None, layer.x.codes, layer.x.scales),
        *(*product(layer.first, layer.biases[0], first, interleaves=True), *constants),
        *product(layer.second, layer.biases[1], second),
        *(
            first * INNER_QUANT,
            first,
            second,
            *sizes(),
            8,
            flashinfer.RoutingMethodType.Renormalize,
        ),
    )


def test_trtllm_nvfp4(rng):
    layer = Layer(rng, rk.NVFP4, rk.NVFP4)
    call, gelu = flashinfer.trtllm_fp4_block_scale_moe, flashinfer.GatedActType.GeGlu
    (y,) = call(layer.logits, *fp4_arguments(layer, True))
    layer.check(y, biases=(1, 1), kind="clamped_swiglu")
    (y,) = call(layer.logits, *fp4_arguments(layer, False), gated_act_type=gelu)
    layer.check(y, biases=(1, 1), kind="gelu")
    with pytest.raises(ValueError, match="does not take GeGlu with"):
        call(layer.logits, *fp4_arguments(layer, True), gated_act_type=gelu)


@pytest.mark.parametrize("x_format", [None, rk.MXFP8], ids=["bfloat16", "mxfp8"])
def test_trtllm_mxfp4_routed_and_unfinished(rng, x_format):
    layer = Layer(rng, x_format, rk.MXFP4)
    low = tensor(layer.weights, torch.bfloat16).view(torch.int16).int()
    arguments = ints(layer.ids) << 16 | low, *fp4_arguments(layer, False)
    y, weights, rows = flashinfer.trtllm_fp4_block_scale_routed_moe(*arguments, do_finalize=False)
    combined = moe.moe_combine(host(y), host(weights), host(rows).reshape(TOKENS, TOP_K))
    layer.check(tensor(combined, torch.bfloat16), biases=(1, 1))


@pytest.mark.parametrize(
    ("scales", "options", "message"),
    [
        (0, dict(min_latency_mode=True), "does not take min_latency_mode"),
        (8, dict(use_w4_group_scaling=True), "has 8 tensors; these weights need 2"),
        (
            1,
            dict(use_deepseek_fp8_block_scale=True),
            "quant_scales has 1 tensors; these weights need 2",
        ),
    ],
)
def test_wrong_arguments_are_named(rng, scales, options, message):
    with pytest.raises(ValueError, match=message):
        Layer(rng).cutlass([floats(1.0)] * scales, **options)
