import numpy as np
import pytest

import rtkernels as rk
from tests.reference import norm as reference
from tests.support import (
    FLOATS,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
    ones,
    poisoned,
)

# Part of a warp, one warp, a block, a partly filled tile, and several tiles of either alignment.
WIDTHS = [1, 24, 128, 576, 4096, 5003, 40000]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_rmsnorm_matches_reference(rng, dtype, width):
    x, weight = normal(rng, (11, width), dtype, scale=3), normal(rng, width, dtype)
    out = poisoned(x.shape, dtype)
    assert rk.rmsnorm(x, weight, eps=0.01, out=out) is out
    assert_close(out, reference.rmsnorm(host(x), host(weight), eps=0.01))


@pytest.mark.parametrize(
    ("dtype", "width"), [*((dtype, 576) for dtype in FLOATS), ("float16", 24), ("bfloat16", 5003)]
)
def test_add_rmsnorm_is_a_rounded_sum_and_its_rmsnorm(rng, dtype, width):
    x, residual = normal(rng, (7, width), dtype), normal(rng, (7, width), dtype)
    weight, total = normal(rng, width, dtype), device(host(x) + host(residual), dtype)
    y, updated = rk.add_rmsnorm(x, residual, weight)
    assert updated is residual
    assert_same_bits(residual, total)
    assert_close(y, reference.rmsnorm(host(total), host(weight)))
    assert_same_bits(y, rk.rmsnorm(total, weight))


@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "width"),
    [("bfloat16", "float32", 576), ("float16", "bfloat16", 24), ("float32", "float16", 40000)],
)
def test_residual_of_another_dtype(rng, dtype, residual_dtype, width):
    x, residual = normal(rng, (3, width), dtype), normal(rng, (3, width), residual_dtype)
    total = device((host(x) + host(residual)).astype(np.float32), residual_dtype)
    y, _ = rk.add_rmsnorm(x, residual)
    assert y.dtype == x.dtype
    assert_same_bits(residual, total)
    assert_close(y, reference.rmsnorm(host(total)))


@pytest.mark.parametrize("width", [24, 576, 40000])
@pytest.mark.parametrize("norm", ["rmsnorm", "layernorm"])
def test_rows_whose_squares_leave_the_range_of_float32(rng, norm, width):
    sizes = np.array([[1e37], [1], [1e-30], [1e20], [1e-20]])
    x = device(rng.standard_normal((5, width)) * sizes, "bfloat16")
    y = getattr(rk, norm)(x, eps=0.0)
    assert_close(y, getattr(reference, norm)(host(x), eps=0.0), atol=1e-6)
    assert_same_bits(y[1], getattr(rk, norm)(x[1], eps=0.0))


def test_without_weight(rng):
    x = normal(rng, (3, 128), "bfloat16")
    assert_close(rk.rmsnorm(x), reference.rmsnorm(host(x)))


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [("bfloat16", "float32"), ("float32", "float16")]
)
def test_weight_of_another_dtype_with_offset(rng, dtype, weight_dtype):
    x, weight = normal(rng, (3, 128), dtype), normal(rng, 128, weight_dtype, scale=0.01)
    expected = reference.rmsnorm(host(x), host(weight), weight_offset=1.0)
    assert_close(rk.rmsnorm(x, weight, weight_offset=1.0), expected)


@pytest.mark.parametrize("shift", [0, 1, 2, 4])
@pytest.mark.parametrize("shape", [(128,), (5, 128), (5, 3, 128), (2, 5, 3, 128)])
def test_views_with_any_strides_and_alignment(rng, shape, shift):
    x, residual, out = (Padded(shape, "float16", shift=shift) for _ in range(3))
    assign(x.array, rng.standard_normal(shape))
    assign(residual.array, rng.standard_normal(shape))
    total = host(device(host(x.array) + host(residual.array), "float16"))
    rk.add_rmsnorm(x.array, residual.array, out=out.array)
    assert_close(residual.array, total)
    assert_close(out.array, reference.rmsnorm(total))
    residual.assert_padding_untouched()
    out.assert_padding_untouched()


def test_transposed_leading_axes(rng):
    x = normal(rng, (2, 3, 4, 128), "bfloat16").transpose(2, 0, 1, 3)[:, ::-1]
    assert_close(rk.rmsnorm(x), reference.rmsnorm(host(x)))


@pytest.mark.parametrize("width", [128, 40000])
def test_in_place(rng, width):
    x, weight = normal(rng, (3, width), "bfloat16"), normal(rng, width, "bfloat16")
    expected = rk.rmsnorm(x, weight)
    assert_same_bits(rk.rmsnorm(x, weight, out=x), expected)


def test_rows_do_not_affect_each_other(rng):
    x = normal(rng, (37, 128), "bfloat16")
    assign(x[4], np.nan)
    assign(x[6], 0.0)
    y = rk.rmsnorm(x)
    assert_same_bits(y[5], rk.rmsnorm(x[5]))
    assert not host(y[6]).any()


def test_squares_are_summed_in_float32():
    x = device(np.full((1, 128), 60000.0), "float16")
    assert_close(rk.rmsnorm(x), np.ones((1, 128)))


def test_rows_beyond_32_bit_offsets(rng):
    values = rng.standard_normal((3, 128))
    with huge((3, 2**31 + 128), "bfloat16") as whole:
        x = assign(whole[:, :128], values)
        rk.rmsnorm(x, out=x)
        assert_same_bits(x, rk.rmsnorm(device(values, "bfloat16")))


@pytest.mark.parametrize("shape", [(0, 128), (4, 0), (2, 0, 128)])
def test_empty(shape):
    y, residual = rk.add_rmsnorm(poisoned(shape, "float16"), poisoned(shape, "float16"))
    assert (y.shape, y.dtype, residual.shape) == (shape, np.float16, shape)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (
            lambda: {"x": ones(4, 8, dtype="int32")},
            TypeError,
            "x has dtype int32; expected float16",
        ),
        (lambda: {"x": ones()}, ValueError, r"x has shape \[\]"),
        (lambda: {"x": [[1.0]]}, TypeError, "x is .*; expected an array"),
        (lambda: {"x": ones(8, 4).T}, ValueError, "x has strides .* must be contiguous"),
        (lambda: {"weight": ones(7)}, ValueError, r"weight has shape \[7\]; expected \[8\]"),
        (lambda: {"weight": ones(16)[::2]}, ValueError, "weight has strides"),
        (lambda: {"residual": ones(4, 8, dtype="int32")}, TypeError, "residual has dtype"),
        (lambda: {"out": ones(3, 8)}, ValueError, r"out has shape \[3, 8\]; expected \[4, 8\]"),
        (lambda: {"eps": "small"}, TypeError, "eps is 'small'; expected a number"),
        (lambda: {"eps": -1.0}, ValueError, "eps is -1.0"),
        (lambda: {"eps": float("nan")}, ValueError, "eps is nan"),
        (lambda: {"weight_offset": 1.0}, ValueError, "there is no weight"),
    ],
)
def test_wrong_arguments_are_named_and_change_nothing(wrong, error, message):
    residual = ones(4, 8)
    with pytest.raises(error, match=message):
        rk.add_rmsnorm(**{"x": ones(4, 8), "residual": residual, **wrong()})
    assert (fetch(residual) == 1).all()
