"""common/codes.cuh against ml_dtypes: every code, and every place where rounding changes."""

from pathlib import Path

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.common.formats import Element
from tests.reference import quant as reference
from tests.support import device, fetch

THREADS = 128


class ConvertCodes(rk.Op):
    floats: rk.Spec
    words: rk.Spec
    element: Element
    as_sm_80: bool

    def check(self):
        return rk.Spec(self.words.shape, "uint8"), rk.Spec((6, self.floats.size), "float32")

    def plan(self, results, device):
        kernel = rk.Kernel(
            Path(__file__).with_name("convert_codes.cu"),
            THREADS=THREADS,
            headers={"switches": "#define WITHOUT_FP8_INSTRUCTIONS" if self.as_sm_80 else ""},
            Code=self.element,
        )
        params = dict(floats=self.floats, words=self.words, encoded=results[0], decoded=results[1])
        yield rk.Launch(kernel, grid=self.words.size // 4 // THREADS, params=params)


@pytest.mark.parametrize(
    ("element", "as_sm_80"),
    [
        *((element, False) for element in reference.CODE_DTYPES),
        *(pytest.param(element, True, marks=pytest.mark.hopper) for element in ("e4m3", "e5m2")),
    ],
)
def test_conversions_match_ml_dtypes(rng, element, as_sm_80):
    # Every tie between two codes is a bfloat16. Take all of those, and the float to either side.
    halves = np.arange(2**16, dtype=np.uint32) << 16
    floats = np.concatenate([halves, halves + 1, halves - 1]).view(np.float32)
    floats[np.isnan(floats)] = np.nan  # without a sign, which FP4 would keep
    with np.errstate(invalid="ignore"):
        expected = reference.encode(floats, element)
    words = rng.integers(256, size=expected.size, dtype=np.uint8)
    words[:1024] = np.arange(256).repeat(4)

    encoded, decoded = map(
        fetch, ConvertCodes.call(device(floats), device(words), element, as_sm_80)
    )
    assert_same_numbers(reference.decode(encoded, element), reference.decode(expected, element))
    values = reference.decode(words, element)
    for plane in decoded:
        assert_same_numbers(plane, values)


def assert_same_numbers(actual, expected):
    """Tells zeros apart by their sign, but not NaNs."""
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))
