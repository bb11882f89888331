"""Which core computes a product."""

from rtkernels.ops.linear import hopper_choice, portable
from rtkernels.ops.linear.problem import Config, Problem
from rtkernels.runtime import Device


def configs(problem: Problem, device: Device) -> list[Config]:
    """The legal ways to compute a problem, the one that is expected to be fastest first."""
    return [*hopper_choice.configs(problem, device), *portable.configs(problem, device)]
