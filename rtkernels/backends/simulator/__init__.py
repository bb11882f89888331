"""Runs the same `.cu` files on the CPU, for tests, debugging and machines without a GPU."""

from rtkernels.runtime.interfaces import Backend


def simulator() -> Backend:
    from rtkernels.backends.simulator.backend import SIMULATOR, require_enabled

    require_enabled()
    return SIMULATOR
