"""The portable kernel's larger tiles, which need more work or a larger SM than other tests give."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.recording import record
from tests.ops.attention.batch import Batch, rounded, spoil_pages
from tests.ops.mla.test_mla import LatentBatch

pytestmark = pytest.mark.other_cards

LONG = [(150, 421), (70, 200), (1, 130), (40, 0), (66, 66)]


def constants_of_last(card, function, arguments, *names):
    launched = record(function, kwargs=arguments, device=card)
    *_, kernel = (kernel for _, kernel in launched if kernel.name == "attention")
    return tuple(kernel.constants[name] for name in names)


@pytest.mark.parametrize(
    ("target", "stages", "quant"),
    [("sm_80", 2, None), ("sm_86", 1, None), ("sm_80", 2, ("int4", "token"))],
)
def test_two_slabs(rng, simulate, target, stages, quant):
    card = simulate(target)
    batch = Batch(rng, LONG, dims=(128, 128), quant=quant)
    arguments = batch.paged()
    batch.check(arguments, modify=spoil_pages(rng, arguments), window=(300, 0))
    assert constants_of_last(card, rk.paged_attention, arguments, "SLABS", "STAGES") == (2, stages)


def test_peaks_that_keep_rising_in_some_rows(rng, simulate):
    simulate("sm_80")
    batch = Batch(rng, LONG, dims=(128, 128))
    for keys in batch.k.values:
        keys[..., 0] = rounded(np.arange(len(keys)) / 2, batch.dtype)[:, None]
    batch.check(batch.paged())


def test_an_a100_takes_64_rows_of_mla(rng, simulate):
    card = simulate("sm_80")
    batch = LatentBatch(rng, [(1, 300), (1, 20), (1, 70)], heads=72)
    arguments = batch.decode()
    batch.check(arguments, modify=spoil_pages(rng, arguments))
    names = "QUERY_WARPS", "SCORE_WARPS"
    assert constants_of_last(card, batch.function, dict(arguments, scale=1), *names) == (4, 2)
