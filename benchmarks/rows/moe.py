"""Grouped products, and whole layers of experts with the routing given."""

from functools import partial
from typing import Any, NamedTuple

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn


class Layer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


QWEN3_30B = Layer(experts=128, top_k=8, hidden=2048, inner=768)
DEEPSEEK_V3_TP8 = Layer(experts=256, top_k=8, hidden=7168, inner=256)


def grouped_linear(experts: int, rows: int, features: int, depth: int) -> Case:
    def make_inputs() -> tuple[torch.Tensor, ...]:
        offsets = rows * torch.arange(experts + 1, dtype=torch.int32, device="cuda")
        return randn(experts * rows, depth), randn(experts, features, depth), offsets

    return Case(
        make_inputs=make_inputs,
        ours=rk.grouped_linear,
        baselines=[lambda x, weights, offsets: torch._grouped_mm(x, weights.mT, offsets[1:])],
        read_bytes=2 * experts * (rows + features) * depth,
        flops=2 * experts * rows * features * depth,
    )


def torch_moe(*inputs: torch.Tensor) -> torch.Tensor:
    x, gate_up, down, weights, expert_ids = inputs
    sorted_ids, choices = expert_ids.flatten().sort()
    experts = torch.arange(len(down), dtype=expert_ids.dtype, device=x.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    both = torch._grouped_mm(x[choices // expert_ids.shape[1]], gate_up.mT, ends)
    y = torch._grouped_mm(peers.flashinfer().silu_and_mul(both), down.mT, ends)
    by_choice = torch.empty_like(y).index_copy_(0, choices, y).view(*expert_ids.shape, -1)
    return torch.bmm(weights.to(x.dtype)[:, None], by_choice)


def _routing(layer: Layer, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for every call, so that the experts that it hits can be counted."""
    logits = torch.randn(tokens, layer.experts, generator=torch.Generator().manual_seed(0))
    best, expert_ids = logits.cuda().topk(layer.top_k)
    return best.softmax(-1), expert_ids.int()


def _inputs(layer: Layer, tokens: int) -> tuple[torch.Tensor, ...]:
    experts, _, hidden, inner = layer
    gate_up = randn(experts, 2 * inner, hidden).mul_(hidden**-0.5)
    down = randn(experts, hidden, inner).mul_(inner**-0.5)
    return randn(tokens, hidden), gate_up, down, *_routing(layer, tokens)


def _weights_hit(layer: Layer, tokens: int) -> int:
    return len(_routing(layer, tokens)[1].unique()) * 3 * layer.hidden * layer.inner


def fused_moe(layer: Layer, tokens: int) -> Case:
    return Case(
        make_inputs=partial(_inputs, layer, tokens),
        ours=rk.fused_moe,
        baselines=[torch_moe],
        read_bytes=2 * _weights_hit(layer, tokens),
        flops=6 * tokens * layer.top_k * layer.hidden * layer.inner,
        tolerance=0.04,
    )


def quantized_moe(
    layer: Layer, tokens: int, format: rk.Format, input_quant: rk.Format | None, weight_bytes: float
) -> Case:
    """Against the time that reading the codes and scales of the experts that are hit takes."""

    def make_inputs() -> tuple[Any, ...]:
        x, gate_up, down, *routing = _inputs(layer, tokens)
        plain = [rk.quantize(matrices, format) for matrices in (gate_up, down)]
        return x, *map(rk.prepare_weight, plain), *routing, plain

    def reference(x: torch.Tensor, *rest: Any) -> torch.Tensor:
        *_, weights, expert_ids, plain = rest
        return torch_moe(x, *(rk.dequantize(q, dtype=x.dtype) for q in plain), weights, expert_ids)

    return Case(
        make_inputs=make_inputs,
        ours=lambda *inputs: rk.fused_moe(*inputs[:5], input_quant=input_quant),
        baselines=[],
        reference=reference,
        read_bytes=int(weight_bytes * _weights_hit(layer, tokens)),
        tolerance=0.3 if input_quant else 0.04,  # the reference does not quantize its inputs
    )


ROWS = [
    Row("grouped_linear/e128", 1.1, partial(grouped_linear, 128, 256, 1536, 2048)),
    Row("grouped_linear/e8", 1.0, partial(grouped_linear, 8, 1024, 28672, 4096)),
    Row("fused_moe/qwen3-30b-1", 2.0, partial(fused_moe, QWEN3_30B, 1)),
    Row("fused_moe/qwen3-30b-64", 1.2, partial(fused_moe, QWEN3_30B, 64)),
    Row("fused_moe/qwen3-30b-4096", 1.7, partial(fused_moe, QWEN3_30B, 4096)),
    Row(
        "fused_moe/deepseek-fp8-64",
        0.85,
        partial(quantized_moe, DEEPSEEK_V3_TP8, 64, rk.FP8_BLOCK, rk.FP8_GROUP, 1 + 4 / 128**2),
    ),
    Row(
        "fused_moe/qwen3-30b-int4-64",
        0.68,
        partial(quantized_moe, QWEN3_30B, 64, rk.INT4_GROUP, None, 0.5 + 2 / 128),
    ),
]
