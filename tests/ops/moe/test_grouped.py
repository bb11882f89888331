import numpy as np
import pytest

import rtkernels as rk
from tests.ops.linear.test_checkpoints import act_order_stack
from tests.ops.linear.test_linear_quantized import (
    FP8_GROUP_TRANSPOSED,
    INT4_32_ZEROS,
    INT8_ZEROS,
    assert_is_product,
    name,
    operand,
)
from tests.reference import quant
from tests.support import (
    Padded,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
    poisoned,
)


def offsets_of(sizes, dtype="int32"):
    return device(np.cumsum([0, *sizes]), dtype)


def assert_groups(y, x, weights, sizes, bias=None, **options):
    """Each group is its product. Gives the rows after the last."""
    ends = np.cumsum(sizes)
    for group in np.flatnonzero(sizes):
        rows = slice(ends[group] - sizes[group], ends[group])
        own_bias = None if bias is None else host(bias)[group]
        assert_is_product(y[rows], x[rows], weights[group], bias=own_bias, **options)
    return host(y)[ends[-1] :]


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("sizes", "features", "depth"),
    [
        ([0, 3, 0, 9], 72, 320),
        ([0] * 300 + [5, 1] + [0] * 9 + [70], 40, 64),
        ([130, 0, 1, 257, 128], 136, 128),
        gpu([30, 0, 1, 64, 65, 17], 264, 328),
        gpu([1500, 0, 129, 3000, 15, 16, 17], 1032, 520),
    ],
)
def test_matches_reference(rng, sizes, features, depth):
    x = normal(rng, (sum(sizes) + 4, depth), "bfloat16")
    assign(x[-4:], np.nan)
    weights = normal(rng, (len(sizes), features, depth), "bfloat16")
    out = Padded((len(x), features), "bfloat16")
    rk.grouped_linear(x, weights, offsets_of(sizes), out=out.array)
    assert_groups(out.array, host(x), host(weights), sizes)
    assert (fetch(out.array[-4:]).view("int16") == -1).all()
    out.assert_padding_untouched()
    y = rk.grouped_linear(x, weights, offsets_of(sizes, "int64"))
    assert_same_bits(y[:-4], out.array[:-4])
    assert not host(y)[-4:].any()


@pytest.mark.parametrize(
    ("x_format", "weight_format", "sizes", "depth"),
    [
        ("float16", INT4_32_ZEROS, [2, 0, 11], 2112),
        (FP8_GROUP_TRANSPOSED, rk.FP8_BLOCK, [2, 0, 11], 384),
        (INT8_ZEROS, INT8_ZEROS, [2, 0, 11], 384),
        (rk.NVFP4, rk.NVFP4, [2, 0, 11], 384),
        gpu("float16", INT4_32_ZEROS, [150, 0, 261], 384),
        gpu("bfloat16", rk.MXFP4, [150, 0, 261], 384),
        gpu(FP8_GROUP_TRANSPOSED, rk.FP8_BLOCK, [150, 0, 261], 384),
        gpu(rk.INT8_ROW, rk.INT8_ROW, [150, 0, 261], 384),
    ],
    ids=name,
)
def test_formats(rng, x_format, weight_format, sizes, depth):
    x, x_values = operand(rng, (sum(sizes), depth), x_format)
    weights, weight_values = operand(rng, (3, 136, depth), weight_format)
    y = rk.grouped_linear(x, rk.prepare_weight(weights), offsets_of(sizes), out_dtype="float32")
    assert_groups(y, x_values, weight_values, sizes)


@pytest.mark.parametrize(("sizes", "depth", "shift"), [([2, 9], 37, 1), gpu([200, 90], 64, 0)])
def test_epilogue_on_views(rng, sizes, depth, shift):
    x, weights = (
        assign(Padded(shape, "float16", shift=shift).array, rng.standard_normal(shape) / 2)
        for shape in [(sum(sizes), depth), (2, 48 + 2 * shift, depth)]
    )
    options = dict(bias=normal(rng, weights.shape[:2], "float32"), activation="gelu", gated=True)
    y = rk.grouped_linear(x, weights, offsets_of(sizes), **options)
    assert_groups(y, host(x), host(weights), sizes, **options)


@pytest.mark.parametrize("capacity", [16, gpu(200)])
@pytest.mark.parametrize("formats", [("bfloat16",) * 2, gpu((rk.FP8_GROUP, rk.FP8_BLOCK))])
def test_masked_groups(rng, capacity, formats):
    counts = [0, 3, -1, capacity - 7, capacity + 5]
    x, x_values = operand(rng, (5, capacity, 256), formats[0])
    weights, weight_values = operand(rng, (5, 40, 256), formats[1])
    out = poisoned((5, capacity, 40), "bfloat16")
    rk.grouped_linear(x, weights, valid_tokens=device(counts, "int32"), out=out)
    y = rk.grouped_linear(x, weights, valid_tokens=device(counts, "int32"))
    for group, count in enumerate(np.clip(counts, 0, capacity)):
        assert not assert_groups(y[group], x_values[group], weight_values[group:], [count]).any()
        assert_same_bits(out[group, :count], y[group, :count])
        assert np.isnan(host(out)[group, count:]).all()


def test_segments_pick_their_matrices(rng):
    sizes, indices = [3, 0, 2, 4, 1, 2], [1, 0, -1, 1, 2**32, 0]
    x, weights = normal(rng, (13, 64), "bfloat16"), normal(rng, (2, 8, 64), "bfloat16")
    y = rk.grouped_linear(x, weights, offsets_of(sizes), weight_indices=device(indices, "int64"))
    picked = [host(weights)[i] if i in (0, 1) else np.zeros((8, 64)) for i in indices]
    assert not assert_groups(y, host(x), picked, sizes).any()


@pytest.mark.parametrize("rows", [12, gpu(600)])
def test_wild_offsets_stay_inside_the_arrays(rng, rows):
    x, out = normal(rng, (rows, 64), "bfloat16"), Padded((rows, 8), "bfloat16")
    weights = assign(poisoned((6, 8, 64), "bfloat16"), rng.standard_normal((8, 64)))
    offsets = device([-5, 2**40, 0, rows, -(2**40), rows + 1, 3], "int64")
    rk.grouped_linear(x, weights, offsets, out=out.array)
    assert_is_product(out.array, host(x), host(weights)[0])
    out.assert_padding_untouched()


@pytest.mark.parametrize(
    ("offsets", "sizes"),
    [([0, 3, -1, 8], [3, 0, 0]), ([0, 3, 99, 8], [3, 0, 0]), ([0, 3, 99, 100], [3, 5, 0])],
)
def test_an_offset_outside_the_rows_takes_no_other_groups(rng, offsets, sizes):
    x, weights = normal(rng, (8, 64), "bfloat16"), normal(rng, (3, 8, 64), "bfloat16")
    y = rk.grouped_linear(x, weights, device(offsets, "int32"))
    assert not assert_groups(y, host(x), host(weights), sizes).any()


def test_matrices_in_act_order(rng):
    (weights, values), x = act_order_stack(rng, 3, 24, 64), normal(rng, (12, 64), "float16")
    indices = device([2, 0, 1], "int32")
    y = rk.grouped_linear(x, weights, offsets_of([2, 0, 9]), weight_indices=indices)
    assert not assert_groups(y, host(x), values[[2, 0, 1]], [2, 0, 9]).any()
    y = rk.grouped_linear(x.reshape(3, 4, 64), weights, valid_tokens=device([4, 4, 1], "int32"))
    assert not assert_groups(y.reshape(12, 24), host(x), values, [4, 4, 1]).any()


def test_rows_that_were_quantized_with_a_scale_per_expert(rng):
    sizes, scales = [2, 0, 11], device([1e-3, 1, 4e-3], "bfloat16")
    offsets = offsets_of(sizes)
    x = rk.quantize(normal(rng, (13, 64), "bfloat16"), rk.NVFP4, scale=scales, offsets=offsets)
    np.testing.assert_array_equal(host(x.global_scale), host(scales).repeat(sizes))
    weights, values = operand(rng, (3, 24, 64), rk.NVFP4)
    y = rk.grouped_linear(x, weights, offsets)
    assert_groups(y, quant.dequantize(quant.to_host(x)), values, sizes)


@pytest.mark.parametrize(("groups", "depth"), [(0, 64), (2, 0)])
def test_nothing_to_add_gives_zeros(groups, depth):
    x, weights = poisoned((4, depth), "bfloat16"), poisoned((groups, 8, depth), "bfloat16")
    assert not host(rk.grouped_linear(x, weights, offsets_of([2] * groups))).any()


@pytest.mark.parametrize("rows", [2, gpu(200)])
def test_far_matrices(rng, rows):
    x = normal(rng, (3 * rows, 64), "bfloat16")
    with huge((3, 2**24 + 8, 64), "bfloat16") as whole:
        weights = assign(whole[:, :8], rng.standard_normal((3, 8, 64)))
        y = rk.grouped_linear(x, weights, offsets_of([rows] * 3))
        assert_groups(y, host(x), host(weights), [rows] * 3)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: {"offsets": None}, "exactly one of offsets and valid_tokens"),
        (lambda: {"valid_tokens": poisoned(2, "int32")}, "exactly one of"),
        (
            lambda: {"offsets": poisoned(2, "int32")},
            r"weights has shape \[2, 8, 16\]; expected \[1,",
        ),
        (lambda: {"offsets": poisoned(0, "int32")}, "offsets is empty"),
        (lambda: {"weight_indices": poisoned(3, "int32")}, "weight_indices has shape"),
        (lambda: {"bias": poisoned(8, "float32")}, "bias has shape"),
        (lambda: {"offsets": None, "valid_tokens": poisoned(2, "int32")}, "x has shape"),
    ],
)
def test_wrong_arguments(wrong, message):
    x, weights = poisoned((4, 16), "float16"), poisoned((2, 8, 16), "float16")
    with pytest.raises(ValueError, match=message):
        rk.grouped_linear(x, weights, **{"offsets": offsets_of([2, 2]), **wrong()})
