"""Declarations of the plain attention ops, whose checks and plans the variants reuse."""

import dataclasses
from typing import Any, TypeVar

from rtkernels.ops.attention.operands import Operand
from rtkernels.ops.common.formats import WHOLE, Quantized
from rtkernels.ops.common.quantized_argument import block_of, scale_grid
from rtkernels.runtime import Op, Spec

Declaration = TypeVar("Declaration", bound=Op)


def declare(op: type[Declaration], **fields: Any) -> Declaration:
    """A call of `op` in which the fields that are not given are off."""
    declared = dataclasses.fields(op)  # type: ignore[arg-type]
    return op(**{field.name: False if field.type is bool else None for field in declared} | fields)


def as_one_head(array: Spec, start: int = 0, stop: int | None = None) -> Spec:
    """Some columns of an array without heads, with an axis for one head before them."""
    *leading, width = array.shape
    *strides, step = array.strides
    shape = (*leading, 1, (width if stop is None else stop) - start)
    return array.view(shape, (*strides, 0, step), start * step)


def without_channels(q: Operand) -> Operand:
    """Checked queries with heads of 0, for a problem whose `latent_q` is all there is."""
    if isinstance(q, Spec):
        return q.view((*q.shape[:-1], 0), q.strides)
    return dataclasses.replace(q, values=without_channels(q.values))


def cache_as_one_head(cache: Operand, start: int = 0, stop: int | None = None) -> Operand:
    """The same for a checked cache, whose scales each cover whole rows, or one channel."""
    if isinstance(cache, Spec):
        return as_one_head(cache, start, stop)
    *leading, _ = block_of(cache.format, len(cache.shape))
    grid = scale_grid(cache)
    is_per_channel = grid.shape[-1] > 1
    scales = as_one_head(grid, start, stop) if is_per_channel else as_one_head(grid)
    block = (*leading, leading[-1], 1 if is_per_channel else WHOLE)
    format = dataclasses.replace(cache.format, block=block, scale_layout="plain")
    return Quantized(as_one_head(cache.values, start, stop), scales, format)
