"""What the cards after Ampere get besides the portable kernel, on the simulator as each."""

import pytest

import rtkernels as rk
from rtkernels.runtime.implementations import assuming_trials_won
from rtkernels.runtime.recording import record
from tests.ops.attention.batch import DECODES, Batch, spoil_pages
from tests.ops.linear.test_later_cards import FP8, TMA, picked
from tests.support import assert_close

pytestmark = pytest.mark.other_cards

# Tiles of keys that are whole, that a window or an end cuts, and more than there are stages.
UNEVEN = [(150, 421), (70, 200), (1, 130), (0, 9), (40, 0), (66, 66)]
FP8_OPERANDS = dict(quant=("e4m3", "head"), q_quant=("e4m3", "token"))


def checked_with_short_sums(batch, arguments):
    """Gives the implementations. Scores keep 13 bits, far more than their codes have."""
    (out, lse), names = picked(rk.paged_attention, **arguments, return_lse=True)
    expected, expected_lse, magnitude = batch.expected(causal=True)
    assert_close(out, expected, atol=0.015 * magnitude + 1e-6)
    assert_close(lse, expected_lse, atol=0.01)
    return names


def test_boxes_of_pages_with_holes(rng, simulate):
    simulate("sm_120")
    batch = Batch(rng, UNEVEN, dims=(128, 128))
    arguments = batch.paged(16, layout="NHD")
    modify = spoil_pages(rng, arguments)
    assert picked(batch.check, arguments, modify=modify)[1] == {TMA}
    assert picked(batch.check, batch.paged(8, layout="HND", layer=1))[1] == {TMA}


def test_boxes_for_eight_warps(rng, simulate):
    card = simulate("sm_120")
    batch = Batch(rng, UNEVEN, heads=(8, 2), dims=(128, 128))
    arguments = batch.paged(16)
    assert picked(batch.check, arguments, modify=spoil_pages(rng, arguments))[1] == {TMA}
    with assuming_trials_won():
        _, kernel = record(rk.paged_attention, kwargs=arguments, device=card)[-1]
    assert (kernel.constants["QUERY_WARPS"], kernel.constants["STAGES"]) == (8, 2)


def test_boxes_of_packed_requests_with_more_stages(rng, simulate):
    simulate("sm_100")
    batch = Batch(rng, UNEVEN, dims=(192, 72), dtype="float16")
    for options in dict(causal=True, window=(300, 0)), {}:
        assert picked(batch.check, batch.ragged(), **options)[1] == {TMA}


@pytest.mark.parametrize(
    ("target", "name", "lengths", "dims"),
    [("sm_89", FP8, DECODES, (160, 64)), ("sm_120", TMA, [(130, 140)] * 2, (64, 64))],
)
def test_fp8_scores(rng, simulate, target, name, lengths, dims):
    simulate(target)
    batch = Batch(rng, lengths, dims=dims, **FP8_OPERANDS)
    assert checked_with_short_sums(batch, batch.paged()) == {name}


def test_a_small_sm_gets_eight_warps(rng, simulate):
    card = simulate("sm_86")
    batch = Batch(rng, UNEVEN, dims=(256, 256))
    arguments = batch.paged()
    batch.check(arguments, modify=spoil_pages(rng, arguments))
    launched = record(rk.paged_attention, kwargs=arguments, device=card)
    kernels = [kernel.constants for _, kernel in launched if kernel.name == "attention"]
    assert [(each["THREADS"], each["MIN_BLOCKS"]) for each in kernels] == [(128, 2), (256, 1)]


def test_short_decode_in_clusters(rng, simulate):
    simulate("sm_100")
    batch = Batch(rng, [(1, 130), (1, 37)])
    assert picked(batch.check, batch.decode())[1] == {"short decode in clusters"}
