"""Which core computes a product."""

from rtkernels.ops.linear import portable
from rtkernels.ops.linear.problem import Config, Problem
from rtkernels.runtime import Device


def configs(problem: Problem, device: Device) -> list[Config]:
    """The legal ways to compute a problem, the one that is expected to be fastest first."""
    return [*portable.configs(problem, device)]
