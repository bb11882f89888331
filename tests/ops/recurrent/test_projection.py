"""The split of the fused projections, and the gates."""

import numpy as np
import pytest

import rtkernels as rk
from tests.reference import recurrent as reference
from tests.support import Padded, assert_close, assign, device, host, normal, poisoned


@pytest.mark.parametrize(
    ("dtype", "key_heads", "heads", "key_dim", "value_dim", "shift"),
    [("bfloat16", 2, 4, 16, 8, 0), ("float16", 3, 3, 8, 8, 1), ("float32", 1, 5, 3, 1, 0)],
)
def test_split(rng, dtype, key_heads, heads, key_dim, value_dim, shift):
    shape = (9, 2 * (key_heads * key_dim + heads * value_dim))
    qkvz = assign(Padded(shape, dtype, shift=shift).array, rng.standard_normal(shape))
    ba = normal(rng, (9, 2 * heads), "float32")
    expected = reference.split_gated_projection(host(qkvz), host(ba), key_heads, key_dim)
    dtypes = (dtype, dtype, "float32", "float32")
    views = [Padded(x.shape, kind) for x, kind in zip(expected, dtypes, strict=True)]
    out = tuple(view.array for view in views)
    rk.split_gated_projection(qkvz, ba, key_heads=key_heads, key_dim=key_dim, out=out)
    for view, wanted in zip(views, expected, strict=True):
        np.testing.assert_array_equal(host(view.array), wanted)
        view.assert_padding_untouched()


@pytest.mark.parametrize(
    ("width", "gates", "key_heads", "message"),
    [
        (32, 4, 0, "key_heads is 0"),
        (32, 6, 2, "ba has 6"),
        (34, 4, 2, "qkvz has 34"),
        (16, 4, 2, "qkvz has 16"),
    ],
)
def test_split_of_widths_that_do_not_fit(width, gates, key_heads, message):
    qkvz, ba = poisoned((1, width), "float16"), poisoned((1, gates), "float16")
    with pytest.raises(ValueError, match=message):
        rk.split_gated_projection(qkvz, ba, key_heads=key_heads, key_dim=4)


@pytest.mark.parametrize(("dtype", "channels"), [("bfloat16", ()), ("float32", (7,))])
def test_gates_from_far_below_to_far_above_zero(rng, dtype, channels):
    a, b = normal(rng, (70, 5, *channels), dtype, 8), normal(rng, (70, 10), dtype, 8)[:, ::2]
    assign(a[0], 3000.0)
    a_log, dt_bias = device(rng.uniform(-4, 3, 5), "float32"), normal(rng, (5, *channels), dtype)
    out = poisoned(a.shape, "float32"), poisoned(b.shape, dtype)
    g, beta = rk.gated_delta_gates(a, b, a_log, dt_bias, out=out)
    expected = reference.gated_delta_gates(*map(host, (a, b, a_log, dt_bias)))
    assert_close(g, expected[0], rtol=2e-5)
    assert_close(beta, expected[1], atol=1e-5 * expected[1])
