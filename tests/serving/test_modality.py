import numpy as np
import pytest

import rtkernels as rk
from tests.support import assert_same_bits, device, normal, poisoned


@pytest.mark.parametrize("tokens", [0, 1, 512, 1301])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_rows_of_each_kind(rng, tokens, dtype):
    types = rng.choice([-1, 0, 0, 1, 7], tokens).astype(dtype)
    *lists, counts = rk.serving.modality_rows(device(types))
    expected = [np.flatnonzero(types == 0).tolist(), np.flatnonzero(types > 0).tolist()]
    assert counts.tolist() == list(map(len, expected))
    assert [rows.tolist() for rows in lists] == [e + [-1] * (tokens - len(e)) for e in expected]


def test_splitting_and_merging_gives_the_mixed_array(rng):
    x, merged = normal(rng, (37, 64), "bfloat16"), poisoned((37, 64), "bfloat16")
    for rows in rk.serving.modality_rows(device(rng.integers(2, size=37)))[:2]:
        rk.scatter_rows(rk.gather_rows(x, rows), rows, merged)
    assert_same_bits(merged, x)
