"""Queries, keys and values, each an array or codes with scales."""

from collections.abc import Sequence
from typing import TypeAlias

from rtkernels.ops.common.cache_groups import check_groups, has_groups
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.formats import WHOLE, Element, Quantized
from rtkernels.ops.common.quantized_argument import (
    ZERO_DTYPES,
    block_of,
    check_quantized,
    scale_grid,
)
from rtkernels.runtime import DType, Spec

Operand: TypeAlias = Spec | Quantized

ELEMENTS = (Element.e4m3, Element.e5m2, Element.int8)
KV_ELEMENTS = (*ELEMENTS, Element.int4, Element.e2m1)


def check_operand(
    operand: Operand,
    name: str,
    elements: Sequence[Element] = ELEMENTS,
    key_axes: slice | None = None,
) -> Spec:
    """Check codes and scales against each other, and give what to check the shape and dtype of.

    Scales that span the `key_axes`, if there are any, may be per channel and have zero points.
    """
    if isinstance(operand, Spec):
        return operand
    shape = check_quantized(operand, name, elements=elements, zero_dtypes=ZERO_DTYPES)
    if has_groups(operand):
        check_groups(operand, name)
        return Spec(shape, element_of(operand), name=name)
    if operand.global_scale is not None:
        raise ValueError(f"{name} has a global_scale; attention takes none, unless it is NVFP4")
    operand.scales.require(DType.float32)
    *leading, last = block = block_of(operand.format, len(shape))
    is_fixed = key_axes is not None and all(size == WHOLE for size in block[key_axes])
    is_served = last == WHOLE or last >= shape[-1] or (is_fixed and last == 1)
    if any(size not in (1, WHOLE) for size in leading) or not is_served:
        or_channels = "" if key_axes is None else "; or per channel, with -1 along pages and tokens"
        raise ValueError(
            f"{name} has blocks of {operand.format.block}; expected scales per tensor, head or"
            f" token: 1 or -1 along each axis, and all of the last{or_channels}"
        )
    if operand.zeros is not None and not is_fixed:
        raise ValueError(
            f"{name} has zeros; they are taken only in keys and values, with -1 along the tokens"
        )
    return Spec(shape, element_of(operand), name=name)


def check_keys_and_values(
    k: Operand, v: Operand, names: tuple[str, str], layout: CacheLayout = CacheLayout.NHD
) -> tuple[Spec, Spec]:
    if isinstance(k, Spec) != isinstance(v, Spec):
        raise TypeError(f"only one of {' and '.join(names)} is Quantized; expected both or neither")
    if has_groups(k) != has_groups(v):
        raise TypeError(f"only one of {' and '.join(names)} is NVFP4; expected both or neither")
    axes = slice(-4, -2) if layout is CacheLayout.NHD else slice(-4, -1, 2)
    keys = check_operand(k, names[0], KV_ELEMENTS, axes)
    return keys, check_operand(v, names[1], KV_ELEMENTS, axes)


def four_bit_element(operand: Operand) -> Element | None:
    """None if its elements are wider."""
    element = Element(operand.format.element) if isinstance(operand, Quantized) else None
    return element if element and element.bits == 4 else None


def has_zeros(operand: Operand) -> bool:
    return isinstance(operand, Quantized) and operand.zeros is not None


def is_by_channel(operand: Operand) -> bool:
    """Whether it has scales per channel or zero points, which attention/channels.cuh applies."""
    if isinstance(operand, Spec) or has_groups(operand):
        return False
    return has_zeros(operand) or scale_grid(operand).shape[-1] > 1


def element_of(operand: Operand) -> DType:
    """The type of its elements, even where uint8 stands in for it."""
    return operand.dtype if isinstance(operand, Spec) else Element(operand.format.element).dtype


def scales_of(operand: Operand) -> Spec | None:
    """With an axis for each of the values' axes, of stride 0 where a scale is shared.

    None for NVFP4 too, whose scales are `Groups`.
    """
    return None if isinstance(operand, Spec) or has_groups(operand) else scale_grid(operand)


def scaled_axes(operand: Operand) -> Spec:
    """A stand-in with size 2 along each axis that the format gives scales along, and else 1."""
    ndim = len(operand.shape)
    block = (WHOLE,) * ndim if isinstance(operand, Spec) else block_of(operand.format, ndim)
    return Spec([1 if size == WHOLE else 2 for size in block], DType.float32)
