import numpy as np
import pytest

import rtkernels as rk
from tests.support import (
    FLOATS,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    host,
    huge,
    normal,
    poisoned,
)


@pytest.mark.parametrize(("shape", "shift"), [((3, 4104), 0), ((2, 3, 37), 1)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_reference_in_padded_views(rng, dtype, shape, shift):
    x = assign(Padded(shape, dtype, shift=shift).array, rng.standard_normal(shape))
    y, out = normal(rng, shape, dtype), Padded(shape, dtype, shift=shift)
    rk.scaled_add(x, y, x_scale=0.3, y_scale=device(-2.0, "float32"), out=out.array)
    assert_close(out.array, 0.3 * host(x) - 2 * host(y), atol=1e-7)
    out.assert_padding_untouched()


@pytest.mark.parametrize("shape", [(3, 4104), (2, 3, 37)])
def test_scales_for_each_column(rng, shape):
    x, y = normal(rng, shape, "bfloat16"), normal(rng, shape, "bfloat16")
    scales = normal(rng, (shape[-1], 2), "float32")
    for x_scale, y_scale in (scales[:, 0], scales[:, 1]), (scales[0, 0, ...], scales[:, 1]):
        result = rk.scaled_add(x, y, x_scale=x_scale, y_scale=y_scale)
        assert_close(result, host(x) * host(x_scale) + host(y) * host(y_scale), atol=1e-6)


def test_addend_and_scales_of_other_dtypes(rng):
    x, y = normal(rng, (3, 64), "float32"), normal(rng, (3, 64), "bfloat16")
    scale = normal(rng, 64, "float16")
    assert_close(rk.scaled_add(x, y, y_scale=scale), host(x) + host(y) * host(scale), atol=1e-6)


@pytest.mark.parametrize("overwritten", [0, 1])
def test_in_place(rng, overwritten):
    arrays = normal(rng, (3, 64), "float16"), normal(rng, (3, 64), "float16")
    expected = rk.scaled_add(*arrays, x_scale=0.5)
    assert_same_bits(rk.scaled_add(*arrays, x_scale=0.5, out=arrays[overwritten]), expected)


def test_rows_beyond_32_bit_offsets(rng):
    y = normal(rng, (3, 64), "float16")
    with huge((3, 2**31 + 64), "float16") as whole:
        x = assign(whole[:, :64], host(y))
        assert_close(rk.scaled_add(x, y, out=x), 2 * host(y))


def test_completes_a_general_matrix_product(rng):
    a, b, c = (normal(rng, shape, "float16") for shape in ((3, 64), (8, 64), (3, 8)))
    result = rk.scaled_add(rk.linear(a, b), c, x_scale=0.5, y_scale=2.0)
    assert_close(result, 0.5 * host(a) @ host(b).T + 2 * host(c), atol=0.01)


def test_wrong_arguments_are_named():
    x = poisoned((3, 8), "float16")
    with pytest.raises(ValueError, match=r"y has shape \[2, 8\]; expected \[3, 8\]"):
        rk.scaled_add(x, x[:2])
    with pytest.raises(ValueError, match=r"x_scale has shape \[3\]; expected \[8\]"):
        rk.scaled_add(x, x, x_scale=device(np.ones(3), "float32"))
