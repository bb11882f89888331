"""Every op under CuPy's stream capture."""

import pytest

from tests.conformance.support import Case, assert_identical, over_examples
from tests.support import assign, device, fetch, xp

pytestmark = pytest.mark.gpu


@over_examples
def test_graph_replays_with_new_values_and_keeps_its_scratch(make):
    with xp.cuda.Stream(non_blocking=True) as stream:
        arrays = [device(array) for array in Case(make).arrays]
        stream.begin_capture()
        results = Case(make)(*arrays)
        graph = stream.end_capture()
        # Had the pool got the scratch back, it would now hand it to these.
        bystanders = [xp.zeros(2**power, "uint8") for power in range(9, 22) for _ in range(3)]
        Case(make, tokens=40).expected()
        for seed in (1, 2):
            case = Case(make, seed=seed)
            for array, values in zip(arrays, case.arrays, strict=True):
                assign(array, values)
            graph.launch()
            assert_identical([fetch(result) for result in results], case.expected()[0])
        assert not any(fetch(bystander).any() for bystander in bystanders)
