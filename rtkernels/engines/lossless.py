"""Keeps a model's bfloat16 weights in 12 bits, if `RTKERNELS_LOSSLESS=1` asks for it."""

from typing import Any

import torch

import rtkernels as rk
from rtkernels.engines.layers import Operand, plain
from rtkernels.engines.takeover import Report, first

# MLA's layers also read these without their products.
READ_DIRECTLY = ("kv_b_proj", "q_b_proj")


def shrink(layer: Any, name: str = "weight", is_shared: bool = False) -> None:
    """Unless other code reads the parameter, all that stays of it is its shape.

    It is then one NaN, so that a read cannot go unnoticed, and a write is refused.
    """
    parameter = getattr(layer, name)
    weight = rk.quantize(plain(parameter), rk.LOSSLESS)
    has_shrunk = weight.values.data_ptr() != parameter.data_ptr()
    vars(layer).setdefault("rtkernels_lossless", {})[name] = weight if has_shrunk else None
    if has_shrunk and not is_shared:
        parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)


def shrink_head(model: Any, head: Any, has_drafts: bool) -> None:
    """An embedding or a draft model may share its weight, which then stays beside the copy."""
    owners = [m for m in model.modules() if getattr(m, "weight", None) is head.weight]
    shrink(head, is_shared=has_drafts or owners != [head] or "LMHead" not in type(head).__name__)


def weight_of(layer: Any, name: str = "weight") -> Operand:
    """A 16-bit parameter, as the products take it."""
    shrunk = getattr(layer, "rtkernels_lossless", {}).get(name)
    return plain(getattr(layer, name)) if shrunk is None else shrunk


def add_to(report: Report, model: Any) -> None:
    for layer in model.modules():
        for weight in getattr(layer, "rtkernels_lossless", {}).values():
            report.add("12-bit weight", first((weight is None, "it would not shrink")))
