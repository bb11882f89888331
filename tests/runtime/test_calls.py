"""What every call goes through before its launch."""

import functools
import gc
import logging
import sys

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.norm.functions import Rmsnorm
from rtkernels.runtime.plan_cache import MAX_PLANS
from tests.support import ON_GPU, assert_same_bits, fetch, normal, xp


def test_host_arrays_are_never_simulated_silently(monkeypatch):
    x = np.ones((2, 64), np.float32)
    monkeypatch.setenv("RTKERNELS_SIMULATE", "1")
    np.testing.assert_allclose(rk.rmsnorm(x), 1.0, rtol=1e-5)
    monkeypatch.delenv("RTKERNELS_SIMULATE")
    for planned_or_not in (x, x[:1]):
        with pytest.raises(ValueError, match=r"host memory.*RTKERNELS_SIMULATE=1"):
            rk.rmsnorm(planned_or_not)


def test_a_second_call_is_not_planned_again(rng, monkeypatch):
    x = normal(rng, (2, 64), "float32")
    expected = rk.rmsnorm(x, eps=0.125)
    monkeypatch.setattr(Rmsnorm, "check", None)
    assert_same_bits(rk.rmsnorm(x, eps=0.125), expected)


def test_numpy_scalars_are_numbers(rng):
    x = normal(rng, (2, 64), "float32")
    assert_same_bits(rk.rmsnorm(x, eps=np.float32(0.25)), rk.rmsnorm(x, eps=0.25))


@pytest.mark.parametrize(
    ("eps", "error", "message"),
    [
        ({}, TypeError, "eps is {}; expected a number"),
        (None, TypeError, "eps is None; expected a number"),
        (1e300, ValueError, "eps is 1e.300, which does not fit float"),
    ],
)
def test_wrong_options_are_named(rng, eps, error, message):
    with pytest.raises(error, match=message):
        rk.rmsnorm(normal(rng, (2, 64), "float32"), eps=eps)


def test_overlap_with_a_written_array_is_refused_on_every_call(rng):
    whole, other = normal(rng, (5, 64), "float32"), normal(rng, (4, 64), "float32")
    before = fetch(whole)
    rk.rmsnorm(whole[:4], out=other)
    with pytest.raises(ValueError, match="x and out overlap"):
        rk.rmsnorm(whole[:4], out=whole[1:])
    with pytest.raises(ValueError, match="out and residual overlap"):
        rk.add_rmsnorm(other, whole[:4], out=whole[:4])
    np.testing.assert_array_equal(fetch(whole), before)


def test_strided_views_are_refused_just_where_they_share_an_element(rng):
    whole, numbers = normal(rng, (12, 24), "float32"), np.arange(12 * 24).reshape(12, 24)

    def random_window():
        row, step, column = rng.integers(4), rng.integers(1, 4), 4 * rng.integers(5)
        return slice(row, row + 3 * step, step), slice(column, column + 8)

    outcomes = set()
    for x, out in ((random_window(), random_window()) for _ in range(100)):
        overlaps = x != out and np.intersect1d(numbers[x], numbers[out]).size > 0
        outcomes.add(overlaps)
        expected = rk.rmsnorm(whole[x])
        if overlaps:
            with pytest.raises(ValueError, match="x and out overlap"):
                rk.rmsnorm(whole[x], out=whole[out])
        else:
            assert_same_bits(rk.rmsnorm(whole[x], out=whole[out]), expected)
    assert outcomes == {False, True}


def test_a_written_view_may_not_overlap_itself(rng):
    windows = xp.lib.stride_tricks.as_strided(normal(rng, 128, "float32"), (3, 64), (128, 4))
    with pytest.raises(ValueError, match="out is written, so it cannot be a view that overlaps"):
        rk.rmsnorm(normal(rng, (3, 64), "float32"), out=windows)


def test_precompile_leaves_a_weight_that_is_prepared_lazily_right(rng):
    x, weight = normal(rng, (3, 128), "float16"), normal(rng, (64, 128), "float16")

    def prepare():
        return rk.prepare_weight(rk.quantize(rk.hadamard_transform(weight), rk.INT4_GROUP))

    prepared = functools.cache(prepare)
    rk.precompile(lambda: rk.linear(x, prepared()))
    assert_same_bits(rk.linear(x, prepared()), rk.linear(x, prepare()))


def test_a_broadcast_view_can_be_read_but_not_written(rng):
    row = normal(rng, 64, "float32")
    rows = xp.lib.stride_tricks.as_strided(row, (3, 64), (0, 4))
    assert_same_bits(rk.rmsnorm(rows)[2], rk.rmsnorm(row))
    with pytest.raises(ValueError, match="out is written, so it cannot be a broadcast view"):
        rk.rmsnorm(normal(rng, (3, 64), "float32"), out=rows)


def test_a_read_only_numpy_array_is_not_written(monkeypatch):
    monkeypatch.setenv("RTKERNELS_SIMULATE", "1")
    x = np.frombuffer(bytes(256), np.float32)
    with pytest.raises(ValueError, match="out is read-only"):
        rk.rmsnorm(x, out=x)


def test_a_spec_stands_in_only_under_precompile():
    x = rk.Spec((3, 64), "float32")
    assert rk.precompile(lambda: rk.add_rmsnorm(rk.rmsnorm(x), x)) == 2
    with pytest.raises(TypeError, match="x is a Spec"):
        rk.rmsnorm(x)


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match="x has 2147483648 rows; the limit is 2147483647"):
        rk.precompile(rk.rmsnorm, rk.Spec((2**31, 8), "float16"))


def test_changing_shapes_and_options_compile_nothing_and_leave_memory_flat(rng, caplog):
    x = normal(rng, (1000 if ON_GPU else 3, 8), "float32")
    layers = 50 if ON_GPU else 1  # 100,000 calls on a GPU

    def call_many(first, count):
        for index in range(first, first + count):
            for _ in range(layers):
                rk.rmsnorm(x[: 1 + index % len(x)], eps=1.0 + index)

    def memory():
        gc.collect()
        return sys.getallocatedblocks(), xp.get_default_memory_pool().total_bytes() if ON_GPU else 0

    call_many(0, MAX_PLANS)
    host_blocks, device_bytes = memory()
    with caplog.at_level(logging.INFO, "rtkernels"):
        call_many(MAX_PLANS, 2000)
    assert caplog.messages == []
    assert len(Rmsnorm._plans.runners) <= 2 * MAX_PLANS
    host_blocks_after, device_bytes_after = memory()
    assert host_blocks_after - host_blocks < 10 * MAX_PLANS  # a plan takes about a hundred
    assert device_bytes_after <= device_bytes
