"""Chooses the kernels for an attention call."""

from collections.abc import Iterable

from rtkernels.ops.attention import hopper, portable, short_decode
from rtkernels.ops.attention.problem import Problem
from rtkernels.runtime import Device, Launch


def launches(problem: Problem, device: Device) -> Iterable[Launch]:
    if problem.num_requests == 0:
        return []
    if device.hopper and (launch := short_decode.launch(problem, device)):
        return [launch]
    if device.hopper and hopper.suits(problem):
        return hopper.launches(problem, device)
    return portable.launches(problem, device)
