"""A user's type checker knows what the ops give."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import rtkernels as rk
from docs.make_api import public_names
from tests.support import ROOT

FOLDER = Path(__file__).parent
FUNCTIONS = {
    name: value
    for name, value in [
        *public_names(rk, "rk"),
        *inspect.getmembers(rk.comm.Communicator),
        *inspect.getmembers(rk.serving.LayerSignal),
    ]
    if inspect.isfunction(value) and not name.startswith("_")
}
OVERLOADED = [name for name, function in FUNCTIONS.items() if typing.get_overloads(function)]
GIVE_NO_ARRAY_OF_THE_CALLERS = {"rk.serving.pinned_empty", "rk.transformers.load"}


def test_mypy_follows_a_users_program(tmp_path):
    options = f"--config-file={FOLDER / 'mypy.ini'}", f"--cache-dir={tmp_path}"
    command = [sys.executable, "-m", "mypy", *options, FOLDER / "program.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.startswith("Success"), result.stdout + result.stderr


def test_no_op_gives_any():
    def gives_any(function):
        usual = (typing.get_overloads(function) or [function])[0]
        return re.search(r"\bAny\b", str(usual.__annotations__["return"]))

    untyped = {name for name, function in FUNCTIONS.items() if gives_any(function)}
    assert untyped <= GIVE_NO_ARRAY_OF_THE_CALLERS


@pytest.mark.parametrize("name", OVERLOADED)
def test_overloads_take_every_argument_of_their_function(name):
    for overload in typing.get_overloads(FUNCTIONS[name]):
        parameters = dict(inspect.signature(overload).parameters)
        if options := parameters.pop("options", None):
            parameters |= typing.get_args(options.annotation)[0].__annotations__
        assert parameters.keys() == inspect.signature(FUNCTIONS[name]).parameters.keys()


def test_bundles_can_be_named_with_their_arrays_at_run_time():
    for bundle in rk.Quantized, rk.serving.Batch, rk.serving.Step, rk.comm.Dispatched:
        assert typing.get_origin(bundle[rk.Spec]) is bundle
