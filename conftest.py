"""Sets every test, and every docstring example, up for this machine's GPU or the simulator."""

import pytest

import rtkernels as rk
from rtkernels.runtime.op import REGISTRY
from tests.support import ON_GPU, xp


def pytest_report_header():
    device = rk.device_info()
    return f"rtkernels runs on: {device.name} ({device.target})"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not rk.device_info().hopper:
        pytest.skip("needs Hopper: a GPU, or the simulator with RTKERNELS_TARGET=sm_90")
    if item.get_closest_marker("other_cards") and (ON_GPU or rk.device_info().hopper):
        pytest.skip("it simulates other cards, in the pass as sm_80")
    if (
        item.get_closest_marker("after_the_rest")
        and item.config.option.markexpr != "after_the_rest"
    ):
        pytest.skip("`make test` runs it once the rest has run")


@pytest.fixture(autouse=True)
def _no_plan_outlives_a_patch(request):
    """A remembered plan would not see a patched chooser or setting, nor its undoing."""

    def forget_plans():
        for op in list(REGISTRY.values()) if "monkeypatch" in request.fixturenames else ():
            op._plans.clear()

    forget_plans()
    yield
    forget_plans()


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(rk=rk, xp=xp)
