"""Sets every test, and every docstring example, up for this machine's GPU or the simulator."""

import pytest

import rtkernels as rk
from tests.support import ON_GPU, xp


def pytest_report_header():
    device = rk.device_info()
    return f"rtkernels runs on: {device.name} ({device.target})"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not rk.device_info().hopper:
        pytest.skip("needs Hopper: a GPU, or the simulator with RTKERNELS_TARGET=sm_90")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(rk=rk, xp=xp)
