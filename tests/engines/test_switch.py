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
entry_points(group=sys.argv[1])["rtkernels"].load()()
print(*sys.modules)
"""
GROUPS = dict(vllm="vllm.general_plugins", sglang="sglang.srt.plugins")


def load(folder, engine, switch, version):
    entry_points.declare(folder, {})
    (folder / f"{engine}.dist-info").mkdir()
    (folder / f"{engine}.dist-info/METADATA").write_text(f"Name: {engine}\nVersion: {version}\n")
    variables = dict(PYTHONPATH=f"{folder}{os.pathsep}{ROOT}", RTKERNELS_ENABLE=switch)
    command = [sys.executable, "-c", LOAD, GROUPS[engine]]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(("engine", "switch"), [("vllm", ""), ("vllm", "0"), ("sglang", "")])
def test_installing_alone_changes_nothing(tmp_path, engine, switch):
    modules = load(tmp_path, engine, switch, "0.1.0").stdout.split()
    assert "rtkernels.engines" in modules
    assert not {"torch", f"rtkernels.engines.{engine}"} & set(modules)


@pytest.mark.parametrize(
    ("engine", "switch", "version", "message"),
    [
        ("vllm", "1", "0.35.1", "serves vllm 0.36.x, but 0.35.1 is installed"),
        ("vllm", "1", "0.360.0", "serves vllm 0.36.x, but 0.360.0 is installed"),
        ("sglang", "1", "0.5.17", "serves sglang 1.0.x, but 0.5.17 is installed"),
        ("vllm", "yes", "0.36.0", "RTKERNELS_ENABLE is 'yes'; expected 1 or 0"),
    ],
)
def test_refusals_stop_the_engine(tmp_path, engine, switch, version, message):
    result = load(tmp_path, engine, switch, version)
    assert result.returncode == 1
    assert message in result.stderr
