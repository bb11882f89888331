"""Queries, keys and values, each an array or 8-bit codes with scales."""

from typing import TypeAlias

from rtkernels.ops.formats import WHOLE, Element, Quantized
from rtkernels.ops.quantized_argument import block_of, check_quantized, scale_grid
from rtkernels.runtime import DType, Spec

Operand: TypeAlias = Spec | Quantized

ELEMENTS = (Element.e4m3, Element.e5m2, Element.int8)


def check_operand(operand: Operand, name: str) -> Spec:
    """Check codes and scales against each other, and give what to check the shape and dtype of."""
    if isinstance(operand, Spec):
        return operand
    shape = check_quantized(operand, name, elements=ELEMENTS)
    if operand.zeros is not None or operand.global_scale is not None:
        raise ValueError(f"{name} has zeros or a global_scale; attention takes neither")
    operand.scales.require(DType.float32)
    *leading, last = block_of(operand.format, len(shape))
    if any(size not in (1, WHOLE) for size in leading) or (last != WHOLE and last < shape[-1]):
        raise ValueError(
            f"{name} has blocks of {operand.format.block}; expected scales per tensor, head or"
            " token: 1 or -1 along each axis, and all of the last"
        )
    return Spec(shape, element_of(operand), name=name)


def check_keys_and_values(k: Operand, v: Operand, names: tuple[str, str]) -> tuple[Spec, Spec]:
    if isinstance(k, Spec) != isinstance(v, Spec):
        raise TypeError(f"only one of {' and '.join(names)} is Quantized; expected both or neither")
    return check_operand(k, names[0]), check_operand(v, names[1])


def element_of(operand: Operand) -> DType:
    """The type of its elements, even where uint8 stands in for it."""
    return operand.dtype if isinstance(operand, Spec) else Element(operand.format.element).dtype


def values_of(operand: Operand) -> Spec:
    return operand if isinstance(operand, Spec) else operand.values


def scales_of(operand: Operand) -> Spec | None:
    """With an axis for each of the values' axes, of stride 0 where a scale is shared."""
    return None if isinstance(operand, Spec) else scale_grid(operand)


def scaled_axes(operand: Operand) -> Spec:
    """A stand-in with size 2 along each axis that the format gives scales along, and else 1."""
    ndim = len(operand.shape)
    block = (WHOLE,) * ndim if isinstance(operand, Spec) else block_of(operand.format, ndim)
    return Spec([1 if size == WHOLE else 2 for size in block], DType.float32)
