import itertools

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


def test_pack_bits_with_wild_segments_stays_inside():
    packed, _ = rk.pack_bits(device([True] * 8), indptr=device([-8, 4, 2**40, 3]))
    assert fetch(packed).tolist() == [0, 0x0F, 0x0F, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rk.gather_rows(device([1]), device([0])), ValueError, "x has shape"),
        (lambda: rk.gather_rows(device([[1]]), device([0.0])), TypeError, "rows has dtype"),
        (lambda: rk.pack_bits(device([1])), TypeError, "x has dtype int64"),
        (lambda: rk.pack_bits(device([True]), bit_order="low"), ValueError, "bit_order is 'low'"),
        (lambda: rk.pack_bits(device([[True]]), indptr=device([0])), ValueError, "x has shape"),
        (lambda: rk.pack_bits(device([True]), indptr=device([], "int32")), ValueError, "empty"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
