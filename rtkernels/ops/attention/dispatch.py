"""Chooses the kernels for an attention call."""

from collections.abc import Iterable

from rtkernels.ops.attention import portable
from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.attention.sm90 import persistent, short_decode
from rtkernels.runtime import Device, Launch


def launches(problem: Problem, device: Device) -> Iterable[Launch]:
    if problem.num_requests == 0:
        return []
    if device.hopper and (launch := short_decode.launch(problem, device)):
        return [launch]
    if device.hopper and persistent.suits(problem):
        return persistent.launches(problem, device)
    return portable.launches(problem, device)
