"""xLLM's codes, scales and rope tables, as the ops take them."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat._tensors import counting

ELEMENTS = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
# The others have our names.
ACTIVATIONS = {"swish": "silu", "swiglu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
PER_ROW = 1, -1
PER_CHANNEL = -1, 1, -1, 1  # of a cache


def quantized(codes: Tensor, scales: Tensor | None, block: Any = PER_ROW) -> rk.Quantized:
    if codes.dtype not in ELEMENTS or scales is None:
        given = "no scales" if scales is None else codes.dtype
        raise TypeError(f"a quantized tensor has {given}; expected int8 or FP8 codes, and scales")
    return rk.Quantized(codes, scales, rk.Format(ELEMENTS[codes.dtype], block))


def quantize_rows(x: Tensor, codes: Tensor, scales: Tensor | None, **options: Any) -> None:
    out = quantized(codes, scales)
    rk.quantize(x, out.format, out=out, **options)


def per_token(x: Tensor, dtype: torch.dtype, **options: Any) -> rk.Quantized:
    """`x` in new codes of that dtype, with a scale for each row."""
    return rk.quantize(x, rk.Format(ELEMENTS[dtype], PER_ROW), **options)


def write_keys(key: Tensor, cache: Any, slots: Tensor) -> None:
    """For a cache without values, which in the models has one head."""
    for head in range(key.shape[1]):
        rk.write_mla_cache(key[:, head], None, _one_head(cache, head), slots)


def _one_head(cache: Any, head: int) -> Any:
    if not isinstance(cache, rk.Quantized):
        return cache[:, head]
    if cache.format.block == PER_CHANNEL:
        return quantized(cache.values[:, head], cache.scales[head], (-1, -1, 1))
    return quantized(cache.values[:, head], cache.scales[:, head])


def one_of(name: str, value: str, *known: str) -> str:
    if value not in known:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(known)}")
    return value


@kept
def rope_table(cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """xLLM's tables have each angle twice, once for either channel of its pair."""
    once = slice(None, None, 2) if interleaved else slice(cos.shape[-1] // 2)
    return torch.cat([cos[:, once], sin[:, once]], -1)


def consecutive(firsts: Tensor, count: int) -> Tensor:
    """`count` numbers from each of `firsts` on, all in one row."""
    return (firsts[:, None] + counting(count, firsts.device)).flatten()


def run_of(indices: Tensor, first: Tensor | int, count: Tensor) -> Tensor:
    """`indices[first : first + count]` by device scalars, padded to the old length with -1."""
    places = counting(len(indices), indices.device)
    return indices[(places + first).clamp(max=len(indices) - 1)].masked_fill(places >= count, -1)
