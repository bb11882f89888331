"""Reads an engine's parameters as our weights. Both engines name them as the checkpoints do."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.engines.layers import plain

Parts = Callable[[str], Any]  # a matrix's tensor of that name, or None

# Hopper's TMA loads a group's scales when those of all tokens lie side by side.
FP8_GROUP = dataclasses.replace(rk.FP8_GROUP, scale_layout="transposed")
STACKS = ("w13_", "w2_")  # how the names of experts' tensors start: gate with up, and down
# The codes, scales and zero points.
INTEGER_PARTS = {
    "awq": ("qweight", "scales", "qzeros"),
    "gptq": ("qweight", "scales", "qzeros"),
    "compressed-tensors": ("weight_packed", "weight_scale", "weight_zero_point"),
}


def parts_of(layer: Any, prefix: str = "") -> Parts:
    return lambda name: plain(getattr(layer, prefix + name, None))


def integers(
    parts: Parts, source: str, bits: int, group_size: int, has_zeros: bool
) -> rk.Quantized:
    codes, scales, zeros = map(parts, INTEGER_PARTS[source])
    return rk.import_weight(
        codes,
        scales,
        source=source,
        bits=bits,
        zeros=zeros if has_zeros else None,
        group_size=group_size if group_size > 0 else None,
    )


def per_row(scales: Tensor, codes: Tensor, widths: Sequence[int] | None = None) -> Tensor:
    """From a scale for each of the projections that `codes` joins, which are `widths` rows high.

    Without `widths` they are equally high. Scales that are per row already stay as they are.
    """
    scales = scales.float().view(*codes.shape[:-2], -1)
    if widths and len(widths) == scales.shape[-1]:
        return scales.repeat_interleave(torch.tensor(widths, device=scales.device), -1)
    return scales.repeat_interleave(codes.shape[-2] // scales.shape[-1], -1)


def gates_then_ups(layer: Any) -> dict[str, Tensor]:
    """The first stack's parameters, from gpt-oss's order, in which their rows take turns."""
    return {
        name: torch.cat([rows[:, ::2], rows[:, 1::2]], dim=1)
        for name, rows in layer.named_parameters(recurse=False)
        if name.startswith(STACKS[0])
    }
