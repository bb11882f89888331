"""What the formats have in common."""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch

import rtkernels as rk

Config = Mapping[str, Any]
Tensors = Mapping[str, torch.Tensor]


class Scheme:
    """A format, as one checkpoint's config sets it up. Its constructor checks that config."""

    marks: ClassVar[tuple[str, ...]]  # a module that has one of these tensors is quantized
    tensors: ClassVar[tuple[str, ...]]  # all that such a module may have, besides a bias

    def __init__(self, config: Config) -> None:
        raise NotImplementedError

    def split(self, name: str) -> tuple[str, str]:
        """A tensor's name as that of the 16-bit parameter that it is part of, and its own."""
        module, _, tensor = name.rpartition(".")
        return f"{module}.weight", tensor

    def is_quantized(self, tensors: Collection[str]) -> bool:
        """Whether a module with these tensors is."""
        return any(mark in tensors for mark in self.marks)

    def bits(self, module: str) -> int:
        raise NotImplementedError

    def weight(self, module: str, tensors: Tensors) -> rk.Quantized:
        """With an axis of scales for each of the codes', and any global scale as a number."""
        raise NotImplementedError


def check_keys(config: Config, known: Collection[str], where: str = "quantization_config") -> None:
    """A key that is not known may change the numbers, unless it is empty or off."""
    for key, value in config.items():
        if value and key not in known:
            raise ValueError(f"{where} has {key} = {value!r}, which rtkernels does not implement")


def choice(config: Config, key: str, accepted: Collection[Any], default: Any = None) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in list(accepted):
        expected = ", ".join(map(repr, accepted))
        raise ValueError(
            f"quantization_config has {key} = {config.get(key)!r}; expected {expected}"
        )
    return value


def group_size(config: Config, default: int = 128) -> int:
    size = config.get("group_size") or default
    if not isinstance(size, int) or (size != -1 and (size < 0 or size % 16)):
        raise ValueError(
            f"quantization_config has group_size = {size!r}; expected -1 or 16 times n"
        )
    return size


def byte_weight(
    codes: torch.Tensor, scales: torch.Tensor, block: tuple[int, int], zeros: Any = None
) -> rk.Quantized:
    """FP8 or int8 codes. One scale for all becomes one per row, so that weights can be stacked."""
    elements = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.int8: "int8"}
    if codes.dtype not in elements:
        raise ValueError(f"the codes are {codes.dtype}; expected FP8 or int8")
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if (codes.dtype, scales.dtype, block) == (torch.float8_e4m3fn, torch.float8_e8m0fnu, (1, 32)):
        return rk.Quantized(codes, scales, rk.MXFP8)
    scales = scales.float()
    if block == (1, -1):
        scales, zeros = _per_row(scales, codes), None if zeros is None else _per_row(zeros, codes)
    format = rk.Format(elements[codes.dtype], block, zero_point=zeros is not None)
    return rk.Quantized(codes, scales, format, zeros=zeros)


def _per_row(numbers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """From one for each matrix or row. A stack of experts may have one each for gate and up."""
    *stacked, rows, _ = codes.shape
    count = numbers.numel() // math.prod(stacked)
    if count not in (1, rows, 2 if stacked else 1) or numbers.shape[codes.ndim - 1 :] > (1,):
        raise ValueError(f"it has scales of shape {list(numbers.shape)}, but no block size")
    return numbers.reshape(*stacked, count, 1).repeat_interleave(rows // count, -2)
