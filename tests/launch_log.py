"""Notes what the simulator runs, from any process of the tests, in the file LAUNCH_LOG."""

import functools
import os
from typing import NamedTuple

from rtkernels.backends.simulator.backend import Simulator

PATH = os.environ.get("LAUNCH_LOG")


class Entry(NamedTuple):
    target: str
    shared_bytes: str
    file: str


@functools.cache
def _note(entry):
    with open(PATH, "a") as log:  # appends of a line do not mix
        log.write(" ".join(entry) + "\n")


def start():
    run = Simulator.run

    def run_and_note(self, kernel, request):
        run(self, kernel, request)
        _note(Entry(self.device.target, str(request.dynamic_shared_bytes), kernel.file))

    Simulator.run = run_and_note


def entries():
    with open(PATH) as log:
        return {Entry(*line.rstrip("\n").split(" ", 2)) for line in log}
