"""Lossless weights, against our own kernels on the plain ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rtkernels as rk
from benchmarks import models
from benchmarks.harness import Case, Row, randn
from benchmarks.rows import moe
from benchmarks.rows.linear import few_rows
from benchmarks.rows.llama import Decode


def _against_plain(
    op: Callable[..., Any], case: Case, plain_inputs: Callable[[], tuple[Any, ...]], matrices: slice
) -> Case:
    def make_inputs() -> tuple[Any, ...]:
        plain = plain_inputs()
        packed = list(plain)
        packed[matrices] = [rk.quantize(weight, rk.LOSSLESS) for weight in plain[matrices]]
        assert all(weight.values.dtype == torch.uint8 for weight in packed[matrices])
        return packed, plain

    return Case(
        make_inputs=make_inputs,
        ours=lambda packed, _: op(*packed),
        baselines=[lambda _, plain: op(*plain)],
        read_bytes=case.read_bytes * 3 // 4,
        flops=case.flops,
        tolerance=0,
    )


def linear(tokens: int, features: int, depth: int) -> Case:
    def plain_inputs() -> tuple[Any, ...]:
        return randn(tokens, depth), models.trained_like(features, depth)

    return _against_plain(
        rk.linear, few_rows.linear(tokens, features, depth), plain_inputs, slice(1, 2)
    )


def fused_moe(layer: moe.Layer, tokens: int) -> Case:
    case = moe.fused_moe(layer, tokens)

    def plain_inputs() -> tuple[Any, ...]:
        x, gate_up, down, *routing = case.make_inputs()
        return x, models.trained_like(*gate_up.shape), models.trained_like(*down.shape), *routing

    return _against_plain(rk.fused_moe, case, plain_inputs, slice(1, 3))


class LosslessStep(Decode):
    def __init__(self, batch: int) -> None:
        super().__init__(batch, rk.LOSSLESS, weight=models.trained_like)

    def baseline_logits(self) -> torch.Tensor:
        return self.baseline_model.forward(self.tokens, self.cache, self.pages.seq_lens)

    def baseline(self) -> torch.Tensor:
        return rk.sample(self.baseline_logits(), seed=0, offset=0, temperature=0.0)

    def verify(self) -> None:
        torch.cuda.synchronize()  # the weights are constant from here on
        assert self.our_logits().equal(self.baseline_logits())


ROWS = [
    Row("linear-lossless/1x28672x4096", 1.29, partial(linear, 1, 28672, 4096)),
    Row("linear-lossless/16x28672x4096", 1.28, partial(linear, 16, 28672, 4096)),
    Row("linear-lossless/4096x28672x4096", 0.97, partial(linear, 4096, 28672, 4096)),
    Row("fused_moe-lossless/qwen3-30b-64", 1.22, partial(fused_moe, moe.QWEN3_30B, 64)),
    Row("llama8b-lossless/b1", 1.24, partial(LosslessStep, 1)),
    Row("llama8b-lossless/b16", 1.19, partial(LosslessStep, 16)),
]
