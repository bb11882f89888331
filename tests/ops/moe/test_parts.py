import numpy as np
import pytest

import rtkernels as rk
from tests.reference import moe as reference
from tests.support import ON_GPU, Padded, assert_close, assign, device, host, huge, normal, poisoned


def assert_sorts(ids, **options):
    order = rk.moe_sort(ids, **options)
    for field, expected in zip(
        order._fields, reference.moe_sort(host(ids), **options), strict=True
    ):
        np.testing.assert_array_equal(host(getattr(order, field)), expected, field)


@pytest.mark.parametrize("layout", [{}, {"block_size": 16}, {"capacity": 6, "block_size": 3}])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(0, 2, 3), (1, 1, 1), (37, 3, 5), (300, 8, 700), (70_000 if ON_GPU else 1700, 3, 4)],
)
def test_sort_matches_reference(rng, tokens, top_k, experts, layout):
    ids = rng.integers(-1, experts + 4, (tokens, top_k))
    view = assign(Padded(ids.shape, "int32", shift=1).array, ids)
    assert_sorts(view, num_experts=experts, expert_offset=2, **layout)


def test_sort_through_a_map(rng):
    ids, local = rng.integers(-1, 7, (30, 2)), np.array([2, -1, 0, 3, 2**32, 1])
    order = rk.moe_sort(device(ids, "int32"), num_experts=3, expert_map=device(local))
    expected = reference.moe_sort(np.append(local, -1)[ids], num_experts=3)
    for found, wanted in zip(order, expected, strict=True):
        np.testing.assert_array_equal(host(found), wanted)


def test_sort_with_the_most_experts_and_wild_ids(rng):
    ids = rng.integers(0, 4096, (40, 4))
    ids[::3, 1], ids[::4, 2], ids[7] = 2**32 + 1, -(2**63), 4095
    assert_sorts(device(ids, "int64"), num_experts=4096)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "width", "top_k", "shift"),
    [("bfloat16", "float32", 1160, 8, 0), ("float16", "float16", 131, 11, 1)],
)
def test_combine_matches_reference(rng, dtype, weight_dtype, width, top_k, shift):
    y = assign(Padded((20, width), dtype, shift=shift).array, rng.standard_normal((20, width)))
    rows = rng.integers(-2, 22, (6, top_k))
    rows[3] = -1
    weights = device(np.where(rows < 0, np.nan, rng.standard_normal(rows.shape)), weight_dtype)
    out = Padded((6, width), dtype, shift=shift)
    rk.moe_combine(y, weights, device(rows, "int32"), out=out.array)
    assert_close(out.array, reference.moe_combine(host(y), host(weights), rows), atol=4e-6)
    out.assert_padding_untouched()


def test_combine_adds_far_rows_to_a_residual_in_place(rng):
    rows, residual = np.array([[2, 0], [1, 2**32]]), normal(rng, (2, 8), "bfloat16")
    with huge((3, 2**30 + 8), "bfloat16") as whole:
        y = assign(whole[:, :8], rng.standard_normal((3, 8)))
        expected = host(residual) + reference.moe_combine(host(y), np.ones((2, 2)), rows)
        assert rk.moe_combine(y, None, device(rows), residual=residual, out=residual) is residual
    assert_close(residual, expected, atol=1e-6)


def test_combine_takes_a_residual_in_another_dtype(rng):
    y, residual = normal(rng, (3, 24), "bfloat16"), normal(rng, (2, 24), "float32")
    rows = np.array([[2, 0], [1, -1]])
    expected = host(residual) + reference.moe_combine(host(y), np.ones((2, 2)), rows)
    for out, dtype in (None, "bfloat16"), (residual, "float32"):
        total = rk.moe_combine(y, None, device(rows), residual=residual, out=out)
        assert total.dtype == dtype
        assert_close(total, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"num_experts": 0}, "num_experts is 0; expected 1 to 4096"),
        ({"block_size": 0}, "block_size is 0"),
        ({"expert_offset": -1}, "expert_offset is -1"),
        ({"capacity": 2**29}, "capacity is 536870912; expected 0 to"),
        ({"capacity": 6, "block_size": 4}, "expected a multiple of block_size"),
    ],
)
def test_wrong_sorts(wrong, message):
    with pytest.raises(ValueError, match=message):
        rk.moe_sort(poisoned((2, 2), "int32"), **{"num_experts": 4, **wrong})


def test_wrong_combines():
    y, rows = poisoned((4, 8), "float32"), poisoned((2, 2), "int32")
    with pytest.raises(ValueError, match="weights has shape"):
        rk.moe_combine(y, y, rows)
    with pytest.raises(ValueError, match="residual has shape"):
        rk.moe_combine(y, None, rows, residual=y)
    with pytest.raises(ValueError, match="expected top_k >= 1"):
        rk.moe_combine(y, None, rows[:, :0])
