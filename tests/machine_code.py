"""Reads a kernel's machine code, with the disassembler that `make test` installs."""

import collections
import re
import subprocess
import tempfile

import pytest

from tests import compilers


def _lines(cubin):
    nvdisasm = next(compilers.FOLDER.rglob("nvdisasm"), None)
    if nvdisasm is None:
        pytest.skip("`make test` installs nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([nvdisasm, "-c", file.name], text=True).splitlines()


def _loops(lines):
    """The lines from each branch backwards to its label.

    One from beyond an exit is no loop: it returns from a rare path, such as an mbarrier's retry.
    """
    labels = {}
    for number, line in enumerate(lines):
        if label := re.match(r"\s*(\.L_\w+):", line):
            labels[label[1]] = number
        elif re.search(r"\*/\s+EXIT", line):
            labels.clear()
        elif (branch := re.search(r"BRA.*\((\.L_\w+)\)", line)) and branch[1] in labels:
            yield range(labels[branch[1]], number + 1)


def main_loops(cubin):
    """How often each instruction stands in each innermost loop around tensor-core products."""
    lines = _lines(cubin)
    loops = list(_loops(lines))
    loops = [loop for loop in loops if any("MMA" in lines[n] for n in loop)]
    inner = [a for a in loops if not any(a != b and b[0] in a and b[-1] in a for b in loops)]
    opcode = re.compile(r"/\*\w+\*/\s+(?:@\S+\s+)?(\w+)")
    return [
        collections.Counter(opcode.findall("\n".join(lines[n] for n in loop))) for loop in inner
    ]


def spills_in_main_loops(report):
    """How many of their instructions go to or from local memory."""
    loops = main_loops(report.cubin) if report.spilled_bytes else []
    return sum(loop["STL"] + loop["LDL"] for loop in loops)
