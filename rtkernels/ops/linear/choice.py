"""Which core computes a product."""

from rtkernels.ops.linear import hopper_choice, portable_choice
from rtkernels.ops.linear.problem import Config, Problem
from rtkernels.ops.tiling import next_power_of_2
from rtkernels.runtime import Device, DType, autotune

# H100, int4 weights of 4096 x 14336: the portable core takes 20 us to the other's 33 at 32 tokens,
# and they are level at 64.
PORTABLE_4_BIT_TOKENS = 32

# Constants that a problem's name in an autotune file leaves out where they have these values.
_IMPLIED_CONSTANTS = dict(XZero=DType.int8, WeightZero=DType.int8).items()


def configs(problem: Problem, device: Device) -> list[Config]:
    """The legal ways to compute a problem, the one that is expected to be fastest first."""
    hopper = hopper_choice.configs(problem, device)
    portable = portable_choice.configs(problem, device)
    if problem.weight.bits == 4 and problem.tokens <= PORTABLE_4_BIT_TOKENS:
        return [*portable, *hopper]
    return [*hopper, *portable]


def chosen(problem: Problem, device: Device) -> Config:
    """The first config, or under `autotune` the quickest for about this many tokens."""

    def describe() -> object:
        sizes = problem.batches, next_power_of_2(problem.tokens), problem.features, problem.depth
        constants = problem.constants().items()
        return sizes, dict(item for item in constants if item not in _IMPLIED_CONSTANTS)

    legal = configs(problem, device)
    return legal[0] if problem.batch_invariant else autotune.choose(legal, describe)
