"""Joins, cuts and reorders the weights that checkpoints hold. Nothing is rounded."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

import rtkernels as rk

_BY_ROW = ("values", "scales", "zeros")


def arrays_of(weight: rk.Quantized) -> dict[str, torch.Tensor]:
    fields = {field.name: getattr(weight, field.name) for field in dataclasses.fields(weight)}
    return {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}


def concatenate(weights: Sequence[rk.Quantized]) -> rk.Quantized:
    """Matrices, or stacks of them, one above the other, such as gate and up."""
    if len(weights) == 1:
        return weights[0]
    if all(weight.format == rk.LOSSLESS for weight in weights):
        return _concatenate_lossless(weights)
    if any(weight.shape[-2] % _block_rows(weight) for weight in weights):
        weights = list(map(_with_scales_per_row, weights))
    fields: dict[str, Any] = {}
    for name, arrays in _alike(weights).items():
        if name in _BY_ROW:
            fields[name] = torch.cat(arrays, -2)
        elif not all(array.equal(arrays[0]) for array in arrays):
            raise ValueError("the parts have different act-orders; expected one for all")
    if len({weight.global_scale for weight in weights}) > 1:
        fields["global_scale"] = torch.cat(list(map(_global_scale_per_row, weights)))
    return dataclasses.replace(weights[0], **fields)


def _concatenate_lossless(weights: Sequence[Any]) -> rk.Quantized:
    """The last word of a row's header is its place in the list of escapes."""
    headers, listed = [], 0
    for weight in weights:
        headers.append(weight.scales + weight.scales.new_tensor([0, 0, 0, listed]))
        listed += len(weight.escapes)
    return dataclasses.replace(
        weights[0],
        values=torch.cat([weight.values for weight in weights], -2),
        scales=torch.cat(headers, -2),
        escapes=torch.cat([weight.escapes for weight in weights]),
    )


def stack(weights: Sequence[rk.Quantized]) -> rk.Quantized:
    """Matrices along a new first axis, such as a layer's experts."""
    fields = {name: torch.stack(arrays) for name, arrays in _alike(weights).items()}
    scales = [weight.global_scale for weight in weights]
    if any(isinstance(scale, torch.Tensor) for scale in scales):
        fields["global_scale"] = torch.stack(list(map(_global_scale_per_row, weights)))
    elif scales[0] is not None:
        fields["global_scale"] = weights[0].values.new_tensor(scales, dtype=torch.float32)
    return dataclasses.replace(weights[0], **fields)


def take_rows(weight: rk.Quantized, rows: torch.Tensor) -> rk.Quantized:
    """Of a matrix, or of each in a stack."""
    return _map_rows(_with_scales_per_row(weight), _BY_ROW, lambda x: _select(x, rows))


def _select(array: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """As bytes, since torch cannot index every one-byte dtype."""
    return array.contiguous().view(torch.uint8).index_select(-2, rows).view(array.dtype)


def gates_then_ups(weight: rk.Quantized) -> rk.Quantized:
    """From a stack in which they take turns by row, as in gpt-oss."""
    rows = torch.arange(weight.shape[-2], device=weight.values.device)
    return take_rows(weight, torch.cat([rows[::2], rows[1::2]]))


def transpose(weight: Any) -> rk.Quantized:
    """Of one-byte codes in blocks."""
    if weight.shape != weight.values.shape:
        raise ValueError(f"{weight.format.element} codes are packed, and cannot be transposed")
    format = dataclasses.replace(weight.format, block=weight.format.block[::-1])
    return _map_rows(weight, _BY_ROW, lambda x: x.mT.contiguous(), format=format)


def _alike(weights: Sequence[rk.Quantized]) -> dict[str, list[torch.Tensor]]:
    if len({(type(weight), weight.format) for weight in weights}) > 1:
        raise ValueError("the parts have different formats; expected one for all")
    names = arrays_of(weights[0]).keys() - {"global_scale"}
    return {name: [getattr(weight, name) for weight in weights] for name in names}


def _map_rows(
    weight: Any, names: Sequence[str], change: Callable[[Any], Any], **fields: Any
) -> Any:
    changed = {name: change(x) for name, x in arrays_of(weight).items() if name in names}
    return dataclasses.replace(weight, **changed, **fields)


def _block_rows(weight: Any) -> int:
    block = weight.format.block
    return weight.shape[-2] if block == -1 or block[-2] == -1 else block[-2]


def _with_scales_per_row(weight: Any) -> rk.Quantized:
    if (rows := _block_rows(weight)) == 1:
        return weight
    columns = -1 if weight.format.block == -1 else weight.format.block[-1]
    shape = (*weight.shape[:-1], -1)
    return _map_rows(
        weight,
        _BY_ROW[1:],
        lambda x: x.repeat_interleave(rows, -2)[..., : shape[-2], :].expand(shape).contiguous(),
        format=dataclasses.replace(weight.format, block=(1, columns)),
    )


def _global_scale_per_row(weight: rk.Quantized) -> torch.Tensor:
    return weight.global_scale * weight.values.new_ones(weight.shape[0], dtype=torch.float32)
