"""Which main loop of the Hopper GEMM computes a product, if need be from a copy of x."""

import dataclasses
import enum

from rtkernels.ops.common.formats import Element
from rtkernels.ops.common.quantized_argument import zero_dtype
from rtkernels.ops.common.tiling import VECTOR_BYTES, ceil_div
from rtkernels.ops.common.tma import has_map
from rtkernels.ops.linear.problem import MAX_INT32_DEPTH, Operand, Problem
from rtkernels.runtime import DType, Kernel, Launch, Spec

LINE_BYTES = 128  # of each row of x: a step has one or two such lines
HALF_STEP_DEPTH = 32  # of 16-bit elements: what is decoded at once
GATE_GROUP = 8  # gates, and then their ups, that lie together in a tile
SCALE_RUN = 8
COPY_THREADS, COPY_PIECE = 256, 8


class Method(enum.StrEnum):
    """The main loops of linear/sm90/products.cuh."""

    direct = enum.auto()
    promoted = enum.auto()
    decoded = enum.auto()
    recoded = enum.auto()


def method_for(problem: Problem) -> Method | None:
    """How the core computes a product in these formats, or None if it cannot."""
    x, weight = problem.x, problem.weight
    if problem.gated and problem.outputs % GATE_GROUP:
        return None
    if weight.lines is not None or zero_dtype(weight.zeros) != DType.int8:
        return None
    if weight.element is None:
        return Method.direct
    if x.element is None:
        return Method.decoded if _can_decode(weight, problem.mma_dtype) else None
    if x.is_prepared:
        return Method.recoded
    if x.bits != 8 or weight.bits != 8 or x.zeros or weight.zeros:
        return None
    if x.group % LINE_BYTES or weight.group % LINE_BYTES:
        return None
    is_exact = x.element == Element.int8 and problem.depth <= MAX_INT32_DEPTH
    return Method.direct if is_exact and not (x.group or weight.group) else Method.promoted


def _can_decode(weight: Operand, dtype: DType) -> bool:
    if not weight.group or weight.is_nvfp4:
        return True
    if weight.group % HALF_STEP_DEPTH:
        return False
    if dtype == DType.float16:
        return weight.scale_dtype in (DType.float16, DType.float8_e4m3fn)
    return not (weight.zeros and weight.scale_dtype == DType.float32)  # no word holds both


def has_nibbles(problem: Problem) -> bool:
    """Whether the weight's codes have 4 bits, and the order that is quickest to decode."""
    return problem.weight.is_prepared and problem.weight.bits == 4


def scales_adjoin(problem: Problem) -> bool:
    """Whether eight features' group scales make an aligned vector, and their zero points too."""
    weight = problem.weight
    if not (has_nibbles(problem) and weight.group) or weight.block_rows > 1:
        return False
    for array in filter(None, (weight.scales, weight.zeros)):
        (batches, rows, groups, _), (batch, row, group, _) = array.shape, array.strides
        by_group = array.view((batches, groups, rows), (batch, group, row))
        if row != 1 or by_group.row_alignment < min(SCALE_RUN * array.dtype.itemsize, VECTOR_BYTES):
            return False
    return problem.outputs % SCALE_RUN == 0


def keeps_units(problem: Problem) -> bool:
    """Whether decoding must leave part of the group scales to float32 (sm90/group_word.cuh).

    That slows the main loop, so a float16 scale is rounded to bfloat16 if the result is as well.
    """
    weight = problem.weight
    if not weight.group or weight.is_nvfp4:
        return False
    if problem.mma_dtype == DType.float16 or weight.scale_dtype == DType.float32:
        return True
    return weight.scale_dtype == DType.float16 and problem.out.dtype != DType.bfloat16


def widens_x(problem: Problem) -> bool:
    """Whether no main loop takes the codes of x, but bfloat16 holds them exactly."""
    x = problem.x
    if x.element is None or method_for(problem) is not None:
        return False
    has_exact_scales = not x.group or x.is_nvfp4 or x.scale_dtype == DType.float8_e8m0fnu
    return has_exact_scales and zero_dtype(x.zeros) == DType.int8


def as_loaded(problem: Problem) -> Problem:
    """With the x that TMA loads: the problem's own, or scratch for `copy_launch` to fill."""
    x = problem.x
    *rows, _ = x.values.shape
    if widens_x(problem):
        values, row_scales = Spec((*rows, problem.depth), "bfloat16"), Spec((*rows, 1), "float32")
        return dataclasses.replace(problem, x=Operand(values, global_scale=row_scales))
    if problem.needs_one_kernel and not has_map(x.values):
        values = Spec(x.values.shape, x.values.dtype)
        return dataclasses.replace(problem, x=dataclasses.replace(x, values=values))
    return problem


def copy_launch(problem: Problem, copy: Operand) -> Launch:
    widens, (batches, tokens, _) = copy.element != problem.x.element, copy.values.shape
    kernel = Kernel(
        "linear/sm90/copy_x.cu",
        THREADS=COPY_THREADS,
        WIDENS=widens,
        PERMUTES=copy.is_prepared,
        X_ALIGNMENT=problem.x.alignment,
        Y=copy.values.dtype,
        **problem.constants(),
    )
    params = dict(
        x=problem.x.params(),
        y=copy.values,
        row_scales=copy.global_scale if widens else None,
        tokens=tokens,
        depth=problem.depth,
    )
    blocks = ceil_div(tokens * (problem.depth // COPY_PIECE), COPY_THREADS)
    return Launch(kernel, grid=(blocks, batches), params=params)
