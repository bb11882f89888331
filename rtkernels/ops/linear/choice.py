"""Which GEMM kernel computes a product."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from rtkernels.ops.common.tiling import VECTOR_BYTES, next_power_of_2
from rtkernels.ops.linear import code_mma, portable_choice, sm90
from rtkernels.ops.linear.portable import Tiles
from rtkernels.ops.linear.problem import Config, Operand, Problem
from rtkernels.ops.linear.sm90 import gemv
from rtkernels.ops.linear.sm100 import tma
from rtkernels.runtime import Device, DType, Feature, Implementation, Ranking, choose

# H100, a Llama-3.1-8B layer: norms within the products save 1.3 us at one token and 1.0 at 16. They
# cost 7 us at 64 tokens in the Hopper GEMM, and 2 with int4 weights at one.
MAX_NORM_TOKENS = 16
MAX_AHEAD_DEPTH = 8192  # a block holds the row and the norm's weight in its registers

# Constants that a problem's name in an autotune file leaves out where they have these values.
_IMPLIED_CONSTANTS = dict(
    XZero=DType.int8,
    WeightZero=DType.int8,
    XGlobal=DType.float32,
    WeightGlobal=DType.float32,
    X_HAS_GLOBAL_PER_ROW=False,
    WEIGHT_HAS_GLOBAL_PER_ROW=False,
    ACCUMULATES=False,
    NORMALIZES=False,
    KEEPS_OVERFLOW=False,
    HAS_GATE_LIMIT=False,
    HAS_LAYER=False,
).items()


def _portable_configs(problem: Problem, device: Device, fills_sms: bool = True) -> Iterable[Config]:
    may_split = problem.norm_weight is None
    return portable_choice.configs(problem, device, may_split=may_split, fills_sms=fills_sms)


def _first_release_configs(problem: Problem, device: Device) -> Iterator[Config]:
    """Users' tuning files name these, where other kernels or tiles now come first."""
    if Feature.wgmma in device.features:
        portable = _portable_configs(problem, device, fills_sms=False)
        wgmma = sm90.first_release_configs(problem, device)
        yield from (*portable, *wgmma) if sm90.has_few_4_bit_rows(problem) else (*wgmma, *portable)
    elif device.has_small_sms and type(next(configs(problem, device))) is Tiles:
        yield from _portable_configs(problem, device, fills_sms=False)


RANKING: Ranking[Problem, Iterable[Config]] = Ranking(
    "product",
    gemv.IMPLEMENTATION,
    sm90.w4a8.IMPLEMENTATION,
    sm90.IMPLEMENTATION,
    tma.IMPLEMENTATION,
    *code_mma.implementations(lambda problem: problem, portable_choice.configs, list),
    Implementation("mma.sync", _portable_configs),
)


def configs(problem: Problem, device: Device) -> Iterator[Config]:
    """The legal ways to compute a problem, the one that is expected to be fastest first."""
    return itertools.chain.from_iterable(RANKING.plans(problem, device))


def _may_fuse_norm(problem: Problem) -> bool:
    weight = problem.norm_weight
    return (
        weight is not None
        and problem.depth > 0
        and not problem.batch_invariant
        and problem.mma_dtype == weight.dtype
        and Operand(weight).alignment == problem.x.alignment == VECTOR_BYTES
    )


def takes_norm(problem: Problem, device: Device) -> bool:
    """Whether the main loop should apply the norm. In float16, `x * weight` might overflow."""
    return (
        _may_fuse_norm(problem)
        and problem.tokens <= MAX_NORM_TOKENS
        and problem.weight.is_exact
        and problem.mma_dtype == DType.bfloat16
        and portable_choice.configs(problem, device)[0].splits == 1
        and not isinstance(next(configs(problem, device)), gemv.Strips)
    )


def takes_norm_ahead(config: Config, problem: Problem, device: Device) -> bool:
    """Whether the config can normalize a lone token first, and keep its blocks on an SM."""
    is_lone = problem.batches * problem.tokens == 1
    if not (_may_fuse_norm(problem) and is_lone and problem.depth <= MAX_AHEAD_DEPTH):
        return False
    if not isinstance(config, Tiles):
        return isinstance(config, gemv.Strips)
    plain = dataclasses.replace(problem, norm_weight=None, normalizes_ahead=False)
    return config.resident(problem, device) >= config.resident(plain, device)


def chosen(problem: Problem, device: Device) -> Config:
    """The first config, or once it is tuned the quickest for about this many tokens."""

    def describe() -> object:
        sizes = problem.batches, next_power_of_2(problem.tokens), problem.features, problem.depth
        constants = problem.constants().items()
        return sizes, dict(item for item in constants if item not in _IMPLIED_CONSTANTS)

    legal = configs(problem, device)
    if problem.batch_invariant:
        return next(iter(legal))
    earlier = _first_release_configs(problem, device)
    return choose(legal, describe, device, reads_result=problem.accumulates, earlier=earlier)
