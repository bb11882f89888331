"""Runs ops with poison round every argument, result and scratch array."""

import contextlib
import copy
import math

import numpy as np

from rtkernels.runtime.dispatch import INTERCEPTOR, describe_call, read_arguments
from tests.support import POISON, assign, fetch, poisoned

BAND_BYTES = 4096


@contextlib.contextmanager
def intercepted(handle):
    """Within the block, `handle(framework, call, arrays)` takes the place of each checked call."""
    token = INTERCEPTOR.set(lambda op, arguments: handle(*describe_call(op, arguments)))
    try:
        yield
    finally:
        INTERCEPTOR.reset(token)


def planning_afresh():
    """Within the block, no call uses or leaves a remembered plan."""
    return intercepted(lambda framework, call, arrays: framework.run_once(call, arrays))


class Guards:
    """Allocates between bands of poison, and checks the bands afterwards."""

    def __init__(self):
        self._buffers = []

    def empty(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._buffers.append(poisoned(size + 2 * BAND_BYTES, "uint8"))
        return self._buffers[-1][BAND_BYTES:-BAND_BYTES].view(dtype).reshape(shape)

    def holding(self, values):
        return assign(self.empty(values.shape, values.dtype), values)

    def run(self, framework, call, arrays):
        """For `intercepted`: runs a call with its results and scratch from here."""
        guarded = copy.copy(framework)
        guarded.allocator = lambda spec, gpu: (self._like, (framework.empty(spec, gpu),))
        addresses = []
        read_arguments(arrays, [], addresses)  # some may be host arrays of another framework
        run, sizes = guarded.bind(call, arrays)
        return run(arrays, addresses, sizes)

    def _like(self, array):
        return self.empty(array.shape, array.dtype)

    def assert_untouched(self):
        for buffer in self._buffers:
            for band in (buffer[:BAND_BYTES], buffer[-BAND_BYTES:]):
                assert (fetch(band) == POISON).all(), "an op wrote outside its array"


def run_guarded(case, arrays):
    """The results of a case on these NumPy arrays, once no band has been found changed."""
    guards = Guards()
    with intercepted(guards.run):
        results = [fetch(result) for result in case(*map(guards.holding, arrays))]
    guards.assert_untouched()
    return results
