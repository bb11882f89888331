"""A call that a range of sizes serves is the same as one that is planned afresh."""

import numpy as np
import pytest

from rtkernels.runtime import dispatch
from tests.conformance.guards import planning_afresh
from tests.conformance.support import Case, assert_identical, over_examples
from tests.support import device


@pytest.fixture
def planned(monkeypatch):
    """The ops of the calls that no remembered plan has served."""
    ops, cold_call = [], dispatch._cold_call

    def noting(op, arguments):
        if dispatch.INTERCEPTOR.get() is None:
            ops.append(op)
        return cold_call(op, arguments)

    monkeypatch.setattr(dispatch, "_cold_call", noting)
    return ops


@over_examples
def test_the_same_bits_as_a_fresh_plan(make, rng, planned):
    counts = [*rng.permutation(np.arange(33, 48))[:8], 1, 0, 7, 5]
    served = 0
    for tokens in map(int, counts):
        case, before = Case(make, tokens), len(planned)
        ranged = case.expected()
        served += len(planned) == before
        with planning_afresh():
            for got, expected in zip(ranged, case.expected(), strict=True):
                assert_identical(got, expected)
    assert served > 0 or not planned[-1]._plans_ranges


def outcome(case, arrays):
    try:
        case(*map(device, arrays))
    except (ValueError, TypeError) as error:
        return type(error), str(error)
    return None


@over_examples
def test_the_same_errors_as_a_fresh_plan(make):
    """Each array in turn is one of a call with another token count."""
    for tokens in (35, 37):
        Case(make, tokens).expected()
    case, other = Case(make, 39), Case(make, 38)
    for index, array in enumerate(other.arrays):
        if array.shape != case.arrays[index].shape:
            arrays = [*case.arrays[:index], array, *case.arrays[index + 1 :]]
            ranged = outcome(case, arrays)
            with planning_afresh():
                assert ranged == outcome(case, arrays)
