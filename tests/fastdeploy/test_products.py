import numpy as np
import pytest
from scipy.linalg import hadamard

from tests.fastdeploy.support import (
    assert_near,
    call,
    from_paddle,
    ints,
    normal,
    ops,
    to_paddle,
    wide,
)

E4M3 = "float8_e4m3fn"


def assert_codes(codes, exact):
    assert codes.dtype == E4M3
    np.testing.assert_allclose(wide(codes), np.clip(exact, -448, 448), rtol=1 / 15.9, atol=2**-10)


def assert_groups(codes, scales, x):
    groups = wide(x).reshape(len(x), x.shape[1] // 128, 128)
    expected = np.maximum(np.abs(groups).max(-1), 1e-10) / 448
    np.testing.assert_allclose(scales, expected, rtol=1e-6)
    assert_codes(codes, (groups / expected[..., None]).reshape(x.shape))


@pytest.mark.parametrize("name", ["per_token_quant", "per_token_quant_padding"])
def test_groups(rng, name):
    x = normal(rng, 5, 256)
    x[1, :128] = 0
    codes, scales = getattr(ops, name)(to_paddle(x), 128)
    layout = ([8, 2], [1, 8]) if "padding" in name else ([5, 2], [2, 1])
    assert (scales.shape, scales.strides) == layout
    assert_groups(from_paddle(codes), from_paddle(scales)[:5], x)
    with pytest.raises(ValueError, match="does not take a block_size other than 128"):
        call(name, input=x, block_size=64)


def test_masked_groups(rng):
    x, counts = normal(rng, 3, 8, 256), ints(8, 0, 3)
    codes, scales = ops.masked_per_token_quant(to_paddle(x), to_paddle(counts), 128)
    assert (scales.shape, scales.strides) == ([3, 8, 2], [16, 1, 8])
    for e, n in enumerate(counts):
        assert_groups(from_paddle(codes)[e, :n], from_paddle(scales)[e, :n], x[e, :n])


def test_one_scale(rng):
    x, out, scale = normal(rng, 5, 64), np.zeros((5, 64), E4M3), np.array([0.004], "float32")
    call("static_scaled_fp8_quant", out=out, input=x, scale=scale)
    assert_codes(out, wide(x) / 0.004)
    call("dynamic_scaled_fp8_quant", out=out, input=x, scale=scale)
    np.testing.assert_allclose(scale, np.abs(wide(x)).max() / 448, rtol=1e-6)
    assert_codes(out, wide(x) / scale)


@pytest.mark.parametrize("bound", [0.0, 2.2])
def test_a_scale_for_each_token(rng, bound):
    x, out, scales = normal(rng, 5, 64), np.zeros((5, 64), E4M3), np.zeros((5, 1), "float32")
    call("dynamic_per_token_scaled_fp8_quant", out=out, input=x, scales=scales, scale_ub=bound)
    expected = np.minimum(np.abs(wide(x)).max(1, keepdims=True), bound or np.inf) / 448
    np.testing.assert_allclose(scales, expected, rtol=1e-6)
    assert_codes(out, wide(x) / expected)


def test_dequant_int8(rng):
    sums, scales = rng.integers(-9999, 9999, (5, 64), "int32"), rng.random(64, "float32")
    y = call("dequant_int8", input=sums, out_scale=scales, dtype="bfloat16")
    assert y.dtype == "bfloat16"
    assert_near(y, sums * wide(scales))


def test_hadamard(rng):
    x, scales, ids = (
        normal(rng, 6, 64, dtype="bfloat16"),
        rng.uniform(0.05, 0.2, 4),
        rng.integers(4, size=(6, 2)),
    )
    turned = (wide(x).reshape(6, 2, 32) @ hadamard(32)).reshape(6, 64)
    assert_codes(call("fused_hadamard_quant_fp8", input=x, scale=0.1), turned / 0.1)
    given = dict(scale=scales.astype("float32"), topk_ids=ids, top_k=2, intermediate_size=64)
    expected = np.repeat(turned, 2, axis=0) / scales[ids.reshape(-1, 1)]
    for rows, tiled in (x, False), (np.repeat(x, 2, axis=0), True):
        assert_codes(call("moe_fused_hadamard_quant_fp8", given, input=rows, tiled=tiled), expected)


def operands(rng, dtype, rows_of_scales):
    a, b = (np.clip(rng.standard_normal((n, 64)) * 40, -127, 127).astype(dtype) for n in (5, 32))
    a_scales, b_scales = (rng.random((n, 1), "float32") / 40 for n in rows_of_scales)
    c = np.zeros((5, 32), "float16")
    return dict(a=a, b=b, a_scales=a_scales, b_scales=b_scales, bias=normal(rng, 32), c=c)


def product(given, offsets=0):
    sums = wide(given["a"]) @ wide(given["b"]).T - offsets
    return sums * given["a_scales"] * given["b_scales"].T + given["bias"]


@pytest.mark.parametrize(("dtype", "rows_of_scales"), [("int8", (5, 32)), (E4M3, (1, 1))])
def test_scaled_mm(rng, dtype, rows_of_scales):
    given = operands(rng, dtype, rows_of_scales)
    call("cutlass_scaled_mm", given)
    assert_near(given["c"], product(given))


@pytest.mark.parametrize("has_azp", [False, True])
def test_scaled_mm_with_zero_points(rng, has_azp):
    given, azp = operands(rng, "int8", (5, 32)), rng.integers(-200, 200, (5, 1), "int32")
    sums = given["b"].sum(1, dtype="int32") * (1 if has_azp else 9)
    call("cutlass_scaled_mm_azp", given, azp_adj=sums, azp=azp if has_azp else None)
    assert_near(given["c"], product(given, (azp if has_azp else 1) * sums))
    with pytest.raises(ValueError, match="azp_adj has 5 elements; expected 32"):
        call("cutlass_scaled_mm_azp", given, azp_adj=azp)


@pytest.mark.parametrize(("stack", "activation"), [((), "identity"), ((2,), "relu")])
def test_fp8_gemm(rng, stack, activation):
    x, y, bias = (
        normal(rng, 2, 5, 64, dtype=E4M3),
        normal(rng, *stack, 32, 64, dtype=E4M3),
        normal(rng, 32),
    )
    given = dict(x=x, y=y, bias=bias, scale=0.3, output_dtype="float16", activation_type=activation)
    out = call("cutlass_fp8_fp8_half_gemm_fused", given, transpose_x=False, transpose_y=True)
    expected = 0.3 * wide(x) @ wide(y).swapaxes(-1, -2) + bias
    assert_near(out, np.maximum(expected, 0) if activation == "relu" else expected)
    with pytest.raises(ValueError, match="transpose_y=False"):
        call("cutlass_fp8_fp8_half_gemm_fused", given, transpose_x=False, transpose_y=False)


def test_group_swiglu(rng):
    x, counts = normal(rng, 3, 4, 64, dtype="bfloat16"), np.array([4, 0, 1])
    y = call("group_swiglu_with_masked", fc1_out_tensor=x, token_nums_per_expert=counts)
    gate, up = np.split(wide(x), 2, axis=-1)
    used = np.arange(4) < counts[:, None]
    assert_near(y[used], (gate / (1 + np.exp(-gate)) * up)[used])
    assert y.shape == (3, 4, 32)
