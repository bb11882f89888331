"""Moves the examples between frameworks, and knows what each must give."""

import numpy as np
import pytest

from rtkernels.runtime import tree
from tests.conformance.examples import collect
from tests.support import device, fetch

EXAMPLES = collect("EXAMPLES")
over_examples = pytest.mark.parametrize("make", EXAMPLES, ids=lambda make: make.__name__)

# For slow tests of what all ops share. The simulator takes one op of each kind: with a new result,
# an update in place, scratch, quantized results and a quantized cache. A GPU takes them all.
_KINDS = "rmsnorm", "add_rmsnorm", "paged_attention", "quantize", "write_quantized_kv_cache"
over_kinds_of_example = pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            make, id=make.__name__, marks=() if make.__name__ in _KINDS else pytest.mark.gpu
        )
        for make in EXAMPLES
    ],
)


def leaves(value):
    """The arrays in nested results or arguments."""
    found = []
    tree.map_leaves(lambda leaf, _: hasattr(leaf, "shape") and found.append(leaf), value)
    return found


class Case:
    """An example as a function of a flat list of arrays."""

    def __init__(self, make, tokens=5, seed=0):
        self.example = make(np.random.default_rng(seed), tokens)
        self._arguments = self.example.args, tuple(self.example.kwargs.items())
        self.arrays = leaves(self._arguments)

    def arguments(self, arrays):
        replacements = iter(arrays)

        def replace(leaf, _):
            return next(replacements) if hasattr(leaf, "shape") else leaf

        args, options = tree.map_leaves(replace, self._arguments)
        return args, dict(options)

    def __call__(self, *arrays):
        args, options = self.arguments(arrays)
        return leaves(self.example.function(*args, **options))

    def expected(self):
        """The results and the arguments afterwards, from a plain call. The op tests check that."""
        arrays = [device(array) for array in self.arrays]
        results = self(*arrays)
        return [fetch(result) for result in results], [fetch(array) for array in arrays]


def assert_identical(actual, expected):
    """Lists of NumPy arrays. JAX narrows 64-bit integers, so those compare by value."""
    assert [array.shape for array in actual] == [array.shape for array in expected]
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype == np.uint8 and got.dtype.name.startswith("float8"):
            got = got.view(np.uint8)  # as CuPy gives them
        elif wanted.dtype.kind not in "iu":
            assert got.dtype == wanted.dtype
            got, wanted = (array.view(f"uint{8 * array.itemsize}") for array in (got, wanted))
        np.testing.assert_array_equal(got, wanted)


class Foreign:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
