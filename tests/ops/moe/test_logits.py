import numpy as np
import pytest

import rtkernels as rk
from tests.support import Padded, assert_close, assert_same_bits, assign, host, normal, poisoned


@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "dtype", "shift"),
    [
        (1, 128, 2688, "bfloat16", 0),
        (150, 40, 264, "bfloat16", 0),
        (19, 3, 37, "float16", 1),
        (9, 8, 100, "float32", 0),
        (2, 8, 0, "bfloat16", 0),
    ],
)
def test_has_the_precision_of_float32(rng, tokens, experts, hidden, dtype, shift):
    x, weight = (
        assign(Padded((rows, hidden), kind, shift=shift).array, rng.normal(size=(rows, hidden)))
        for rows, kind in [(tokens, dtype), (experts, "float32")]
    )
    bias, out = normal(rng, experts, "float16"), Padded((tokens, experts), "float32", shift=shift)
    assert rk.router_logits(x, weight, bias=bias, out=out.array) is out.array
    terms = np.sqrt(host(x) ** 2 @ host(weight).T ** 2)
    assert_close(out.array, host(x) @ host(weight).T + host(bias), atol=2**-20 * terms)
    out.assert_padding_untouched()


def test_batch_invariance(rng):
    x, weight = normal(rng, (300, 1024), "bfloat16"), normal(rng, (64, 1024), "float32")
    whole, part = (rk.router_logits(rows, weight, batch_invariant=True) for rows in (x, x[21:24]))
    assert_same_bits(part, whole[21:24])


@pytest.mark.parametrize(
    ("shape", "message"), [((4, 9), "weight has shape"), ((5000, 8), "number of experts")]
)
def test_wrong_weights(shape, message):
    with pytest.raises(ValueError, match=message):
        rk.router_logits(poisoned((2, 8), "float16"), poisoned(shape, "float32"))
