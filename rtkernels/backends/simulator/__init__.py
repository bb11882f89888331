"""Runs the same `.cu` files on the CPU, for tests, debugging and machines without a GPU."""

import functools

from rtkernels.runtime.interfaces import Backend


def simulator() -> Backend:
    from rtkernels.backends.simulator.backend import require_enabled

    require_enabled()
    return _the_simulator()


@functools.cache
def _the_simulator() -> Backend:
    from rtkernels.backends.simulator.backend import Simulator, simulated_device

    return Simulator(simulated_device())
