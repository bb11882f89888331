import itertools

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.recording import record
from tests.reference import linear as reference
from tests.reference.norm import rmsnorm
from tests.support import (
    HALVES,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
    poisoned,
    rounding_error,
)

SUM_ERROR = 2e-5  # of float32 sums of terms whose total is about 1


def operands(rng, tokens, features, depth, dtype="bfloat16"):
    weight = normal(rng, (features, depth), dtype, scale=max(depth, 1) ** -0.5)
    return normal(rng, (tokens, depth), dtype), weight


def assert_is_product(y, x, weight, bias=None, **options):
    expected = reference.linear(host(x), host(weight), bias=host(bias), **options)
    assert_close(y, expected, atol=SUM_ERROR)


@pytest.mark.parametrize("tokens", [1, 13, 30, 50, 150])
@pytest.mark.parametrize("dtype", HALVES)
def test_matches_reference(rng, dtype, tokens):
    x, weight = operands(rng, tokens, 136, 840, dtype)
    out = poisoned((tokens, 136), dtype)
    assert rk.linear(x, weight, out=out) is out
    assert_is_product(out, x, weight)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 37, 301), (131, 7, 10), (2, 8, 0)])
def test_odd_sizes(rng, shape):
    x, weight = operands(rng, *shape)
    bias = normal(rng, shape[1], "bfloat16")
    assert_is_product(rk.linear(x, weight, bias=bias), x, weight, bias)


@pytest.mark.parametrize(
    ("shape", "activation", "gated", "bias_dtype", "out_dtype"),
    [
        ((3, 72, 128), "gelu", False, "float32", "float32"),
        ((3, 72, 128), "silu", True, "bfloat16", "float16"),
        ((3, 70, 4104), "silu", True, "float16", "float32"),  # the depth is split
        ((140, 264, 64), "gelu_tanh", True, "bfloat16", None),
    ],
)
def test_epilogue(rng, shape, activation, gated, bias_dtype, out_dtype):
    x, weight = operands(rng, *shape)
    options = dict(bias=normal(rng, shape[1], bias_dtype), activation=activation, gated=gated)
    y = rk.linear(x, weight, out_dtype=out_dtype, **options)
    assert y.dtype == (out_dtype or x.dtype)
    assert_is_product(y, x, weight, **options)


@pytest.mark.parametrize(
    ("leading", "shift"), [((), 0), ((5,), 0), ((5,), 1), ((5,), 2), ((2, 5), 4), ((6, 3), 0)]
)
def test_views_with_any_strides_and_alignment(rng, leading, shift):
    shapes = (*leading, 72), (40, 72), (*leading, 40)
    x, weight, out = (Padded(shape, "float16", shift=shift) for shape in shapes)
    assign(x.array, rng.standard_normal(x.array.shape))
    assign(weight.array, rng.standard_normal(weight.array.shape) / 8)
    rk.linear(x.array, weight.array, out=out.array)
    assert_is_product(out.array, x.array, weight.array)
    out.assert_padding_untouched()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((13, 136, 840), "bfloat16"),
        pytest.param((13, 136, 840), "float16", marks=pytest.mark.gpu),
        ((3, 35, 4104), "float32"),  # the depth is split
        *(
            pytest.param((tokens, features, depth), dtype, marks=pytest.mark.gpu)
            for tokens, features, depth in [(50, 136, 4096), (1100, 4104, 256), (4224, 4096, 64)]
            for dtype in ["float16", "bfloat16", "float32"]
        ),
    ],
)
def test_the_rounded_result_is_added_to_a_residual(rng, shape, dtype):
    x, weight = operands(rng, *shape)
    bias, residual = normal(rng, shape[1], "bfloat16"), Padded(shape[:2], dtype)
    before = fetch(assign(residual.array, rng.standard_normal(shape[:2]))).copy()
    y = rk.linear(x, weight, bias=bias, out_dtype=dtype)
    assert_is_product(y, x, weight, bias)
    assert rk.linear(x, weight, bias=bias, residual=residual.array) is residual.array
    assert_same_bits(residual.array, device(before + fetch(y)))
    residual.assert_padding_untouched()


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "kernels"),
    [
        ((1, 136, 840), "bfloat16", {}, 1),
        ((13, 136, 840), "bfloat16", dict(activation="silu", gated=True), 1),
        ((13, 136, 840), "float16", {}, 2),
        ((1, 136, 840), "float16", dict(activation="silu", gated=True), 1),
        ((1, 24, 4104), "bfloat16", {}, 2),  # the second is split-K's
        ((50, 136, 840), "bfloat16", {}, 2),
        pytest.param((16, 28672, 4096), "bfloat16", {}, 1, marks=pytest.mark.gpu),
    ],
)
def test_a_norm_comes_first(rng, shape, dtype, options, kernels):
    """Within the product or as a kernel of its own, it rounds each element of x once."""
    x, weight = operands(rng, *shape, dtype)
    assign(x, host(x) * np.geomspace(300, 1e-3, len(x))[:, None])
    norm = dict(norm_weight=normal(rng, shape[2], dtype), norm_eps=1e-5)
    normalized = rmsnorm(host(x), host(norm["norm_weight"]), eps=1e-5)
    expected = reference.linear(normalized, host(weight), **options)
    y = rk.linear(x, weight, **norm, **options)
    assert_close(
        y, expected, atol=3 * rounding_error(dtype) * np.abs(expected).max(1, keepdims=True)
    )
    halves = [rk.Spec(array.shape, dtype) for array in (x, weight, norm["norm_weight"])]
    call = rk.linear, halves[:2], dict(options, norm_weight=halves[2])
    assert len(record(*call, device=TYPICAL_DEVICES["sm_90a"])) == kernels


@pytest.mark.parametrize("shape", [(1, 136, 840), (13, 136, 840), (1, 24, 4104)])
@pytest.mark.parametrize(("size", "eps"), [(1e30, 1e-5), (1e-30, 0.0)])
def test_a_norm_takes_rows_whose_squares_leave_float32(rng, shape, size, eps):
    (x, weight), norm_weight = operands(rng, *shape), normal(rng, shape[2], "bfloat16")
    assign(x[-1], host(x[-1]) * size)
    expected = reference.linear(rmsnorm(host(x), host(norm_weight), eps=eps), host(weight))
    y = rk.linear(x, weight, norm_weight=norm_weight, norm_eps=eps)
    assert_close(y, expected, atol=3 * rounding_error("bfloat16") * np.abs(expected).max())


def test_a_norm_takes_such_a_row_at_any_alignment(rng):
    (_, weight), norm_weight = operands(rng, 1, 24, 64), normal(rng, 64, "bfloat16")
    x = assign(Padded((1, 64), "bfloat16", shift=1).array, 1e30 * rng.standard_normal(64))
    expected = reference.linear(rmsnorm(host(x), host(norm_weight)), host(weight))
    y = rk.linear(x, weight, norm_weight=norm_weight)
    assert_close(y, expected, atol=3 * rounding_error("bfloat16") * np.abs(expected).max())


def test_a_batch_invariant_norm_has_the_bits_of_rmsnorm(rng):
    (x, weight), norm_weight = operands(rng, 13, 24, 2056), normal(rng, 2056, "bfloat16")
    options = dict(batch_invariant=True, out_dtype="float32")
    y = rk.linear(x, weight, norm_weight=norm_weight, **options)
    assert_same_bits(y, rk.linear(rk.rmsnorm(x, norm_weight), weight, **options))


def test_autotune_adds_to_a_residual_once(rng, tmp_path):
    (x, weight), residual = operands(rng, 13, 136, 840), device(np.zeros((13, 136)), "bfloat16")
    with rk.autotune(tmp_path):
        assert_is_product(rk.linear(x, weight, residual=residual), x, weight)


def test_many_bands_of_tokens(rng):
    x, weight = operands(rng, 2200, 136, 8)
    assert_is_product(rk.linear(x, weight), x, weight)


def test_a_gate_limit_keeps_nan(rng):
    x, weight = operands(rng, 3, 48, 64)
    assign(x[1, :1], np.nan)
    options = dict(activation="silu", gated=True, gate_limit=0.25)
    assert_is_product(rk.linear(x, weight, **options), x, weight, **options)


def test_rows_do_not_affect_each_other(rng):
    x, weight = operands(rng, 5, 40, 72)
    assign(x[1], np.nan)
    assign(weight[7], np.nan)
    assert_is_product(rk.linear(x, weight), x, weight)


@pytest.mark.parametrize("tokens", [1, 50])
def test_a_chain_with_constant_weights_waits_for_each_x(rng, tokens):
    x, weight = operands(rng, tokens, 136, 136)
    fetch(weight)  # so that it is complete
    chain = [x]
    for _ in range(4):
        chain.append(rk.linear(chain[-1], weight, constant_weight=True))
    for x, y in itertools.pairwise(chain):
        assert_is_product(y, x, weight)


def test_batch_invariant_rows_have_the_same_bits_in_any_batch(rng):
    x, weight = operands(rng, 150, 24, 2056)
    options = dict(batch_invariant=True, out_dtype="float32")
    whole = rk.linear(x, weight, **options)
    assert_is_product(whole, x, weight)
    for tokens in (1, 13, 40):
        assert_same_bits(rk.linear(x[-tokens:], weight, **options), whole[-tokens:])


def test_sums_beyond_the_range_of_float16():
    x = device(np.full((1, 512), 1000.0), "float16")
    weight = device(np.repeat([[1000.0, -1000.0]], 256, axis=1), "float16")
    assert_close(rk.linear(x, weight), np.zeros((1, 1)))


def test_rows_beyond_32_bit_offsets(rng):
    x, weight = operands(rng, 3, 3, 64)
    with huge((3, 2**31 + 256), "bfloat16") as whole:
        far_x, far_weight = assign(whole[:, :64], host(x)), assign(whole[:, 64:128], host(weight))
        out = rk.linear(far_x, far_weight, out=whole[:, 128:131])
        assert_same_bits(out, rk.linear(x, weight))


@pytest.mark.parametrize(("tokens", "features"), [(0, 8), (4, 0)])
def test_empty(rng, tokens, features):
    y = rk.linear(*operands(rng, tokens, features, 128, "float16"))
    assert (y.shape, y.dtype) == ((tokens, features), np.float16)


def ones(*shape, dtype="float16"):
    return device(np.ones(shape), dtype)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"x": ones(4, 8, dtype="float32")}, TypeError, "x has dtype float32"),
        (lambda: {"x": ones(8, 4).T}, ValueError, "x has strides .* must be contiguous"),
        (lambda: {"weight": ones(6, 8, dtype="bfloat16")}, TypeError, "weight has dtype bfloat16"),
        (lambda: {"weight": ones(6, 7)}, ValueError, r"weight has shape \[6, 7\]"),
        (lambda: {"weight": ones(8, 6).T}, ValueError, "weight has strides"),
        (lambda: {"bias": ones(5)}, ValueError, r"bias has shape \[5\]; expected \[6\]"),
        (lambda: {"activation": "swish"}, ValueError, "activation is 'swish'; expected 'silu'"),
        (lambda: {"gated": True}, ValueError, "no activation"),
        (lambda: {"activation": "clamped_swiglu"}, ValueError, "needs gated=True"),
        (
            lambda: {"weight": ones(5, 8), "gated": True, "activation": "silu"},
            ValueError,
            "weight has 5 rows",
        ),
        (lambda: {"residual": ones(4, 6)}, ValueError, "residual and out are both given"),
        (lambda: {"residual": ones(4, 5), "out": None}, ValueError, "residual has shape"),
        (lambda: {"norm_weight": ones(6)}, ValueError, r"norm_weight has shape \[6\]"),
        (lambda: {"norm_weight": ones(8), "norm_eps": -1.0}, ValueError, "norm_eps is -1.0"),
        (lambda: {"out_dtype": "int32"}, TypeError, "out_dtype is int32"),
        (lambda: {"out_dtype": "float32"}, TypeError, "out has dtype float16; expected float32"),
        (lambda: {"out": ones(4, 5)}, ValueError, r"out has shape \[4, 5\]; expected \[4, 6\]"),
    ],
)
def test_wrong_arguments_are_named_and_change_nothing(wrong, error, message):
    out = ones(4, 6)
    with pytest.raises(error, match=message):
        rk.linear(**{"x": ones(4, 8), "weight": ones(6, 8), "out": out, **wrong()})
    assert (fetch(out) == 1).all()
