"""Quantized products, against Marlin, Machete, CUTLASS and DeepGEMM."""

import dataclasses
from functools import partial

import torch

import rtkernels as rk
from benchmarks.harness import Row, randn
from benchmarks.rows.versus import (
    INT4,
    Calls,
    Heat,
    Race,
    as_float32,
    offset_words,
    with_power_of_two_scales,
)

GROUP = INT4.block[-1]
CUTLASS_SCHEDULES = [  # it has no function that lists them
    *(f"{rows}x{columns}_1x1x1" for rows in (128, 256) for columns in (16, 32, 64, 128)),
    "128x256_1x1x1",
    "128x256_2x1x1",
]


def marlin(x: torch.Tensor, weight: rk.Quantized) -> Calls:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    features, depth = weight.shape
    call = partial(
        marlin_utils.apply_gptq_marlin_linear,
        x,
        ops.gptq_marlin_repack(offset_words(weight).T.contiguous(), depth, features, num_bits=4),
        marlin_utils.marlin_permute_scales(weight.scales.T, depth, features, GROUP),
        weight_zp=marlin_utils.marlin_make_empty(x.device),
        workspace=None,
        wtype=scalar_types.uint4b8,
        output_size_per_partition=features,
        input_size_per_partition=depth,
    )
    return {"Marlin": call}


def marlin_nvfp4(x: torch.Tensor, weight: rk.Quantized) -> Calls:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    layer = torch.nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = weight.shape
    layer.weight, layer.weight_scale = weight.values.clone(), weight.scales.clone()
    layer.weight_global_scale, layer.params_dtype = weight.global_scale.clone(), x.dtype
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    call = partial(
        marlin_utils_fp4.apply_fp4_marlin_linear,
        *(x, layer.weight, layer.weight_scale, layer.weight_global_scale),
        workspace=None,
        size_n=layer.output_size_per_partition,
        size_k=layer.input_size_per_partition,
    )
    return {"Marlin": call}


def machete(x: torch.Tensor, weight: rk.Quantized) -> Calls:
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    types = dict(a_type=x.dtype, b_type=scalar_types.uint4b8, group_scales_type=x.dtype)
    call = partial(
        ops.machete_mm,
        x,
        ops.machete_prepack_B(offset_words(weight).T, **types),
        scalar_types.uint4b8,
        b_group_scales=weight.scales.T.contiguous(),
        b_group_size=GROUP,
    )
    schedules = ops.machete_supported_schedules(**types)
    return {f"Machete {name}": partial(call, schedule=name) for name in schedules}


def cutlass(x: rk.Quantized, weight: rk.Quantized) -> Calls:
    from vllm import _custom_ops as ops

    call = partial(
        ops.cutlass_w4a8_mm,
        x.values,
        ops.cutlass_encode_and_reorder_int4b(weight.values.view(torch.int32).T),
        ops.cutlass_pack_scale_fp8(weight.scales.T.contiguous().to(torch.float8_e4m3fn)),
        b_group_size=GROUP,
        b_channel_scales=x.scales.new_ones(weight.shape[0]),
        a_token_scales=x.scales,
    )
    return {f"CUTLASS {name}": partial(call, maybe_schedule=name) for name in CUTLASS_SCHEDULES}


def deep_gemm(x: rk.Quantized, weight: rk.Quantized) -> Calls:
    from vllm.utils.deep_gemm import fp8_gemm_nt

    def call() -> torch.Tensor:
        out = x.values.new_empty(x.shape[0], weight.shape[0], dtype=torch.bfloat16)
        operands = (x.values, x.scales.T), (weight.values, weight.scales)
        fp8_gemm_nt(*operands, out, is_deep_gemm_e8m0_used=False)
        return out

    return {"DeepGEMM": call}


def _heat(
    x: torch.Tensor | rk.Quantized, weight: rk.Quantized, peers: Calls, **options: bool
) -> Heat:
    ours = partial(rk.linear, x, rk.prepare_weight(weight), **options)
    return Heat(ours, peers, lambda: as_float32(x) @ as_float32(weight).T)


def w4a16(tokens: int, features: int, depth: int) -> Race:
    def make_heat() -> Heat:
        x, weight = randn(tokens, depth), rk.quantize(randn(features, depth), INT4)
        return _heat(x, weight, marlin(x, weight) | machete(x, weight))

    return Race(make_heat, (2 * tokens + features // 2) * depth, 2 * tokens * features * depth)


def nvfp4(tokens: int, features: int, depth: int) -> Race:
    def make_heat() -> Heat:
        x, weight = randn(tokens, depth), rk.quantize(randn(features, depth), rk.NVFP4)
        return _heat(x, weight, marlin_nvfp4(x, weight))

    return Race(make_heat, (2 * tokens + features // 2) * depth, 2 * tokens * features * depth)


def w4a8(tokens: int, features: int, depth: int) -> Race:
    """CUTLASS rounds each code times its scale to e4m3, which powers of two make exact."""

    def make_heat() -> Heat:
        x = rk.quantize(randn(tokens, depth), rk.FP8_ROW)
        weight = with_power_of_two_scales(rk.quantize(randn(features, depth), INT4))
        return _heat(x, weight, cutlass(x, weight))

    return Race(make_heat, (tokens + features // 2) * depth, tokens * features * depth)


def fp8(tokens: int, features: int, depth: int, batch_invariant: bool = False) -> Race:
    """Both sides read the same arrays. DeepGEMM is always invariant."""
    x_format = dataclasses.replace(rk.FP8_GROUP, scale_layout="transposed")

    def make_heat() -> Heat:
        x = rk.quantize(randn(tokens, depth), x_format)
        weight = rk.quantize(randn(features, depth), rk.FP8_BLOCK)
        return _heat(x, weight, deep_gemm(x, weight), batch_invariant=batch_invariant)

    return Race(make_heat, (tokens + features) * depth, tokens * features * depth)


ROWS = [
    Row("versus/w4a8-32x28672x4096", 1.05, partial(w4a8, 32, 28672, 4096)),
    Row("versus/w4a8-256x28672x4096", 1.0, partial(w4a8, 256, 28672, 4096)),
    Row("versus/w4a8-4096x28672x4096", 1.0, partial(w4a8, 4096, 28672, 4096)),
    Row("versus/w4a16-1x28672x4096", 1.45, partial(w4a16, 1, 28672, 4096)),
    Row("versus/w4a16-32x28672x4096", 1.1, partial(w4a16, 32, 28672, 4096)),
    Row("versus/w4a16-512x28672x4096", 1.02, partial(w4a16, 512, 28672, 4096)),
    Row("versus/nvfp4-16x28672x4096", 1.35, partial(nvfp4, 16, 28672, 4096)),
    Row("versus/fp8-64x4096x7168", 1.05, partial(fp8, 64, 4096, 7168)),
    Row("versus/fp8-256x4096x7168", 1.05, partial(fp8, 256, 4096, 7168)),
    Row("versus/fp8-4096x2112x7168", 1.02, partial(fp8, 4096, 2112, 7168)),
    Row("versus/fp8-4096x32768x512", 1.02, partial(fp8, 4096, 32768, 512)),
    Row("versus/fp8-4096x7168x16384", 1.05, partial(fp8, 4096, 7168, 16384)),
    Row(
        "versus/fp8-invariant-4096x4096x7168",
        1.0,
        partial(fp8, 4096, 4096, 7168, batch_invariant=True),
    ),
]
