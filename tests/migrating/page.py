"""docs/migrating.md: its rows, and how the results of their calls are judged."""

import re

import numpy as np
import pytest

import rtkernels as rk
from tests.reference import quant
from tests.support import ROOT, assert_close, host, rounding_error

PATH = ROOT / "docs" / "migrating.md"
ROW = re.compile(r"^\| (`[\w`, ]+`) \| (.*?) \|(.*)\|$", re.MULTILINE)
CODE = re.compile(r"`([^`]+)`")


def rows_of(library):
    section = PATH.read_text().split(f"\n## {library}\n")[1].split("\n## ")[0]
    return [(name, *row) for names, *row in ROW.findall(section) for name in CODE.findall(names)]


def on_gpu(*values):
    """A case that would cost the simulator several more kernels."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def assert_near(actual, expected, roundings):
    """For a chain of calls that rounds so many times, each to a row's typical magnitude."""
    typical = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    assert_close(actual, expected, atol=2 * roundings * rounding_error(actual.dtype) * typical)


def values(x):
    return quant.dequantize(quant.to_host(x)) if isinstance(x, rk.Quantized) else host(x)


def assert_holds(x, expected, slack=0.01):
    """Within half a step of its codes, where they do not saturate."""
    half_step = 0.0
    if isinstance(x, rk.Quantized):
        scales = quant.per_element(host(x.scales), x.format, x.shape)
        half_step = scales / 2 + np.abs(expected) / 16 * (x.format.element == "e4m3")
    assert (np.abs(values(x) - expected) <= half_step + slack).all()
