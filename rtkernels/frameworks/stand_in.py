"""`Spec`s given in place of arrays, to find a call's kernels without holding its data."""

from collections.abc import Hashable
from typing import Any

from rtkernels.backends import backend_for
from rtkernels.runtime.interfaces import DEFAULT_DEVICE, Framework, Layout, Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Array


class StandIn(Framework):
    name = "Spec"

    def read(self, array: Array, arrays: list[Array], addresses: list[int]) -> Hashable:
        return self

    def describe(self, array: Array) -> Layout:
        return Layout(array.shape, array.strides, array.dtype, DEFAULT_DEVICE, array.alignment)

    def bind(self, call: Call, arrays: list[Array]) -> Runner:
        raise TypeError(f"{call.inputs[0].name} is a Spec, which holds no data; see rk.precompile")

    def skip(self, call: Call, arrays: list[Array]) -> Any:
        return call.pick_results(arrays + call.new_results)

    run_once = skip


FRAMEWORK = StandIn(backend_for)
