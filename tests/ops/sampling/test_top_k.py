import numpy as np
import pytest

import rtkernels as rk
from tests.reference import sampling as reference
from tests.support import assign, device, fetch, host, poisoned


def assert_top_k(x, k, sorted):
    values, indices = rk.top_k(x, k, sorted=sorted)
    expected = reference.top_k(host(x), k)
    expected = expected if sorted else np.sort(expected)
    np.testing.assert_array_equal(fetch(indices), expected)
    assert values.dtype == x.dtype
    gathered = np.take_along_axis(host(x), expected, 1)
    np.testing.assert_array_equal(host(values), np.fmax(gathered, -np.inf))


def hard_rows(rng, width):
    """Random, few distinct values, all equal, rising, crowded, and mostly impossible."""
    rows = rng.standard_normal((7, width))
    rows[1] = rng.choice([-1.0, -0.0, 0.0, 2.0], width, p=[0.4, 0.3, 0.29, 0.01])
    rows[2] = 3
    rows[3].sort()
    rows[4] = 1 + rows[4] * 1e-5
    rows[5] = rng.choice([np.nan, -np.inf, np.inf, 1.0], width, p=[0.5, 0.498, 0.001, 0.001])
    rows[6] = np.nan
    return rows


@pytest.mark.parametrize("sorted", [False, True])
@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [
        (1, 1, "float32"),
        (1000, 0, "float32"),
        (1000, 37, "float32"),
        (1000, 1000, "bfloat16"),
        (7000, 4500, "float32"),
        (20_000, 1, "float32"),
        (20_001, 50, "float16"),
        (20_000, 700, "float32"),
    ]
    + [
        pytest.param(*case, marks=pytest.mark.gpu)
        for case in [
            (65_536, 2048, "float32"),
            (151_936, 20, "bfloat16"),
            (128_256, 128_256, "float32"),
            (2**21, 9000, "bfloat16"),
        ]
    ],
)
def test_exactly_the_largest_and_the_earliest_of_ties(rng, width, k, dtype, sorted):
    assert_top_k(device(hard_rows(rng, width), dtype), k, sorted)


@pytest.mark.parametrize(("width", "shift"), [(1000, 0), (20_000, 1)])
def test_views_read_only_their_own_columns(rng, width, shift):
    whole = device(np.full((3, width + 16), 99.0), "float16")
    x = assign(whole[:, 8 + shift : 8 + shift + width], rng.standard_normal((3, width)))
    assert_top_k(x, 50, sorted=True)


@pytest.mark.parametrize(
    ("shape", "k", "error", "message"),
    [
        ((8,), 1, ValueError, r"x has shape \[8\]"),
        ((4, 8), 9, ValueError, "k is 9; expected 0 to 8"),
        ((4, 8), -1, ValueError, "k is -1"),
        ((4, 8), 1.5, TypeError, "k is 1.5"),
        ((0, 2**24 + 1), 1, ValueError, "the limit is 16777216"),
    ],
)
def test_wrong_arguments_are_named(shape, k, error, message):
    with pytest.raises(error, match=message):
        rk.top_k(poisoned(shape, "float32"), k)
