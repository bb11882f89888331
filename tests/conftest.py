import contextlib
import dataclasses
import sys
import zlib

import numpy as np
import pytest

from rtkernels.backends.simulator.backend import Simulator, simulated_device
from rtkernels.runtime import settings
from rtkernels.runtime.device import TYPICAL_DEVICES
from tests.comm.ranks import Ranks
from tests.support import ON_GPU


@pytest.fixture
def rng(request):
    """Random numbers that differ between tests but not between runs."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(scope="session")
def ranks():
    with contextlib.closing(Ranks()) as processes:
        yield processes


@pytest.fixture
def simulate(monkeypatch):
    """Makes host arrays run on a new simulator of some target, with these changes to its device."""

    def start(target, **changes):
        with monkeypatch.context() as patch:
            patch.setenv("RTKERNELS_TARGET", target)
            simulator = Simulator(dataclasses.replace(simulated_device(), **changes))
        if not settings.simulate():
            monkeypatch.setenv("RTKERNELS_SIMULATE", "1")
        monkeypatch.setattr(
            sys.modules["rtkernels.backends.simulator"], "_the_simulator", lambda: simulator
        )
        return simulator.device

    return start


@pytest.fixture
def _all_sms(simulate):
    """For a test of Hopper whose paths need as many SMs as an H100 has."""
    if not ON_GPU:
        simulate("sm_90", multiprocessors=TYPICAL_DEVICES["sm_90"].multiprocessors)
