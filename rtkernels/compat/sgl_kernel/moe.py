"""The steps of a layer of experts: routing, sorting, grouped products and combining."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import counting, offsets_of
from rtkernels.compat.flashinfer._layouts import (
    TILE_ROWS,
    TILED,
    block_format,
    block_scaled_weight,
    fastest,
    gathered_scales,
    relocated,
)
from rtkernels.compat.sgl_kernel._indices import expert_product, write_problem_sizes


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    moe_softcapping: float = 0.0,
    correction_bias: Tensor | None = None,
) -> None:
    """`rk.moe_route` into the first two arguments. The cap and the bias apply to the logits."""
    logits, out = gating_output, (topk_weights, topk_ids)
    if moe_softcapping:
        logits = torch.tanh(logits.float() / moe_softcapping) * moe_softcapping
    if correction_bias is not None:
        logits = logits + correction_bias
    rk.moe_route(logits, top_k=topk_ids.shape[-1], renormalize=renormalize, out=out)


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    correction_bias: Tensor | None = None,
) -> None:
    """The same with sigmoids. The bias counts for the ranking alone."""
    rk.moe_route(
        gating_output,
        top_k=topk_ids.shape[-1],
        scoring="sigmoid",
        bias=correction_bias,
        renormalize=renormalize,
        out=(topk_weights, topk_ids),
    )


def moe_sum(input_tensor: Tensor, output_tensor: Tensor) -> None:
    """`rk.moe_combine` of `[tokens, top_k, width]`."""
    moe_sum_reduce(input_tensor, output_tensor, 1.0)


def moe_sum_reduce(
    input_tensor: Tensor, output_tensor: Tensor, routed_scaling_factor: float = 0
) -> None:
    """`moe_sum`, times a factor."""
    shape, device = input_tensor.shape[:2], input_tensor.device
    rows = counting(shape[0] * shape[1], device).view(shape)
    weights = (
        None
        if routed_scaling_factor == 1
        else torch.full(shape, routed_scaling_factor, dtype=torch.float32, device=device)
    )
    rk.moe_combine(input_tensor.flatten(0, 1), weights, rows, out=output_tensor)


def moe_fused_gate(
    input_tensor: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 0,
    apply_routed_scaling_factor_on_output: bool = False,
) -> list[Tensor]:
    """`rk.moe_route` as DeepSeek-V3 has it: the weights and the ids.

    Shared experts take the last of the `topk` places, and the ids after the routed experts'. Their
    weight is `1 / routed_scaling_factor`, before that factor is applied to all.
    """
    shared = num_fused_shared_experts
    if shared and not routed_scaling_factor:
        raise ValueError("routed_scaling_factor is 0; shared experts' weights are divided by it")
    scale = routed_scaling_factor if apply_routed_scaling_factor_on_output else 1.0
    weights, ids = rk.moe_route(
        input_tensor,
        top_k=topk - shared,
        scoring="sigmoid",
        bias=bias,
        num_groups=num_expert_group,
        top_groups=topk_group,
        scale=scale,
    )
    if shared:
        tokens, experts = input_tensor.shape
        weights = torch.nn.functional.pad(weights, (0, shared), value=scale / routed_scaling_factor)
        shared_ids = torch.arange(experts, experts + shared, dtype=ids.dtype, device=ids.device)
        ids = torch.cat([ids, shared_ids.expand(tokens, shared)], 1)
    return [weights, ids]


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    cumsum_buffer: Tensor,
    pad_sorted_token_ids: bool = False,
    ignore_invalid_expert: bool = False,
) -> None:
    """`rk.moe_sort` in blocks. `num_experts` counts the id -1, which comes first unless ignored.

    The blocks in use are always padded, and the others are left alone.
    """
    first = 0 if ignore_invalid_expert else -1
    ids = topk_ids.reshape(-1, 1) - first
    order = rk.moe_sort(ids, num_experts=num_experts - 1 - first, block_size=block_size)
    total = order.offsets[-1]
    for out, found, used in [
        (sorted_token_ids, order.choices, total),
        (experts_ids, order.block_experts + first, total // block_size),
    ]:
        size = min(out.shape[0], found.shape[0])
        out[:size] = found[:size].where(counting(size, out.device) < used, out[:size])
    num_tokens_post_pad.copy_(total)


def prepare_moe_input(
    topk_ids: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    num_experts: int,
    n: int,
    k: int,
    blockscale_offsets: Tensor | None = None,
) -> None:
    """`rk.moe_sort`: its `offsets`, `tokens` and `rows`, and both products' sizes, rows first."""
    order = rk.moe_sort(topk_ids, num_experts=num_experts)
    expert_offsets.copy_(order.offsets)
    write_problem_sizes(problem_sizes1, order.counts, 2 * n, k)
    write_problem_sizes(problem_sizes2, order.counts, k, n)
    input_permutation.copy_(order.tokens)
    output_permutation.copy_(order.rows.flatten())
    if blockscale_offsets is not None:
        blockscale_offsets.copy_(offsets_of(order.counts + -order.counts % TILE_ROWS))


def apply_shuffle_mul_sum(
    input: Tensor, output: Tensor, permutation: Tensor, factors: Tensor | None
) -> None:
    """`rk.moe_combine` into `output`, from flat rows and weights."""
    shape = len(output), permutation.numel() // len(output) if len(output) else 1
    weights = None if factors is None else factors.reshape(shape)
    rk.moe_combine(input, weights, permutation.reshape(shape), out=output)


def fp8_blockwise_scaled_grouped_mm(
    output: Tensor,
    a_ptrs: Tensor,
    b_ptrs: Tensor,
    out_ptrs: Tensor,
    a_scales_ptrs: Tensor,
    b_scales_ptrs: Tensor,
    a: Tensor,
    b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    stride_a: Tensor,
    stride_b: Tensor,
    stride_c: Tensor,
    layout_sfa: Tensor,
    layout_sfb: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    workspace: Tensor,
) -> None:
    """`rk.grouped_linear` of `FP8_GROUP` by `FP8_BLOCK`; `b` and its scales come transposed."""
    operands = output, a, b, scales_a, scales_b, stride_a, stride_b, stride_c
    es_fp8_blockwise_scaled_grouped_mm(*operands, problem_sizes, expert_offsets, workspace)


def es_fp8_blockwise_scaled_grouped_mm(
    output: Tensor,
    a: Tensor,
    b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    stride_a: Tensor,
    stride_b: Tensor,
    stride_d: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    workspace: Tensor,
) -> None:
    """The same, without the arrays of pointers."""
    x = rk.Quantized(a, scales_a, rk.FP8_GROUP)
    weights = rk.Quantized(b.mT, scales_b.mT, rk.FP8_BLOCK)
    expert_product(x, weights, expert_offsets[: len(b)], problem_sizes[:, 0], output)


def cutlass_fp4_group_mm(
    a_fp4: Tensor,
    b_fp4: Tensor,
    a_blockscale: Tensor,
    b_blockscale: Tensor,
    alphas: Tensor,
    out_dtype: torch.dtype,
    device: torch.device | str,
    params: dict[str, Any],
) -> Tensor:
    """`rk.grouped_linear` in NVFP4, for the results of `scaled_fp4_experts_quant`.

    Of `params` it reads "expert_offsets", "blockscale_offsets" and "problem_sizes".
    """
    experts, features, row_bytes = b_fp4.shape
    starts, counts = params["expert_offsets"][:experts], params["problem_sizes"][:, 0]
    rows = relocated(len(a_fp4), starts, starts + counts, params["blockscale_offsets"][:experts])
    scales = gathered_scales(a_blockscale, rows, row_bytes // 8)
    format = block_format("e2m1", 16, False, TILED)
    weights = fastest(block_scaled_weight(b_fp4, b_blockscale, format, alphas))
    out = a_fp4.new_empty((len(rows), features), dtype=out_dtype)
    return expert_product(rk.Quantized(a_fp4, scales, rk.NVFP4), weights, starts, counts, out)


def es_sm100_mxfp8_blockscaled_grouped_mm(*arguments: object, **options: object) -> None:
    """SGLang imports it on every GPU, and calls it only on Blackwell."""
    refuse("sgl_kernel.es_sm100_mxfp8_*", "any call", "use rk.grouped_linear with rk.MXFP8")


es_sm100_mxfp8_blockscaled_grouped_quant = es_sm100_mxfp8_blockscaled_grouped_mm
