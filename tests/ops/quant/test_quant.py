import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from rtkernels import Format
from tests.quant_support import (
    ASYMMETRIC_INT4,
    FIELDS,
    activations,
    assert_identical,
    in_layout,
    poisoned_like,
)
from tests.reference import quant as reference
from tests.support import (
    ON_GPU,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    poisoned,
)


def assert_round_trip(x, format, dtype="float32", **options):
    q = rk.quantize(x, format, **options)
    on_host = {name: fetch(a) if hasattr(a, "shape") else a for name, a in options.items()}
    expected = reference.quantize(host(x), format, **on_host)
    assert_identical(q, expected)
    assert_close(rk.dequantize(q, dtype=dtype), reference.dequantize(expected))


@pytest.mark.parametrize(
    ("format", "shape", "dtype"),
    [
        (rk.FP8_GROUP, (5, 1000), "bfloat16"),
        (rk.FP8_ROW, (5, 1000), "float16"),
        (rk.FP8_ROW, (2, 33000), "bfloat16"),
        (rk.FP8_TENSOR, (2, 3, 1000), "bfloat16"),
        (rk.FP8_BLOCK, (2, 130, 200), "bfloat16"),
        (rk.INT8_ROW, (37, 7), "float32"),
        (rk.INT4_GROUP, (5, 1000), "float16"),
        (rk.NVFP4, (5, 1000), "bfloat16"),
        (rk.MXFP4, (5, 1000), "bfloat16"),
        (rk.MXFP8, (5, 1000), "float32"),
        (ASYMMETRIC_INT4, (5, 1000), "bfloat16"),
        (Format("int2", (1, 6), "e4m3", zero_point=True), (5, 100), "float16"),
        (Format("int8", (1, -1), "bfloat16", zero_point=True), (5, 1000), "bfloat16"),
        (Format("e5m2", (-1, 1)), (9, 64), "bfloat16"),
        (Format("e2m1", (16, 16), "e4m3"), (40, 64), "bfloat16"),
        (Format("e4m3", (-1, -1, 1, -1)), (2, 3, 4, 5, 64), "bfloat16"),
        (Format("int8", (4, 1, -1)), (9, 3, 64), "bfloat16"),
        (Format("e4m3", (128,)), (1000,), "bfloat16"),
    ],
    ids=str,
)
def test_formats_match_reference_bit_for_bit(rng, format, shape, dtype):
    assert_round_trip(activations(rng, shape, dtype), format, dtype)


@pytest.mark.parametrize(
    "format",
    [
        rk.FP8_GROUP,
        *(pytest.param(f, marks=pytest.mark.gpu) for f in [rk.FP8_BLOCK, rk.NVFP4, rk.INT8_ROW]),
    ],
    ids=str,
)
def test_millions_of_quotients_round_alike(rng, format):
    assert_round_trip(activations(rng, (1100, 4000)), format)


@pytest.mark.parametrize(
    "format",
    [
        in_layout(rk.FP8_GROUP, "transposed"),
        in_layout(rk.MXFP8, "transposed_x4"),
        in_layout(rk.MXFP4, "swizzled_8x4"),
        in_layout(rk.NVFP4, "swizzled_128x4"),
    ],
    ids=str,
)
def test_scale_layouts(rng, format):
    x = activations(rng, (2, 131, 416))
    assert_round_trip(x, format)
    plain = in_layout(format, "plain")
    arranged = rk.swizzle_scales(rk.quantize(x, plain), format.scale_layout)
    assert_identical(arranged, reference.quantize(host(x), format))
    assert_identical(rk.swizzle_scales(arranged, "plain"), reference.quantize(host(x), plain))


def test_the_reference_swizzles_as_the_layout_is_defined():
    scales = np.arange(256 * 8).reshape(256, 8)
    row, column = np.indices(scales.shape)
    tile = row // 128 * 2 + column // 4
    place = 512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    assert (reference.arrange_scales(scales, "swizzled_128x4").ravel()[place] == scales).all()


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (rk.FP8_TENSOR, lambda rng: {"scale": 0.01}),
        (rk.FP8_TENSOR, lambda rng: {"scale": device(0.3, "float32")}),
        (Format("int8", (-1, 1)), lambda rng: {"scale": device(rng.random((2, 64)), "float16")}),
        (rk.NVFP4, lambda rng: {"scale": 0.001}),
        (rk.NVFP4, lambda rng: {"scale": device([0.1, 0.003], "float32")}),
        (rk.FP8_ROW, lambda rng: {"max_abs": 1.5}),
        (rk.FP8_ROW, lambda rng: {"min_abs": 2.5}),
        (rk.NVFP4, lambda rng: {"max_abs": device(1.5, "float32")}),
        (
            ASYMMETRIC_INT4,
            lambda rng: {
                "scale": device(rng.random((2, 5, 2)), "float16"),
                "zeros": device(rng.integers(-8, 8, (2, 5, 2)), "int8"),
            },
        ),
        (
            Format("int8", (1, -1), zero_point=True),
            lambda rng: {"scale": 0.1, "zeros": device(rng.normal(0, 99, (2, 5, 1)), "float32")},
        ),
    ],
)
def test_static_scales_and_bounds(rng, format, options):
    assert_round_trip(activations(rng, (2, 5, 64)), format, **options(rng))


@pytest.mark.parametrize("shape", [(64,), (3, 64)])
def test_smoothing(rng, shape):
    x, smoothing = activations(rng, (3, 5, 64)), device(rng.random(shape), "float32")
    smoothed = host(x) * host(smoothing).reshape(-1, 1, 64)
    q = rk.quantize(x, rk.INT8_ROW, smoothing=smoothing)
    assert_identical(q, reference.quantize(smoothed, rk.INT8_ROW))


@pytest.mark.parametrize("format", [rk.FP8_GROUP, rk.NVFP4, rk.MXFP4, rk.INT4_GROUP], ids=str)
def test_zeros_give_zeros_and_finite_scales(format):
    q = rk.quantize(device(np.zeros((5, 1000)), "bfloat16"), format)
    assert np.isfinite(reference.plain_scales(reference.to_host(q))).all()
    assert not fetch(q.values).view("uint8").any()
    assert not host(rk.dequantize(q, dtype="bfloat16")).any()


def test_values_and_block_scales_saturate():
    x = device(np.resize([1000.0, -np.inf, 448.0, np.nan], (2, 5, 64)), "bfloat16")
    codes = reference.decode(fetch(rk.quantize(x, rk.FP8_TENSOR, scale=1.0).values), "e4m3")
    np.testing.assert_array_equal(codes, np.resize([448, -448, 448, np.nan], x.shape))
    q = rk.quantize(assign(x, 6000.0), rk.NVFP4, scale=1.0)
    assert (reference.dequantize(reference.to_host(q)) == 6 * 448).all()


@pytest.mark.parametrize("format", [rk.FP8_GROUP, rk.MXFP4], ids=str)
def test_a_nan_or_infinity_spoils_no_other_block(rng, format):
    x = activations(rng, (5, 1000))
    assign(x[1, 3:4], np.nan)
    assign(x[2, 300:301], np.inf)
    q, expected = rk.quantize(x, format), reference.quantize(host(x), format)
    np.testing.assert_array_equal(*map(reference.dequantize, (reference.to_host(q), expected)))
    assert np.isfinite(reference.plain_scales(reference.to_host(q))).all()


def test_every_power_of_two_scale_dequantizes():
    scales = device(np.arange(256).reshape(256, 1), "uint8")
    q = rk.Quantized(device(np.full((256, 32), 0x40), "uint8"), scales, rk.MXFP8)
    with np.errstate(over="ignore"):
        expected = reference.dequantize(reference.to_host(q)).astype("float32")
    np.testing.assert_array_equal(fetch(rk.dequantize(q, dtype="float32")), expected)


def test_integer_sums_dequantize_by_column(rng):
    sums, scales = rng.integers(-(2**31), 2**31, (5, 64)), device(rng.random(64), "float32")
    q = rk.Quantized(device(sums, "int32"), scales, Format("int32", (-1, 1)), global_scale=0.5)
    assert_close(rk.dequantize(q, dtype="bfloat16"), sums * host(scales) * 0.5)


def masked_reference(x, is_real, format, **options):
    """Padding counts as zeros, and its own scales are zero."""
    plain = reference.quantize(
        np.where(is_real[..., None], x, 0), in_layout(format, "plain"), **options
    )
    if plain.scales.shape[:-1] == is_real.shape:
        plain.scales.view("uint8")[~is_real] = 0
    scales = reference.arrange_scales(plain.scales, format.scale_layout)
    return dataclasses.replace(plain, scales=scales, format=format)


@pytest.mark.parametrize("format", [in_layout(rk.NVFP4, "swizzled_128x4"), rk.FP8_TENSOR], ids=str)
@pytest.mark.parametrize("counts", [8, [0, 3, 20, 99]])
def test_padding_is_not_read(rng, format, counts):
    is_real = np.arange(20) < np.array(counts)[..., None]
    values = host(activations(rng, (*is_real.shape, 80)))
    x = device(np.where(is_real[..., None], values, np.where(values > 0, np.nan, 1e30)), "bfloat16")
    expected = masked_reference(values, is_real, format)
    q = rk.quantize(x, format, valid_tokens=device(counts, "int32"))
    assert_identical(q, expected)
    out = poisoned_like(q)
    assert rk.quantize(x, format, valid_tokens=device(counts, "int32"), out=out) is out
    expected.values.view("uint8")[~is_real] = 0xFF
    assert_identical(out, expected)


@pytest.mark.parametrize("format", [rk.FP8_ROW, rk.NVFP4], ids=str)
def test_gathered_rows_sorted_by_expert(rng, format):
    x, rows = activations(rng, (4, 64)), np.array([3, 0, 0, -1, 2, 4, 1, 1, 2])
    offsets, experts = [0, 2, 2, 7, 8], np.array([0, 0, 2, 2, 2, 2, 2, 3, 3])
    scale, smoothing = rng.random(4, "float32") / 9, rng.random((4, 64), "float32")
    arrays = dict(scale=scale, smoothing=smoothing, offsets=offsets, rows=rows)
    q = rk.quantize(x, format, **{name: device(array) for name, array in arrays.items()})
    is_real = (rows >= 0) & (rows < 4) & (np.arange(9) < 8)
    smoothed = host(x)[rows % 4] * smoothing[experts]
    expected = masked_reference(smoothed, is_real, format, scale=scale[experts])
    assert_identical(q, expected)
    assert_close(rk.dequantize(q, dtype="float32"), reference.dequantize(expected))


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("format", [rk.FP8_GROUP, ASYMMETRIC_INT4], ids=str)
def test_views_with_any_strides_and_alignment(rng, format, shift):
    x, y = (Padded((2, 3, 256), "float16", shift=shift) for _ in "xy")
    expected = reference.quantize(host(assign(x.array, rng.standard_normal((2, 3, 256)))), format)
    wanted = {field: getattr(expected, field) for field in FIELDS}
    parts = {f: Padded(a.shape, a.dtype, shift=shift) for f, a in wanted.items() if a is not None}
    out = dataclasses.replace(expected, **{field: part.array for field, part in parts.items()})
    assert_identical(rk.quantize(x.array, format, out=out), expected)
    assert_close(rk.dequantize(out, dtype="float16", out=y.array), reference.dequantize(expected))
    for padded in [y, *parts.values()]:
        padded.assert_padding_untouched()


@pytest.mark.parametrize("format", [rk.INT8_ROW, rk.NVFP4])
def test_a_scale_of_nan_stays_nan(format):
    q = rk.quantize(device(np.ones((2, 32)), "bfloat16"), format, scale=device(np.nan, "float32"))
    assert np.isnan(host(rk.dequantize(q, dtype="float32"))).all()


def test_rows_before_the_first_expert_are_padding(rng):
    x = device(rng.standard_normal((5, 32)), "bfloat16")
    expected = rk.quantize(x[1:4], rk.FP8_TENSOR)
    assign(x[::4], 1e7)
    q = rk.quantize(x, rk.FP8_TENSOR, offsets=device([1, 2, 4], "int32"))
    assert host(q.scales) == host(expected.scales)


def test_rows_beyond_32_bit_offsets(rng):
    small = activations(rng, (3, 1000))
    expected = rk.quantize(small, rk.FP8_GROUP)
    with huge((3, 2**31 + 4096), "bfloat16") as whole:
        x, codes = assign(whole[:, :1000], host(small)), whole.view("uint8")[:, 4096:5096]
        q = rk.quantize(
            x, rk.FP8_GROUP, out=dataclasses.replace(poisoned_like(expected), values=codes)
        )
        assert_identical(q, reference.to_host(expected))
        rk.dequantize(q, dtype="bfloat16", out=x)
        assert_same_bits(x, rk.dequantize(expected, dtype="bfloat16"))


@pytest.mark.parametrize("format", [rk.FP8_TENSOR, rk.FP8_ROW, in_layout(rk.NVFP4, "swizzled_8x4")])
@pytest.mark.parametrize("shape", [(0, 128), (4, 0)])
def test_empty(format, shape):
    q = rk.quantize(poisoned(shape, "float16"), format)
    assert q.shape == rk.dequantize(q, dtype="float16").shape == shape
    assert not host(q.scales).any()


def test_fp8_results_are_bytes_only_in_cupy(rng):
    q = rk.quantize(activations(rng, (5, 1000), "float32"), rk.MXFP8)
    expected = ["uint8", "uint8"] if ON_GPU else ["float8_e4m3fn", "float8_e8m0fnu"]
    assert [q.values.dtype.name, q.scales.dtype.name] == expected


def floats(*shape):
    return poisoned(shape, "float32")


def fp8(format=rk.FP8_GROUP, **wrong):
    right = dict(values=poisoned((4, 256), "uint8"), scales=floats(4, 2))
    return rk.Quantized(**{**right, **wrong}, format=format)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"format": "e4m3"}, TypeError, "format is 'e4m3'; expected a Format"),
        (lambda: {"format": Format("int32")}, ValueError, "can only be dequantized"),
        (lambda: {"x": floats(256)}, ValueError, "has 1 axes; Format.* needs at least 2"),
        (lambda: {"x": floats(4, 7), "format": rk.MXFP4}, ValueError, "do not fill whole bytes"),
        (lambda: {"x": floats(4, 4, 4), "format": Format("int8", (2, 2, 2))}, ValueError, "block"),
        (lambda: {"scale": 0.0}, ValueError, "scale is 0.0; expected a positive"),
        (lambda: {"scale": floats(4)}, ValueError, r"scale has shape \[4\]; expected \[4, 2\]"),
        (lambda: {"scale": floats(4), "format": rk.NVFP4}, ValueError, "expected one value"),
        (lambda: {"scale": 1.0, "format": ASYMMETRIC_INT4}, ValueError, "needs zeros"),
        (lambda: {"scale": 1.0, "max_abs": 1.0}, ValueError, "max_abs bounds"),
        (lambda: {"zeros": poisoned((4, 2), "int8")}, ValueError, "zeros needs a format with"),
        (
            lambda: {"format": rk.FP8_TENSOR, "offsets": device([0, 1, 4]), "scale": floats(2)},
            ValueError,
            "scale is per expert",
        ),
        (lambda: {"min_abs": -1.0}, ValueError, "min_abs is -1.0"),
        (lambda: {"scale": 1.0, "min_abs": 1.0}, ValueError, "min_abs bounds"),
        (lambda: {"max_abs": -1.0}, ValueError, "max_abs is -1.0"),
        (lambda: {"smoothing": floats(4, 256)}, ValueError, r"smoothing .*expected \[256\]"),
        (lambda: {"valid_tokens": device([1, 2])}, ValueError, r"valid_tokens has shape \[2\]"),
        (lambda: {"valid_tokens": -1}, ValueError, "valid_tokens is -1"),
        (lambda: {"offsets": device([0])}, ValueError, r"offsets has shape \[1\]"),
        (lambda: {"rows": floats(4)}, TypeError, "rows has dtype float32"),
        (lambda: {"out": floats(4, 256)}, TypeError, "out is .*; expected a Quantized"),
        (lambda: {"out": fp8(rk.FP8_ROW)}, ValueError, "out has Format"),
        (lambda: {"out": fp8(global_scale=2.0)}, ValueError, "out.global_scale must be None"),
    ],
)
def test_wrong_arguments_of_quantize_are_named(wrong, error, message):
    with pytest.raises(error, match=message):
        rk.quantize(**{"x": floats(4, 256), "format": rk.FP8_GROUP, **wrong()})


@pytest.mark.parametrize(
    ("q", "error", "message"),
    [
        (lambda: floats(4, 256), TypeError, "q is .*; expected a Quantized"),
        (lambda: fp8(values=poisoned((4, 256), "int8")), TypeError, "q.values has dtype int8"),
        (lambda: fp8(scales=1.0), TypeError, "q.scales is 1.0; expected an array"),
        (lambda: fp8(scales=floats(2, 4)), ValueError, r"q.scales .*\[2, 4\]; expected \[4, 2\]"),
        (lambda: fp8(rk.MXFP8), TypeError, "q.scales has dtype float32; expected float8_e8m0fnu"),
        (lambda: fp8(zeros=poisoned((4, 2), "int8")), ValueError, "need integer codes"),
        (lambda: fp8(Format("int4", (1, 256), zero_point=True)), ValueError, "q.zeros is None"),
        (lambda: fp8(global_scale=floats(3)), ValueError, r"q.global_scale has shape \[3\]"),
        (lambda: fp8(global_scale="1"), TypeError, "q.global_scale is '1'"),
    ],
)
def test_mismatched_quantized_arrays_are_named(q, error, message):
    with pytest.raises(error, match=message):
        rk.dequantize(q(), dtype="float32")


def test_wrong_options_of_dequantize_and_swizzle_scales_are_named():
    with pytest.raises(TypeError, match="dtype is int8; expected float16"):
        rk.dequantize(fp8(), dtype="int8")
    with pytest.raises(ValueError, match="'swizzled_8x4' needs e4m3 or e8m0 scales"):
        rk.swizzle_scales(fp8(), "swizzled_8x4")
