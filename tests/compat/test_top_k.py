"""The best keys of each row's window, as both libraries give them."""

import numpy as np
import pytest
import torch

from rtkernels.compat import flashinfer, sgl_kernel
from tests.compat.support import host, ints, tensor

STARTS, LENGTHS = np.array([0, 7, 3, 9, 10]), np.array([12, 2, 9, 0, 2])


def case(rng, k, starts=STARTS, later=False):
    """Scores with ties and -inf, huge or NaN outside the windows, and the expected places."""
    scores, places = rng.choice([np.nan, np.inf], (5, 12)), np.full((5, k), -1)
    for row, (start, length) in enumerate(zip(starts, LENGTHS, strict=True)):
        own = scores[row, start : start + length] = rng.choice([-np.inf, -1, 0, 2], length)
        best = sorted(range(length), key=lambda i: (-own[i], -i if later else i))[:k]
        places[row, : len(best)] = sorted(best)
    return tensor(scores, torch.float32), places


def assert_places(found, places, values):
    assert found.dtype == torch.int32
    np.testing.assert_array_equal(host(found), np.where(places < 0, -1, values))


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("k", [4, 16])
def test_flashinfers(rng, k, later):
    (scores, places), lengths = case(rng, k, later=later), ints(LENGTHS)
    options = dict(tie_break=2 * later, row_starts=ints(STARTS))
    found = flashinfer.top_k_ragged_transform(scores, ints(STARTS * 100), lengths, k, **options)
    assert_places(found, places, places + STARTS[:, None] * 100)

    table, requests = rng.permutation(60).reshape(5, 12), np.array([[4], [0], [0], [1], [2]])
    arguments = scores, ints(table), lengths, k, ints(requests[:, 0])
    found = flashinfer.top_k_page_table_transform(*arguments, **options)
    assert_places(found, places, table[requests, places + STARTS[:, None]])
    out, raw = ints(np.full((2, 5, k), -7))
    options.update(page_table_row_starts=ints([1] * 5), page_size=4, out=out, out_raw_indices=raw)
    flashinfer.top_k_page_table_transform(*arguments, **options)
    assert_places(out, places, table[requests, 1 + places // 4] * 4 + places % 4)
    assert_places(raw, places, places)


@pytest.mark.parametrize("starts", [None, STARTS])
def test_sgl_kernels(rng, starts):
    scores, places = case(rng, 4, 0 * STARTS if starts is None else starts)
    given, last = (scores, ints(LENGTHS)), (4, None if starts is None else ints(starts))
    assert_places(sgl_kernel.fast_topk_v2(*given, *last), places, places)
    found = sgl_kernel.fast_topk_transform_ragged_fused(*given, ints(STARTS), *last)
    assert_places(found, places, places + STARTS[:, None])
    table = rng.permutation(36).reshape(3, 12)
    found = sgl_kernel.fast_topk_transform_fused(*given, ints(table), ints([0, 2, 2, 4]), *last)
    places[4] = -1  # a row of no request reads nobody's table
    assert_places(found, places, table[[[0], [0], [2], [2], [0]], places])
