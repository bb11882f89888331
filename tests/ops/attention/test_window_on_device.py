"""A window's sides as device scalars, as a loop over local and global layers has them."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention.batch import Batch
from tests.support import device


@pytest.mark.parametrize("requests", [[(1, 300), (1, 17)], [(150, 200), (1, 90)]], ids=str)
@pytest.mark.parametrize(
    ("sides", "window"),
    [((70, 2), (70, 2)), ((-1, 0), (None, 0)), ((0, 2**32), (0, None))],
    ids=str,
)
def test_sides_on_the_device(rng, requests, sides, window):
    def attend(window, **arguments):
        return rk.paged_attention(**arguments, window=[device(np.array(side)) for side in sides])

    batch = Batch(rng, requests)
    call = batch.decode() if requests[0][0] == 1 else batch.paged()
    batch.check(call, function=attend, window=window, causal=False)


def test_a_side_is_one_integer(rng):
    call = Batch(rng, [(1, 5)]).paged()
    with pytest.raises(ValueError, match=r"window\[0\] has shape \[2\]"):
        rk.paged_attention(**call, window=(device([1, 2]), None))
