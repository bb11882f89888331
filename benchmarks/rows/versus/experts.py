"""Layers of experts, against vLLM's Triton experts, DeepGEMM, Marlin and triton_kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn.functional import pad, silu

import rtkernels as rk
from benchmarks.harness import Row, randn
from benchmarks.models import normal
from benchmarks.rows.moe import DEEPSEEK_V3_TP8, QWEN3_30B, Layer
from benchmarks.rows.versus import (
    INT4,
    Call,
    Calls,
    Heat,
    Race,
    as_float32,
    offset_words,
    with_power_of_two_scales,
)

GPT_OSS_20B = Layer(experts=32, top_k=4, hidden=2880, inner=2880)
GPT_OSS_LIMIT, GPT_OSS_SLOPE = 7.0, 1.702


class Inputs(NamedTuple):
    """`weights` and `expert_ids` are the softmax of the top `logits`. Only gpt-oss has biases."""

    layer: Layer
    x: torch.Tensor
    matrices: list[Any]
    logits: torch.Tensor
    weights: torch.Tensor
    expert_ids: torch.Tensor
    biases: tuple[torch.Tensor, ...] = ()


def _routing(layer: Layer, tokens: int) -> tuple[torch.Tensor, ...]:
    """The same for every call, so that its experts can be counted. No two logits tie."""
    draws = torch.rand(tokens, layer.experts, generator=torch.Generator().manual_seed(0))
    logits = draws.argsort().cuda().bfloat16() / 4
    best, expert_ids = logits.float().topk(layer.top_k)
    return logits, best.softmax(-1), expert_ids.int()


def _inputs(layer: Layer, tokens: int, encode: Callable[[torch.Tensor], Any]) -> Inputs:
    experts, _, hidden, inner = layer
    matrices = [encode(normal(experts, *shape)) for shape in ((2 * inner, hidden), (hidden, inner))]
    return Inputs(layer, randn(tokens, hidden), matrices, *_routing(layer, tokens))


def _clamped_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate, up = gate.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return gate * (GPT_OSS_SLOPE * gate).sigmoid() * (up + 1)


def _float32(inputs: Inputs) -> torch.Tensor:
    x, gate_up, down = map(as_float32, (inputs.x, *inputs.matrices))
    result = torch.zeros_like(x)
    for expert in inputs.expert_ids.unique().tolist():
        tokens, choices = torch.where(inputs.expert_ids == expert)
        both = x[tokens] @ gate_up[expert].T
        if inputs.biases:
            gate_up_bias, down_bias = (bias[expert] for bias in inputs.biases)
            y = _clamped_swiglu(*(both + gate_up_bias).chunk(2, -1)) @ down[expert].T + down_bias
        else:
            gate, up = both.chunk(2, -1)
            y = (silu(gate) * up) @ down[expert].T
        result[tokens] += inputs.weights[tokens, choices, None] * y
    return result


def _as_served(experts_class: type, quantization: Any, inputs: Inputs, *matrices: Any) -> Call:
    """The kernel that a layer of vLLM builds around these experts, on one GPU."""
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel

    experts, top_k, hidden, inner = inputs.layer
    activation = MoEActivation.SWIGLUOAI if inputs.biases else MoEActivation.SILU
    layer = config.FusedMoEConfig(
        num_experts=experts,
        num_local_experts=experts,
        num_logical_experts=experts,
        experts_per_token=top_k,
        hidden_dim=hidden,
        intermediate_size=inner,
        activation=activation,
        has_bias=bool(inputs.biases),
        device=inputs.x.device,
        in_dtype=inputs.x.dtype,
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
    )
    return partial(
        make_moe_kernel(quantization, layer, experts_class).apply,
        *(inputs.x, *matrices, inputs.weights, inputs.expert_ids, activation),
        global_num_experts=experts,
        expert_map=None,
        apply_router_weight_on_input=False,
    )


def triton(inputs: Inputs) -> Calls:
    from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG as PLAIN
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    return {"Triton": _as_served(TritonExperts, PLAIN, inputs, *inputs.matrices)}


def triton_and_deep_gemm(inputs: Inputs) -> Calls:
    """On Hopper both read our arrays, given that the scales are powers of two.

    VLLM_USE_DEEP_GEMM_E8M0 picks one of two shortcuts for Triton, so both count: with it the second
    product may use TMA, and without it one kernel activates and quantizes.
    """
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts import deep_gemm_moe, triton_moe

    codes, scales = zip(*((w.values, w.scales) for w in inputs.matrices), strict=True)
    quantization = fp8_w8a8_moe_quant_config(*scales, block_shape=list(rk.FP8_BLOCK.block))
    call = _as_served(triton_moe.TritonExperts, quantization, inputs, *codes)
    without_e8m0 = mock.patch.object(triton_moe, "is_deep_gemm_e8m0_used", return_value=False)
    return {
        "Triton": call,
        "Triton without E8M0": without_e8m0(lambda _: call()),
        "DeepGEMM": _as_served(deep_gemm_moe.DeepGemmExperts, quantization, inputs, *codes),
    }


def marlin(inputs: Inputs) -> Calls:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.config import int4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_moe_permute_scales

    codes, scales, group = [], [], INT4.block[-1]
    for weight in inputs.matrices:
        _, features, depth = weight.shape
        words = offset_words(weight).mT.contiguous()
        codes.append(ops.gptq_marlin_moe_repack(words, depth, features, num_bits=4))
        scales.append(marlin_moe_permute_scales(weight.scales.mT, depth, features, group))
    quantization = int4_w4a16_moe_quant_config(*scales, block_shape=[0, group])
    return {"Marlin": _as_served(MarlinExperts, quantization, inputs, *codes)}


def _in_turns(gate_up: torch.Tensor) -> torch.Tensor:
    """gpt-oss's order of each expert's gate and up rows."""
    return torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)


def _load_gpt_oss(backend_name: str, inputs: Inputs) -> tuple[Any, ...]:
    """The arguments of `_as_served`, padded and repacked as vLLM does for that backend."""
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    backend, layer = mxfp4.Mxfp4MoeBackend[backend_name], inputs.layer
    hidden, inner = mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(
        backend, layer.hidden, layer.inner
    )
    more_hidden, more_inner = hidden - layer.hidden, inner - layer.inner

    def as_loaded(gate_up: torch.Tensor, down: torch.Tensor, per_byte: int) -> list[torch.Tensor]:
        return [
            pad(_in_turns(gate_up), (0, more_hidden // per_byte, 0, 2 * more_inner)),
            pad(down, (0, more_inner // per_byte, 0, more_hidden)),
        ]

    module = torch.nn.Module()
    module.params_dtype = inputs.x.dtype
    gate_up, down, *rest = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
        backend,
        module,
        *as_loaded(*(w.values for w in inputs.matrices), per_byte=2),
        *as_loaded(*(w.scales.view(torch.uint8) for w in inputs.matrices), rk.MXFP4.block[-1]),
        pad(_in_turns(inputs.biases[0]), (0, 2 * more_inner)),
        pad(inputs.biases[1], (0, more_hidden)),
    )
    quantization = mxfp4.mxfp4_w4a16_moe_quant_config(*rest)
    x = pad(inputs.x, (0, more_hidden))
    padded = inputs._replace(layer=layer._replace(hidden=hidden, inner=inner), x=x)
    return quantization, padded, gate_up, down


def marlin_mxfp4(inputs: Inputs) -> Calls:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts

    padded = _as_served(MarlinExperts, *_load_gpt_oss("MARLIN", inputs))
    return {"Marlin": lambda: padded()[:, : inputs.layer.hidden]}


def triton_kernels(inputs: Inputs) -> Calls:
    """It sorts with fewer kernels when it picks the experts too, so both ways count."""
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as oss

    quantization, padded, *matrices = _load_gpt_oss("TRITON", inputs)
    return {
        "triton_kernels": _as_served(oss.OAITritonExperts, quantization, padded, *matrices),
        "triton_kernels from logits": partial(
            oss.triton_kernel_moe_forward,
            *(padded.x, *matrices, inputs.logits, inputs.layer.top_k),
            renormalize=True,
            quant_config=quantization,
        ),
    }


def _heat(inputs: Inputs, peers: Calls, **options: Any) -> Heat:
    matrices = [rk.prepare_weight(w) if isinstance(w, rk.Quantized) else w for w in inputs.matrices]
    ours = partial(rk.fused_moe, inputs.x, *matrices, inputs.weights, inputs.expert_ids, **options)
    return Heat(ours, peers, partial(_float32, inputs))


def _work(layer: Layer, tokens: int, weight_bits: int, x_bits: int = 16) -> tuple[int, int]:
    """The bytes of the codes of the experts that are hit, and the flops as a `Case` counts them."""
    expert_size = 3 * layer.hidden * layer.inner
    hit = len(_routing(layer, tokens)[-1].unique())
    return hit * expert_size * weight_bits // 8, tokens * layer.top_k * expert_size * x_bits // 8


def bfloat16(layer: Layer, tokens: int) -> Race:
    def make_heat() -> Heat:
        inputs = _inputs(layer, tokens, lambda w: w)
        return _heat(inputs, triton(inputs))

    return Race(make_heat, *_work(layer, tokens, 16))


def int4(layer: Layer, tokens: int) -> Race:
    def make_heat() -> Heat:
        inputs = _inputs(layer, tokens, lambda w: rk.quantize(w, INT4))
        return _heat(inputs, marlin(inputs))

    return Race(make_heat, *_work(layer, tokens, 4))


def fp8(layer: Layer, tokens: int) -> Race:
    """Every side quantizes each product's input, which the float32 result does not."""

    def encode(weight: torch.Tensor) -> rk.Quantized:
        return with_power_of_two_scales(rk.quantize(weight, rk.FP8_BLOCK))

    def make_heat() -> Heat:
        inputs = _inputs(layer, tokens, encode)
        return _heat(inputs, triton_and_deep_gemm(inputs), input_quant=rk.FP8_GROUP)

    return Race(make_heat, *_work(layer, tokens, 8, x_bits=8), tolerance=0.15)


def gpt_oss(layer: Layer, tokens: int) -> Race:
    def make_heat() -> Heat:
        biases = randn(layer.experts, 2 * layer.inner), randn(layer.experts, layer.hidden)
        inputs = _inputs(layer, tokens, lambda w: rk.quantize(w, rk.MXFP4))._replace(biases=biases)
        options = dict(activation="clamped_swiglu", gate_up_bias=biases[0], down_bias=biases[1])
        return _heat(inputs, marlin_mxfp4(inputs) | triton_kernels(inputs), **options)

    return Race(make_heat, *_work(layer, tokens, 4))


ROWS = [
    Row("versus/moe-qwen3-1", 1.4, partial(bfloat16, QWEN3_30B, 1)),
    Row("versus/moe-qwen3-512", 1.12, partial(bfloat16, QWEN3_30B, 512)),
    Row("versus/moe-qwen3-4096", 1.55, partial(bfloat16, QWEN3_30B, 4096)),
    Row("versus/moe-qwen3-int4-256", 1.3, partial(int4, QWEN3_30B, 256)),
    Row("versus/moe-qwen3-int4-512", 1.2, partial(int4, QWEN3_30B, 512)),
    Row("versus/moe-qwen3-fp8-4096", 1.25, partial(fp8, QWEN3_30B, 4096)),
    Row("versus/moe-deepseek-fp8-1", 1.5, partial(fp8, DEEPSEEK_V3_TP8, 1)),
    Row("versus/moe-deepseek-fp8-4096", 1.5, partial(fp8, DEEPSEEK_V3_TP8, 4096)),
    Row("versus/moe-gpt-oss-8", 1.15, partial(gpt_oss, GPT_OSS_20B, 8)),
    Row("versus/moe-gpt-oss-128", 1.2, partial(gpt_oss, GPT_OSS_20B, 128)),
    Row("versus/moe-gpt-oss-1024", 1.1, partial(gpt_oss, GPT_OSS_20B, 1024)),
    Row("versus/moe-gpt-oss-4096", 1.1, partial(gpt_oss, GPT_OSS_20B, 4096)),
]
