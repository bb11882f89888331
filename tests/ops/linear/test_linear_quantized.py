import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.linear import choice, portable_choice
from rtkernels.ops.linear.api import Linear
from rtkernels.runtime.recording import record
from tests.reference import linear as reference
from tests.reference import quant
from tests.reference.norm import rmsnorm
from tests.support import (
    ON_GPU,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    host,
    normal,
    rounding_error,
)

FP8_E5M2 = rk.Format("e5m2", -1)
INT8_ZEROS = rk.Format("int8", (1, -1), zero_point=True)
INT8_GROUP_ZEROS = rk.Format("int8", (1, 96), "bfloat16", zero_point=True)
INT4_32_ZEROS = rk.Format("int4", (1, 32), "float16", zero_point=True)
INT4_ROW = rk.Format("int4", (1, -1))
INT2_ZEROS = rk.Format("int2", (1, 64), "float16", zero_point=True)
INT4_16_ZEROS = rk.Format("int4", (1, 16), "float16", zero_point=True)
FP8_GROUP_TRANSPOSED = rk.Format("e4m3", (1, 128), scale_layout="transposed")


def operand(rng, shape, format):
    """An argument and its exact values. Each run of 16 has its own size, so no scales are alike."""
    sizes = rng.uniform(0.3, 2, (*shape[:-1], shape[-1] // 16 + 1)).repeat(16, -1)
    values = (rng.standard_normal(shape) + 0.2) * sizes[..., : shape[-1]]
    if isinstance(format, str):
        array = device(values, format)
        return array, host(array)
    q = quant.quantize(values, format)
    return quant.to_device(q), quant.dequantize(q)


def assert_is_product(y, x, weight, rtol=None, **options):
    """Hopper's FP8 units sum to 14 bits, and its core may scale weights in 16.

    Nothing else rounds but the float32 sums, which tensor cores truncate.
    """
    error = 2e-3 if rk.device_info().hopper else 4e-6 if ON_GPU else 2e-6
    expected = reference.linear(x, weight, **options)
    terms = np.sqrt(np.square(x) @ np.square(weight).T).max()
    assert_close(
        y, expected, rtol=rtol, atol=4 * error * (terms**2 if options.get("gated") else terms)
    )


PAIRS = [
    ("bfloat16", rk.INT4_GROUP),
    ("float16", INT4_32_ZEROS),
    ("bfloat16", INT8_GROUP_ZEROS),
    ("bfloat16", INT2_ZEROS),
    ("bfloat16", rk.FP8_BLOCK),
    ("bfloat16", rk.NVFP4),
    ("bfloat16", rk.MXFP4),
    (FP8_E5M2, rk.FP8_TENSOR),
    (rk.FP8_ROW, rk.FP8_ROW),
    (FP8_GROUP_TRANSPOSED, rk.FP8_BLOCK),
    (rk.MXFP8, rk.MXFP4),
    (rk.FP8_TENSOR, rk.INT4_GROUP),
    (rk.INT8_ROW, rk.INT8_ROW),
    (INT8_ZEROS, INT8_ZEROS),
    (INT8_ZEROS, INT4_32_ZEROS),
    (rk.NVFP4, rk.NVFP4),
]


def name(format):
    return f"{format.element}{format.block}" if isinstance(format, rk.Format) else None


@pytest.mark.parametrize("tokens", [11, pytest.param(40, marks=pytest.mark.gpu), 130])
@pytest.mark.parametrize(("x_format", "weight_format"), PAIRS, ids=name)
def test_pairs_match_reference(rng, x_format, weight_format, tokens):
    x, x_values = operand(rng, (tokens, 704), x_format)
    weight, weight_values = operand(rng, (136, 704), weight_format)
    assert_is_product(rk.linear(x, weight, out_dtype="float32"), x_values, weight_values)


@pytest.mark.parametrize(
    ("x_format", "weight_format", "tokens"),
    [
        ("bfloat16", rk.INT4_GROUP, 3),
        ("bfloat16", INT4_32_ZEROS, 130),
        ("float16", rk.NVFP4, 1),
        ("bfloat16", INT4_16_ZEROS, 40),
        (INT8_ZEROS, INT4_32_ZEROS, 3),
        (INT8_ZEROS, INT4_32_ZEROS, 1),
        (rk.FP8_ROW, INT4_ROW, 3),
        (rk.NVFP4, rk.NVFP4, 3),
    ],
    ids=name,
)
def test_prepared_weights(rng, x_format, weight_format, tokens):
    x, x_values = operand(rng, (tokens, 352), x_format)
    weight, weight_values = operand(rng, (72, 352), weight_format)
    prepared = rk.prepare_weight(weight)
    assert prepared is not weight
    assert (prepared.shape, prepared.format) == (weight.shape, weight.format)
    assert rk.prepare_weight(prepared) is prepared
    assert_is_product(rk.linear(x, prepared, out_dtype="float32"), x_values, weight_values)


@pytest.mark.parametrize(("format", "depth"), [(rk.FP8_ROW, 64), (rk.INT4_GROUP, 48)])
def test_weights_that_gain_nothing_are_not_repacked(rng, format, depth):
    weight, _ = operand(rng, (8, depth), format)
    assert rk.prepare_weight(weight) is weight


@pytest.mark.parametrize(
    ("x_format", "weight_format", "depth"),
    [(INT8_ZEROS, INT8_ZEROS, 77), (INT8_ZEROS, INT4_32_ZEROS, 74), ("float16", rk.NVFP4, 42)],
    ids=name,
)
def test_odd_sizes_and_views(rng, x_format, weight_format, depth):
    def padded(q):
        arrays = {field: getattr(q, field) for field in ("values", "scales", "zeros")}
        views = {
            field: assign(Padded(array.shape, array.dtype, shift=1).array, host(array))
            for field, array in arrays.items()
            if array is not None
        }
        return dataclasses.replace(q, **views)

    x, x_values = operand(rng, (2, 3, depth), x_format)
    weight, weight_values = operand(rng, (21, depth), weight_format)
    x = x if isinstance(x_format, str) else padded(x)
    assert_is_product(rk.linear(x, padded(weight)), x_values, weight_values)


@pytest.mark.parametrize("tokens", [3, pytest.param(130, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("x_format", "weight_format", "in_float", "depth"),
    [
        (INT8_GROUP_ZEROS, INT8_ZEROS, "x", 333),
        (INT8_ZEROS, INT4_32_ZEROS, "x weight", 330),
        (INT8_ZEROS, INT8_ZEROS, "weight", 333),
        ("bfloat16", INT4_32_ZEROS, "weight", 352),
        (INT8_ZEROS, INT4_16_ZEROS, "x weight", 330),
    ],
    ids=name,
)
def test_float_zero_points(rng, x_format, weight_format, in_float, depth, tokens):
    def shifted(role, rows, format):
        q, values = operand(rng, (rows, depth), format)
        if role not in in_float:
            return q, values
        q = dataclasses.replace(q, zeros=device(rng.normal(0, 200, q.zeros.shape), "float32"))
        return q, quant.dequantize(quant.to_host(q))

    x, x_values = shifted("x", tokens, x_format)
    weight, weight_values = shifted("weight", 40, weight_format)
    y = rk.linear(x, rk.prepare_weight(weight), out_dtype="float32")
    assert_is_product(y, x_values, weight_values, rtol=1e-5)


@pytest.mark.parametrize(
    ("x_format", "weight_format"),
    [
        ("float16", rk.Format("int2", (1, 48), "bfloat16", zero_point=True)),
        (rk.Format("e4m3", (1, 16)), rk.Format("e2m1", (1, 16), "e8m0")),
    ],
    ids=name,
)
def test_groups_that_end_within_a_run(rng, x_format, weight_format):
    x, x_values = operand(rng, (3, 312), x_format)
    weight, weight_values = operand(rng, (24, 312), weight_format)
    assert_is_product(rk.linear(x, weight, out_dtype="float32"), x_values, weight_values)


@pytest.mark.parametrize("tokens", [3, 40])
def test_every_int8_zero_point_is_exact_in_bfloat16(rng, tokens):
    weight = quant.quantize(rng.standard_normal((256, 64)), INT4_32_ZEROS)
    weight.scales[:], weight.zeros[:] = 1, np.arange(-128, 128)[:, None]
    x = device(np.eye(tokens, 64), "bfloat16")
    y = rk.linear(x, rk.prepare_weight(quant.to_device(weight)), out_dtype="float32")
    assert_close(y, quant.dequantize(weight).T[:tokens], rtol=0)


@pytest.mark.parametrize(("x_format", "tokens"), [("bfloat16", 40), (rk.NVFP4, 3)], ids=name)
def test_a_global_scale_for_each_row(rng, x_format, tokens):
    def rescaled(rows, format, dtype):
        q, values = operand(rng, (rows, 128), format)
        if isinstance(format, str):
            return q, values
        q = dataclasses.replace(q, global_scale=device(rng.uniform(1e-4, 1e-3, rows), dtype))
        values = quant.dequantize(quant.to_host(q))
        assert_close(rk.dequantize(q, dtype="float32"), values)
        return q, values

    x, x_values = rescaled(tokens, x_format, "float32")
    weight, weight_values = rescaled(48, rk.NVFP4, "bfloat16")
    options = dict(activation="relu", gated=True)
    y = rk.linear(x, rk.prepare_weight(weight), **options)
    assert_is_product(y, x_values, weight_values, **options)


def test_scales_in_another_float_dtype_than_their_format_names(rng):
    x = normal(rng, (3, 256), "bfloat16")
    weight, values = operand(rng, (24, 256), rk.Format("int4", (1, 128), "bfloat16"))
    weight = dataclasses.replace(weight, format=rk.INT4_GROUP)
    assert_close(rk.dequantize(weight, dtype="float32"), values)
    assert_is_product(rk.linear(x, rk.prepare_weight(weight)), host(x), values)


def test_scales_come_before_bias_and_gate_when_the_depth_is_split(rng):
    x, x_values = operand(rng, (3, 4096), rk.FP8_ROW)
    weight, weight_values = operand(rng, (40, 4096), rk.FP8_ROW)
    weight, bias = dataclasses.replace(weight, global_scale=1 / 64), normal(rng, 40, "float32")
    options = dict(activation="silu", gated=True)
    y = rk.linear(x, weight, bias=bias, **options)
    assert y.dtype == "bfloat16"
    assert_is_product(y, x_values, weight_values / 64, bias=host(bias), **options)


@pytest.mark.parametrize(
    ("x_format", "weight_format"),
    [("float16", "float16"), (rk.FP8_GROUP, rk.FP8_BLOCK), ("bfloat16", rk.INT4_GROUP)],
    ids=name,
)
def test_batched(rng, x_format, weight_format):
    x, x_values = operand(rng, (5, 3, 256), x_format)
    weight, weight_values = operand(rng, (3, 136, 256), weight_format)
    if isinstance(weight, rk.Quantized):
        factors = np.float32([1, 0.5, 3])
        weight = rk.prepare_weight(dataclasses.replace(weight, global_scale=device(factors)))
        weight_values = weight_values * factors[:, None, None]
    bias = normal(rng, (3, 136), "float32")
    y = rk.batched_linear(x, weight, bias=bias)
    for head in range(3):
        assert_is_product(y[:, head], x_values[:, head], weight_values[head], bias=host(bias)[head])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 11, 24, 40])
@pytest.mark.parametrize(
    ("x_format", "weight_format"),
    [("float16", "float16"), ("bfloat16", INT4_32_ZEROS), (rk.FP8_GROUP, rk.FP8_BLOCK)],
    ids=name,
)
def test_every_portable_choice(rng, monkeypatch, x_format, weight_format, tokens):
    """Which of them a call gets depends on the card, the shape and `autotune`."""

    def chosen(problem, card):
        left.extend(portable_choice.configs(problem, card) if not tried else [])
        tried.append(left.pop())
        return tried[-1]

    left, tried = [], []
    x, x_values = operand(rng, (tokens, 2176), x_format)
    weight, weight_values = operand(rng, (264, 2176), weight_format)
    monkeypatch.setattr(choice, "chosen", chosen)
    while left or not tried:
        y = rk.linear(x, weight, out_dtype="float32")
        Linear._plans.clear()
        assert_is_product(y, x_values, weight_values)
    assert len(tried) > 1


@pytest.mark.parametrize("depth", [2**17 - 16, 2**17 + 16])
def test_int8_sums_at_the_edge_of_int32(depth):
    codes = rk.Quantized(
        device(np.full((1, depth), -128), "int8"), device([[1.0]], "float32"), rk.INT8_ROW
    )
    y = rk.linear(codes, codes, out_dtype="float32", batch_invariant=True)
    assert_close(y, [[2.0**14 * depth]])


def test_partial_sums_beyond_the_range_of_float16():
    values = np.repeat([[3000.0, -3000.0]], 256, axis=1)
    weight = quant.to_device(quant.quantize(values, rk.Format("int4", (1, 32), "float16")))
    assert_close(rk.linear(device(np.full((1, 512), 1000.0), "float16"), weight), [[0.0]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_nvfp4_code_and_scale_is_exact(dtype):
    codes = np.tile(np.arange(16, dtype=np.uint8), (127, 4))
    scales = np.arange(127, dtype=np.uint8)[:, None].repeat(4, 1)
    weight = rk.Quantized(codes[:, ::2] | codes[:, 1::2] << 4, scales, rk.NVFP4)
    y = rk.linear(device(np.eye(16, 64), dtype), quant.to_device(weight), out_dtype="float32")
    assert_close(y, quant.dequantize(weight).T[:16], rtol=0)


@pytest.mark.parametrize(
    ("x_format", "weight_format"),
    [("bfloat16", rk.INT4_GROUP), (rk.FP8_GROUP, rk.FP8_BLOCK), (rk.FP8_ROW, rk.INT4_GROUP)],
    ids=name,
)
def test_batch_invariant(rng, x_format, weight_format):
    x, _ = operand(rng, (130, 2048), x_format)
    weight, _ = operand(rng, (24, 2048), weight_format)
    is_plain = isinstance(x_format, str)
    rows = (x if is_plain else x.values)[:3]
    unaligned = assign(Padded(rows.shape, rows.dtype, shift=1).array, host(rows))
    options = dict(batch_invariant=True, out_dtype="float32")
    expected = rk.linear(x, weight, **options)[:3]
    for values in rows, unaligned:
        few = values if is_plain else rk.Quantized(values, x.scales[:3], x_format)
        assert_same_bits(rk.linear(few, weight, **options), expected)


@pytest.mark.hopper
@pytest.mark.parametrize("x_format", [rk.MXFP8, rk.NVFP4, INT8_ZEROS], ids=name)
def test_codes_that_hopper_widens_stay_exact(rng, x_format):
    x, x_values = operand(rng, (2, 65, 96), x_format)
    identity = np.eye(96, dtype=np.uint8) * (2 if x_format == rk.NVFP4 else 1)
    format = rk.Format("e2m1" if x_format == rk.NVFP4 else "int4", -1)
    codes = device(identity[:, ::2] | identity[:, 1::2] << 4)
    call = rk.linear, (x, rk.Quantized(codes, device([1], "float32"), format))
    assert [kernel.name for _, kernel in record(*call)] == ["copy_x", "linear_sm90"]
    assert_close(rk.linear(*call[1], out_dtype="float32"), x_values)


def test_no_tokens_or_no_depth():
    def empty(rows, depth):
        codes, scales = np.zeros((rows, depth)), np.ones((rows, depth // 128))
        return rk.Quantized(device(codes, "uint8"), device(scales, "float32"), rk.FP8_GROUP)

    assert rk.linear(empty(0, 128), empty(8, 128)).shape == (0, 8)
    assert_close(rk.linear(empty(11, 0), empty(8, 0)), np.zeros((11, 8)))


@pytest.mark.parametrize(
    ("x_format", "weight_format", "error", "message"),
    [
        (rk.FP8_ROW, rk.INT8_ROW, TypeError, "weight has int8 codes; with e4m3 codes in x"),
        (rk.INT8_ROW, "float16", TypeError, "weight has dtype float16; with int8 codes in x"),
        (rk.NVFP4, rk.INT4_GROUP, TypeError, "expected a Quantized with e2m1 codes"),
        (rk.INT4_GROUP, rk.INT4_GROUP, TypeError, "x has int4 codes"),
        (rk.FP8_BLOCK, rk.FP8_BLOCK, ValueError, r"x has blocks of \(128, 128\)"),
        ("float16", rk.Format("int4", (1, 8)), ValueError, "weight has groups of 8"),
        (
            "float16",
            rk.Format("e2m1", (1, 16), "e4m3", scale_layout="swizzled_128x4"),
            ValueError,
            "weight has the scale layout swizzled_128x4",
        ),
    ],
)
def test_mismatched_formats_are_refused_by_name(rng, x_format, weight_format, error, message):
    with pytest.raises(error, match=message):
        rk.linear(operand(rng, (4, 256), x_format)[0], operand(rng, (8, 256), weight_format)[0])


@pytest.mark.parametrize(
    ("dtype", "format"), [("bfloat16", rk.FP8_BLOCK), ("float16", INT4_32_ZEROS)], ids=name
)
def test_one_token_is_normalized_within_the_product(rng, dtype, format):
    x, norm_weight = normal(rng, (1, 704), dtype), normal(rng, 704, dtype)
    assign(x, 5000 * host(x))  # times the norm's weight, float16 could not hold it
    weight, values = operand(rng, (136, 704), format)
    call = rk.linear, [x, rk.prepare_weight(weight)], dict(norm_weight=norm_weight)
    assert "rmsnorm" not in [kernel.name for _, kernel in record(*call)]
    expected = reference.linear(rmsnorm(host(x), host(norm_weight)), values)
    y = rk.linear(*call[1], **call[2])
    assert_close(y, expected, atol=3 * rounding_error(dtype) * np.abs(expected).max())


def test_mismatched_shapes_are_refused_by_name(rng):
    x, weight = operand(rng, (4, 256), rk.FP8_GROUP)[0], operand(rng, (8, 256), rk.INT4_GROUP)[0]
    with pytest.raises(ValueError, match=r"x.scales has shape \[4, 1\]; expected \[4, 2\]"):
        rk.linear(dataclasses.replace(x, scales=x.scales[:, :1]), weight)
    with pytest.raises(ValueError, match=r"weight.scales has shape \[2, 8\]; expected \[8, 2\]"):
        rk.linear(x, dataclasses.replace(weight, scales=weight.scales.T))
    with pytest.raises(ValueError, match=r"weight has shape \[8, 256\]; expected .*, 128\]"):
        rk.linear(normal(rng, (4, 128), "float16"), rk.prepare_weight(weight))
    with pytest.raises(TypeError, match="norm_weight is given, but x is a Quantized"):
        rk.linear(x, weight, norm_weight=normal(rng, 256, "float16"))
    with pytest.raises(ValueError, match=r"weight has shape \[2, 8, 16\]; expected \[3, "):
        rk.batched_linear(normal(rng, (4, 3, 16), "float16"), normal(rng, (2, 8, 16), "float16"))
