"""Every op on Paddle tensors."""

import numpy as np
import pytest

from tests.conformance.support import Case, assert_identical, over_examples, over_kinds_of_example
from tests.paddle_support import from_paddle, paddle, to_paddle


def tensors_of(case):
    """Paddle has no e8m0, whose scales may be bytes."""
    is_e8m0 = [array.dtype.name == "float8_e8m0fnu" for array in case.arrays]
    return [
        to_paddle(a.view("uint8") if e else a) for a, e in zip(case.arrays, is_e8m0, strict=True)
    ]


def assert_as_expected(case, results, tensors):
    for got, wanted in zip((results, tensors), case.expected(), strict=True):
        wanted = [a.view(np.uint8) if a.dtype.name == "float8_e8m0fnu" else a for a in wanted]
        assert_identical([from_paddle(tensor) for tensor in got], wanted)


@over_examples
def test_eager(make):
    for tokens in 5, 0, 6, 7:  # the last runs on a plan for a range of sizes
        case = Case(make, tokens)
        tensors = tensors_of(case)
        assert_as_expected(case, case(*tensors), tensors)


@over_kinds_of_example
def test_parameters_work_and_backward_raises(make):
    case = Case(make)
    tensors = [paddle.nn.Parameter(t, t.is_floating_point()) for t in tensors_of(case)]
    results = case(*tensors)
    assert_as_expected(case, results, tensors)
    for result in filter(paddle.is_floating_point, results):
        with pytest.raises(Exception, match=r"rtkernels\.\w+ .* has no backward"):
            result.backward()
