"""Products of few rows. Quantized cases bring each side's operands in its own best layout."""

import dataclasses
from functools import partial
from typing import Any

import torch

import rtkernels as rk
from benchmarks.harness import Case, Row, randn


def linear(tokens: int, features: int, depth: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    return Case(
        make_inputs=lambda: [randn(rows, depth, dtype=dtype) for rows in (tokens, features)],
        ours=rk.linear,
        baselines=[torch.nn.functional.linear],
        read_bytes=2 * (tokens + features) * depth,
        flops=2 * tokens * features * depth,
    )


def fp8_block(tokens: int, features: int, depth: int) -> Case:
    """Both sides read the same arrays. cuBLAS needs the scales of x transposed."""
    x_format = dataclasses.replace(rk.FP8_GROUP, scale_layout="transposed")

    def baseline(x: rk.Quantized, w: rk.Quantized) -> torch.Tensor:
        return torch._scaled_mm(
            x.values, w.values.T, x.scales.T, w.scales.T, out_dtype=torch.bfloat16
        )

    return Case(
        make_inputs=lambda: (
            rk.quantize(randn(tokens, depth), x_format),
            rk.quantize(randn(features, depth), rk.FP8_BLOCK),
        ),
        ours=rk.linear,
        baselines=[baseline],
        read_bytes=(tokens + features) * depth,
        flops=tokens * features * depth,
    )


def four_bit(format: rk.Format, tokens: int, features: int, depth: int) -> Case:
    """bfloat16 rows by a prepared weight, against the time that reading the weight takes."""

    def make_inputs() -> tuple[Any, ...]:
        weight = rk.quantize(randn(features, depth), format)
        return randn(tokens, depth), rk.prepare_weight(weight), weight

    scale_bytes = depth // format.block[-1] * getattr(torch, format.scale_dtype).itemsize
    return Case(
        make_inputs=make_inputs,
        ours=lambda x, prepared, *_: rk.linear(x, prepared),
        baselines=[],
        reference=lambda x, _, weight, *__: x @ rk.dequantize(weight, dtype=x.dtype).T,
        read_bytes=features * (depth // 2 + scale_bytes),
    )


def int4_against_torch(tokens: int, features: int, depth: int) -> Case:
    case, group = four_bit(rk.INT4_GROUP, tokens, features, depth), 128

    def make_inputs() -> tuple[Any, ...]:
        """torch's codes are offset by 8, with the first of a byte in its high half."""
        x, prepared, weight = case.make_inputs()
        codes = (weight.values << 4 | weight.values >> 4) ^ 0x88
        scales = weight.scales.T.to(x.dtype)
        scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()
        return x, prepared, weight, torch._convert_weight_to_int4pack(codes, 8), scales_and_zeros

    def baseline(x: torch.Tensor, *weights: Any) -> torch.Tensor:
        return torch._weight_int4pack_mm(x, weights[-2], group, weights[-1])

    return dataclasses.replace(case, make_inputs=make_inputs, baselines=[baseline], reference=None)


ROWS = [
    Row("linear/1x4096x4096", 1.15, partial(linear, 1, 4096, 4096)),
    Row("linear/1x28672x4096", 1.03, partial(linear, 1, 28672, 4096)),
    Row("linear/16x28672x4096", 1.03, partial(linear, 16, 28672, 4096)),
    Row("linear/16x4096x14336", 1.05, partial(linear, 16, 4096, 14336)),
    Row("linear-fp8-block/16x28672x4096", 1.2, partial(fp8_block, 16, 28672, 4096)),
    Row("linear-int4/1x28672x4096", 1.35, partial(int4_against_torch, 1, 28672, 4096)),
    Row("linear-int4/16x28672x4096", 0.68, partial(four_bit, rk.INT4_GROUP, 16, 28672, 4096)),
    Row("linear-nvfp4/16x28672x4096", 0.62, partial(four_bit, rk.NVFP4, 16, 28672, 4096)),
]
