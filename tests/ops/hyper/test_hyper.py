import numpy as np
import pytest

import rtkernels as rk
from tests.reference import hyper as reference
from tests.reference.norm import rmsnorm
from tests.support import (
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    host,
    normal,
    poisoned,
    rounding_error,
)

NOISE = 2e-6  # of a float32 sum whose terms are of size one
over_shapes = pytest.mark.parametrize(
    ("shape", "dtype", "shift"),
    [((70, 4, 1032), "bfloat16", 0), ((3, 3, 37), "float16", 1), ((17, 6, 20), "float32", 0)],
)


def padded(rng, shape, dtype, shift):
    whole = Padded(shape, dtype, shift=shift)
    assign(whole.array, rng.standard_normal(shape))
    return whole


def parameters(rng, n, hidden, parts=3):
    features = n if parts == 1 else n * (2 + n)
    weight = normal(rng, (features, n * hidden), "float32", (n * hidden) ** -0.5)
    return weight, device(rng.uniform(1, 2, parts), "float32"), normal(rng, features, "float32")


def block_result(rng, shape, dtype):
    tokens, n, hidden = shape
    gates = (device(rng.random(size), "float32") for size in [(tokens, n), (tokens, n, n)])
    return normal(rng, (tokens, hidden), dtype), *gates


@over_shapes
def test_a_connection_after_a_block(rng, shape, dtype, shift):
    whole, previous = padded(rng, shape, dtype, shift), block_result(rng, shape, dtype)
    learned, gain = parameters(rng, *shape[1:]), normal(rng, shape[2], "float32")
    options = dict(norm_eps=0.1, eps=0.01, iterations=3)
    mixed = reference.hyper_mix(host(whole.array), *map(host, previous))
    x, post, comb, streams = rk.hyper_connection(
        whole.array, *learned, previous=previous, norm_weight=gain, **options
    )
    assert streams is whole.array
    whole.assert_padding_untouched()
    assert_close(streams, mixed, atol=NOISE)
    expected = reference.hyper_connection(host(streams), *map(host, learned), **options)
    normed = rmsnorm(expected[0], host(gain), eps=0.1)
    assert_close(x, normed, rtol=2.5 * rounding_error(dtype) + NOISE, atol=4 * NOISE)
    assert_close(post, expected[1], atol=NOISE)
    assert_close(comb, expected[2], atol=NOISE)


def test_only_the_norm_of_the_input_need_fit_float16(rng):
    streams = padded(rng, (3, 3, 37), "float16", 1).array
    assign(streams, rng.uniform(4e4, 6e4, streams.shape))
    learned, gain = parameters(rng, 3, 37), normal(rng, 37, "float32")
    assign(learned[2], 9)
    expected, *_ = reference.hyper_connection(*map(host, (streams, *learned)))
    x, *_ = rk.hyper_connection(streams, *learned, norm_weight=gain)
    assert_close(x, rmsnorm(expected, host(gain)), atol=4 * NOISE)


@pytest.mark.parametrize(("size", "eps"), [(1e25, 1e-6), (1e-25, 0.0)])
def test_streams_whose_squares_leave_float32(rng, size, eps):
    shape = 17, 6, 20
    streams, (y, post, _) = (
        padded(rng, shape, "float32", 0).array,
        block_result(rng, shape, "float32"),
    )
    assign(streams[::2], host(streams[::2]) * size)
    learned, gains = parameters(rng, 6, 20), normal(rng, (6, 20), "float32")
    x, *gates = reference.hyper_connection(*map(host, (streams, *learned)), norm_eps=eps)
    results = rk.hyper_connection(streams, *learned, norm_weight=gains[0], norm_eps=eps)
    for found, wanted in zip(results, [rmsnorm(x, host(gains[0]), eps=eps), *gates], strict=True):
        assert_close(found, wanted, atol=4 * NOISE)
    normed, _ = rk.hyper_mix_rmsnorm(streams, assign(y, 0), post, weight=gains, eps=eps)
    assert_close(normed, rmsnorm(host(streams), host(gains), eps=eps), atol=NOISE)


def test_the_first_connection_and_the_head(rng):
    streams = normal(rng, (5, 4, 1032), "bfloat16")
    learned, of_head = parameters(rng, 4, 1032), parameters(rng, 4, 1032, parts=1)
    expected = reference.hyper_connection(*map(host, (streams, *learned)))
    for found, wanted in zip(rk.hyper_connection(streams, *learned), expected, strict=True):
        assert_close(found, wanted, atol=NOISE)
    expected = reference.hyper_connection(*map(host, (streams, *of_head)))
    assert_close(rk.hyper_head(streams, *of_head), expected, atol=NOISE)


def test_a_token_does_not_depend_on_the_others(rng):
    streams, learned = normal(rng, (300, 4, 1032), "bfloat16"), parameters(rng, 4, 1032)
    assign(streams[20], np.nan)
    whole, part = (
        rk.hyper_connection(rows, *learned, batch_invariant=True)
        for rows in (streams, streams[21:24])
    )
    for all_rows, few in zip(whole, part, strict=True):
        assert_same_bits(few, all_rows[21:24])


@over_shapes
def test_mixing_alone_and_with_the_norm(rng, shape, dtype, shift):
    whole, (y, post, comb) = padded(rng, shape, dtype, shift), block_result(rng, shape, dtype)
    before, weight = host(whole.array), normal(rng, shape[1:], dtype)
    new = rk.hyper_mix(whole.array, y, post, comb, new_streams=poisoned(shape, dtype))
    assert_close(new, reference.hyper_mix(before, *map(host, (y, post, comb))), atol=NOISE)
    options = dict(weight=weight, eps=0.1, weight_offset=1.0)
    normed, streams = rk.hyper_mix_rmsnorm(whole.array, y, post, **options)
    assert_close(streams, reference.hyper_mix(before, host(y), host(post)), atol=NOISE)
    assert_close(normed, rmsnorm(host(streams), host(weight) + 1, eps=0.1), atol=NOISE)
    whole.assert_padding_untouched()


@over_shapes
def test_gates_for_each_element(rng, shape, dtype, shift):
    arrays = [padded(rng, size, dtype, shift).array for size in (shape, shape, shape[:2])]
    expected = reference.hyper_gate(*map(host, arrays))
    for found, wanted in zip(rk.hyper_gate(*arrays), expected, strict=True):
        assert_close(found, wanted, atol=NOISE)
    assert_close(*rk.hyper_gate(*arrays[:2]), expected[0], atol=NOISE)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: dict(streams=poisoned((2, 9, 8), "float16")), "the number of streams"),
        (lambda: dict(weight=poisoned((2, 16), "float32")), "weight has shape"),
        (lambda: dict(iterations=0), "iterations is 0"),
        (lambda: dict(eps=-1.0), "eps is -1"),
        (lambda: dict(new_streams=poisoned((2, 2, 8), "float16")), "no previous block"),
    ],
)
def test_wrong_arguments(rng, wrong, message):
    call = dict(zip(("weight", "scales", "bias"), parameters(rng, 2, 8), strict=True))
    with pytest.raises(ValueError, match=message):
        rk.hyper_connection(**call | dict(streams=poisoned((2, 2, 8), "float16")) | wrong())
