"""Sets every test, and every docstring example, up for this machine's GPU or the simulator."""

import pytest

import rtkernels as rk
from tests.support import ON_GPU, xp


def pytest_report_header():
    return f"rtkernels runs on: {rk.device_info().name}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not rk.device_info().hopper:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(rk=rk, xp=xp)
