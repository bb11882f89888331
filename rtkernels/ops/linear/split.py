"""Split-K: blocks divide a product's depth, and linear/finish_split.cu adds their sums."""

from rtkernels.ops.common.tiling import ceil_div, vector_size
from rtkernels.ops.linear.problem import Problem
from rtkernels.runtime import Kernel, Launch, Spec

THREADS = 128
MAX_OUT_VECTOR = 4  # 16 bytes of sums


def out_vector(problem: Problem) -> int:
    """How many adjacent outputs a thread finishes at once."""
    return min(vector_size(problem.outputs, problem.out), MAX_OUT_VECTOR)


def partial_sums(problem: Problem, splits: int) -> Spec:
    """Scratch for each split's bare sums."""
    return Spec((splits, problem.batches, problem.tokens, problem.features), "float32")


def finish(problem: Problem, partials: Spec) -> Launch:
    """Adds the splits up and applies the epilogue."""
    vector = out_vector(problem)
    kernel = Kernel(
        "linear/finish_split.cu", THREADS=THREADS, OUT_VECTOR=vector, **problem.constants()
    )
    blocks = ceil_div(problem.tokens * problem.outputs // vector, THREADS)
    params = dict(problem=problem.params(), partials=partials, splits=partials.shape[0])
    return Launch(kernel, grid=(blocks, problem.batches), params=params)
