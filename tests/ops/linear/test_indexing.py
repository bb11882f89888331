import numpy as np
import pytest

import rtkernels as rk
from tests.support import Padded, assert_same_bits, assign, device, fetch, huge, poisoned


@pytest.mark.parametrize(
    ("dtype", "width", "shift"),
    [
        ("bfloat16", 576, 0),
        ("float32", 9000, 0),
        ("float16", 64, 1),
        ("int64", 1, 0),
        ("uint8", 7, 0),
    ],
)
def test_gather_rows_repeats_and_zeroes(rng, dtype, width, shift):
    values = rng.uniform(1, 100, (6, width)).astype(dtype)
    x, out = (
        assign(Padded(values.shape, dtype).array, values),
        Padded((7, width), dtype, shift=shift),
    )
    rows = np.array([5, 0, -1, 5, 6, 2**32, 3])
    rk.gather_rows(x, device(rows), out=out.array)
    expected = np.append(values, np.zeros_like(values), 0)[np.where(rows < 0, 6, rows.clip(max=6))]
    assert_same_bits(out.array, device(expected))
    out.assert_padding_untouched()


def test_gather_rows_beyond_32_bit_offsets(rng):
    with huge((2**25 + 1, 128), "bfloat16") as x:
        assign(x[-1], rng.standard_normal(128))
        assert_same_bits(rk.gather_rows(x, device([2**25], "int32")), x[-1:])


def test_gather_rows_from_nothing():
    assert not fetch(rk.gather_rows(poisoned((0, 4), "int32"), device([0, -1]))).any()


@pytest.mark.parametrize(
    ("dtype", "width", "shift"), [("bfloat16", 576, 0), ("float32", 9000, 0), ("float16", 64, 1)]
)
def test_scatter_rows_skips_and_leaves_the_rest(rng, dtype, width, shift):
    values, before = rng.standard_normal((2, 6, width)).astype(dtype)
    x, destination = Padded(values.shape, dtype).array, Padded(before.shape, dtype, shift=shift)
    rows = device([5, -1, 0, 6, 2**32, 3])
    rk.scatter_rows(assign(x, values), rows, assign(destination.array, before))
    before[[5, 0, 3]] = values[[0, 2, 5]]
    assert_same_bits(destination.array, device(before))
    destination.assert_padding_untouched()


def test_scatter_rows_beyond_32_bit_offsets(rng):
    x = device(rng.standard_normal((1, 128)), "bfloat16")
    with huge((2**25 + 1, 128), "bfloat16") as destination:
        assert_same_bits(rk.scatter_rows(x, device([2**25], "int32"), destination)[-1:], x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rk.gather_rows(device([1]), device([0])), ValueError, "x has shape"),
        (lambda: rk.gather_rows(device([[1]]), device([0.0])), TypeError, "rows has dtype"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
