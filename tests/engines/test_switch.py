"""What an engine's call of our entry point does, before any of the engine is imported."""

import os
import subprocess
import sys

import pytest

from benchmarks.engines import entry_points
from tests.support import ROOT

LOAD = """
import sys
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["rtkernels"].load()()
print(*sys.modules)
"""


def load(folder, switch, version):
    entry_points.declare(folder, {})
    (folder / "vllm.dist-info").mkdir()
    (folder / "vllm.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    variables = dict(PYTHONPATH=f"{folder}{os.pathsep}{ROOT}", RTKERNELS_ENABLE=switch)
    command = [sys.executable, "-c", LOAD]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("switch", ["", "0"])
def test_installing_alone_changes_nothing(tmp_path, switch):
    modules = load(tmp_path, switch, "0.1.0").stdout.split()
    assert "rtkernels.engines" in modules
    assert not {"torch", "rtkernels.engines.vllm"} & set(modules)


@pytest.mark.parametrize(
    ("switch", "version", "message"),
    [
        ("1", "0.35.1", "serves vllm 0.36.x, but 0.35.1 is installed"),
        ("1", "0.360.0", "serves vllm 0.36.x, but 0.360.0 is installed"),
        ("yes", "0.36.0", "RTKERNELS_ENABLE is 'yes'; expected 1 or 0"),
    ],
)
def test_refusals_stop_the_engine(tmp_path, switch, version, message):
    result = load(tmp_path, switch, version)
    assert result.returncode == 1
    assert message in result.stderr
