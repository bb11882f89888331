"""The first step of `indexer_select`, on any GPU (index_scores.cu): a score for each key."""

from typing import Any, NamedTuple, TypeAlias

from rtkernels.ops.attention import Problem
from rtkernels.ops.common.tiling import round_up, vector_size
from rtkernels.runtime import Device, DType, Feature, Implementation, Kernel, Spec

THREADS = 128
FRAGMENT = 16  # as in common/accumulator.cuh


class Scoring(NamedTuple):
    problem: Problem
    weights: Spec | None

    @property
    def is_e4m3(self) -> bool:
        constants = self.problem.constants()
        return constants["Query"] == constants["Cached"] == DType.float8_e4m3fn

    def kernel(self, file: str, headers: dict[str, str], **constants: Any) -> Kernel:
        return Kernel(
            file,
            headers=self.problem.headers | headers,
            Weight=self.weights.dtype if self.weights else DType.float32,
            HAS_WEIGHTS=self.weights is not None,
            **self.problem.constants(),
            **constants,
        )


Scorer: TypeAlias = tuple[Kernel, int]
"""A kernel, and how many tokens one of its blocks takes."""


def _scorer(scoring: Scoring, device: Device) -> Scorer:
    problem = scoring.problem
    kernel = scoring.kernel(
        "sparse/index_scores.cu",
        {},
        THREADS=THREADS,
        HEAD_ROWS=round_up(problem.heads, FRAGMENT),
        MULTIPLIES_CODES=scoring.is_e4m3 and Feature.fp8_mma in device.features,
        Q_VECTOR=vector_size(problem.head_dim, problem.q),
        KV_VECTOR=vector_size(problem.head_dim, problem.k),
    )
    return kernel, 1


IMPLEMENTATION = Implementation("mma.sync", _scorer)
