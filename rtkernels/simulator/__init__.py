"""Runs the same `.cu` files on the CPU, for tests, debugging and machines without a GPU."""

from rtkernels.runtime import settings
from rtkernels.runtime.plugins import Backend


def require_enabled() -> None:
    if not settings.simulate():
        raise ValueError(
            "the arrays are in host memory; move them to a GPU, or set RTKERNELS_SIMULATE=1 to run"
            " the kernels on the (slow) CPU simulator"
        )


def simulator() -> Backend:
    require_enabled()
    from rtkernels.simulator.backend import SIMULATOR

    return SIMULATOR
