"""Products of many rows."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rtkernels as rk
from benchmarks.harness import Case, Row, randn
from benchmarks.rows.linear.few_rows import four_bit, fp8_block, linear


def _row_scaled(
    format: rk.Format, baseline: Callable[..., Any], tokens: int, features: int, depth: int
) -> Case:
    def reference(x: rk.Quantized, w: rk.Quantized) -> torch.Tensor:
        return rk.dequantize(x, dtype="float32") @ rk.dequantize(w, dtype="float32").T

    return Case(
        make_inputs=lambda: [
            rk.quantize(randn(rows, depth), format) for rows in (tokens, features)
        ],
        ours=rk.linear,
        baselines=[baseline],
        reference=reference,
        read_bytes=(tokens + features) * depth,
        flops=tokens * features * depth,
    )


def _scaled_mm(x: rk.Quantized, w: rk.Quantized) -> torch.Tensor:
    return torch._scaled_mm(x.values, w.values.T, x.scales, w.scales.T, out_dtype=torch.bfloat16)


def _int_mm(x: rk.Quantized, w: rk.Quantized) -> torch.Tensor:
    """The bare product, without scales."""
    return torch._int_mm(x.values, w.values.T)


def int4_against_bfloat16(tokens: int, features: int, depth: int) -> Case:
    case = four_bit(rk.INT4_GROUP, tokens, features, depth)

    def make_inputs() -> tuple[Any, ...]:
        x, prepared, weight = case.make_inputs()
        return x, prepared, rk.dequantize(weight, dtype=x.dtype)

    return dataclasses.replace(
        case,
        make_inputs=make_inputs,
        baselines=[lambda x, _, weight: torch.nn.functional.linear(x, weight)],
        reference=None,
        flops=2 * tokens * features * depth,
    )


def invariant_int4(tokens: int, features: int, depth: int) -> Case:
    """Against our own default."""
    case = four_bit(rk.INT4_GROUP, tokens, features, depth)
    return dataclasses.replace(
        case,
        ours=lambda x, prepared, _: rk.linear(x, prepared, batch_invariant=True),
        baselines=[case.ours],
        flops=2 * tokens * features * depth,
    )


fp8_row = partial(_row_scaled, rk.FP8_ROW, _scaled_mm)
int8_row = partial(_row_scaled, rk.INT8_ROW, _int_mm)

ROWS = [
    Row("linear/128x6144x4096", 1.0, partial(linear, 128, 6144, 4096)),
    Row("linear/512x4096x14336", 1.02, partial(linear, 512, 4096, 14336)),
    Row("linear/4096x4096x4096", 1.0, partial(linear, 4096, 4096, 4096)),
    Row("linear/8192x8192x8192", 1.0, partial(linear, 8192, 8192, 8192)),
    Row("linear-fp8-block/128x4096x7168", 1.6, partial(fp8_block, 128, 4096, 7168)),
    Row("linear-fp8-block/4096x4096x7168", 1.1, partial(fp8_block, 4096, 4096, 7168)),
    Row("linear-fp8-block/4096x7168x16384", 1.1, partial(fp8_block, 4096, 7168, 16384)),
    Row("linear-fp8-row/4096x4096x7168", 1.0, partial(fp8_row, 4096, 4096, 7168)),
    Row("linear-int8/4096x8192x4096", 1.3, partial(int8_row, 4096, 8192, 4096)),
    Row("linear-int4/4096x28672x4096", 0.85, partial(int4_against_bfloat16, 4096, 28672, 4096)),
    Row("slow/invariant-w4a16-4096", 0.95, partial(invariant_int4, 4096, 4096, 7168)),
]
