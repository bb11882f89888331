import itertools

import numpy as np
import pytest

import rtkernels as rk
from tests.support import Padded, assert_same_bits, assign, device, fetch


@pytest.mark.parametrize("bit_order", ["little", "big"])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("bool", (3, 5, 1024)), ("bool", (13,)), ("uint8", (4, 20)), ("bool", (2, 0))],
)
def test_pack_bits_matches_numpy(rng, dtype, shape, bit_order):
    values = (rng.integers(0, 2, shape) * rng.integers(1, 256, shape)).astype(dtype)
    expected = np.packbits(values, -1, bit_order)
    x, out = assign(Padded(shape, dtype).array, values), Padded(expected.shape, "uint8")
    rk.pack_bits(x, bit_order=bit_order, out=out.array)
    assert_same_bits(out.array, device(expected))
    out.assert_padding_untouched()


@pytest.mark.parametrize(
    ("segments", "dtype"), [(0, "int32"), (3, "int64"), (256, "int32"), (700, "int32")]
)
def test_pack_bits_starts_each_segment_on_a_byte(rng, segments, dtype):
    starts = np.cumsum([0, *rng.choice([0, 1, 7, 8, 9, 70], segments)])
    values = rng.random(starts[-1] + 20) < 0.5
    parts = [np.packbits(values[start:end]).tolist() for start, end in itertools.pairwise(starts)]
    packed, byte_starts = rk.pack_bits(
        device(values), indptr=device(starts, dtype), bit_order="big"
    )
    assert_same_bits(byte_starts, device(np.cumsum([0, *map(len, parts)]), dtype))
    expected = [*itertools.chain(*parts)]
    assert fetch(packed).tolist() == expected + [0] * (packed.size - len(expected))


def test_a_segment_that_reaches_outside_is_empty():
    packed, starts = rk.pack_bits(device([True] * 8), indptr=device([-8, 4, 7, 2**40]))
    assert fetch(packed).tolist() == [0b111, 0, 0, 0]
    assert fetch(starts).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rk.pack_bits(device([1])), TypeError, "x has dtype int64"),
        (lambda: rk.pack_bits(device([True]), bit_order="low"), ValueError, "bit_order is 'low'"),
        (lambda: rk.pack_bits(device([[True]]), indptr=device([0])), ValueError, "x has shape"),
        (lambda: rk.pack_bits(device([True]), indptr=device([], "int32")), ValueError, "empty"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
