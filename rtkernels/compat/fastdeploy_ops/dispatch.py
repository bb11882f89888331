"""Sorting tokens by expert, and adding their results up again.

An expert's rows are in the order of the tokens.
"""

import math
from collections.abc import Sequence
from typing import Any

from paddle import Tensor

import rtkernels as rk
from rtkernels.compat.fastdeploy_ops._kernels import blocks_for, launch
from rtkernels.compat.fastdeploy_ops._tensors import as_matrix, copy_integers, in_int64, indices
from rtkernels.compat.fastdeploy_ops._weights import in_float32
from rtkernels.compat.fastdeploy_ops.routing import (
    ROW_ALIGNMENT,
    route,
    route_within_groups,
    sum_counts,
)


def moe_expert_dispatch(
    input: Tensor,
    gating_output: Tensor,
    gating_correction_bias: Tensor | None,
    w4a8_in_scale: Tensor | None,
    moe_topk: int,
    group_moe: bool,
    topk_only_mode: bool,
) -> list[Tensor]:
    """The sorted rows, where each expert's end, the rows of the choices as `[top_k, tokens]`,
    their weights and ids, and each row's expert."""
    if group_moe and not topk_only_mode:
        weights, ids = route_within_groups(gating_output, moe_topk, renormalize=False)
    else:
        scoring = "none" if topk_only_mode else "softmax"
        weights, ids = route(gating_output, gating_correction_bias, moe_topk, False, scoring)
    order = rk.moe_sort(ids, num_experts=gating_output.shape[-1])
    x = _sorted_rows(input, order.tokens, order.offsets, w4a8_in_scale)
    rows = copy_integers(order.rows.T, indices(ids, moe_topk, len(ids)))
    return [x, in_int64(order.offsets[1:]), rows, weights, ids, order.block_experts]


def moe_expert_reduce(
    ffn_out: Tensor,
    top_k_weight: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    down_proj_bias: Tensor | None,
    norm_topk_prob: bool,
    routed_scaling_factor: float,
) -> Tensor:
    """Each token's weighted sum of its rows plus their experts' biases."""
    choices = permute_indices_per_token.T, top_k_indices, top_k_weight
    weights, rows, ids = _weigh(*choices, renormalize=norm_topk_prob, scale=routed_scaling_factor)
    return rk.moe_combine(
        ffn_out, weights, rows, residual=_sum_biases(down_proj_bias, weights, ids)
    )


def ep_moe_expert_dispatch(
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up_gate_proj_in_scale: Tensor | None,
    token_nums_per_expert: Sequence[int],
    token_nums_this_rank: int,
    moe_quant_type: str,
) -> list[Tensor]:
    """The sorted rows, each `[expert, token]`'s row or -1, where each expert's rows end, the rows'
    weights, each `[token, expert]`'s expert, the counts, and each row's expert."""
    if (up_gate_proj_in_scale is None) == (moe_quant_type == "w4a8"):
        raise ValueError('up_gate_proj_in_scale and moe_quant_type="w4a8" go together')
    order = rk.moe_sort(topk_ids, num_experts=len(token_nums_per_expert))
    ends = in_int64(order.offsets[1:])
    tokens, experts, *maps = _place(topk_ids, topk_weights, order, ends, token_nums_this_rank)
    x = _sorted_rows(input, tokens, order.offsets, up_gate_proj_in_scale)
    return [x, maps[0], ends, *maps[1:], order.counts, in_int64(experts)]


def ep_moe_expert_dispatch_fp8(
    input: Tensor,
    scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    token_nums_per_expert: Tensor,
    token_nums_per_expert_padded: Tensor,
    use_in_ep: bool,
    token_nums_this_rank_padded: int,
) -> list[Tensor]:
    """As `ep_moe_expert_dispatch`, with the rows' scales second, and the padded ends after the
    plain ones. Rows of padding have -1 for their expert."""
    num_experts = len(token_nums_per_expert)
    most_rows = math.prod(topk_ids.shape) + num_experts * (ROW_ALIGNMENT - 1)
    num_rows = token_nums_this_rank_padded if use_in_ep else most_rows
    order = rk.moe_sort(topk_ids, num_experts=num_experts)
    ends, padded_ends = sum_counts(token_nums_per_expert), sum_counts(token_nums_per_expert_padded)
    tokens, experts, *maps = _place(topk_ids, topk_weights, order, padded_ends, num_rows)
    codes, scales = (rk.gather_rows(as_matrix(x), tokens) for x in (input, scale))
    return [codes, scales, maps[0], ends, padded_ends, *maps[1:], order.counts, experts]


def ep_moe_expert_combine(
    ffn_out: Tensor,
    expert_scales_float: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    down_proj_bias: Tensor | None,
    norm_topk_prob: bool,
    routed_scaling_factor: float,
) -> list[Tensor]:
    """As in FastDeploy, the biases are not weighted, and the last two options are not used."""
    choices = permute_indices_per_token.T, top_k_indices, expert_scales_float
    weights, rows, ids = _weigh(*choices, are_weights_by_row=True)
    return [rk.moe_combine(ffn_out, weights, rows, residual=_sum_biases(down_proj_bias, None, ids))]


def moe_deepgemm_permute(
    x: Tensor, topk_idx: Tensor, num_experts: int, max_tokens_per_expert: int
) -> list[Tensor]:
    """Each expert's slab, the counts, and each choice's row in its slab, or -1 if that is full."""
    order = rk.moe_sort(topk_idx, num_experts=num_experts, capacity=max_tokens_per_expert)
    places = indices(x, *topk_idx.shape, fill=-1)
    sorting = dict(
        topk_ids=topk_idx, rows=order.rows, offsets=order.offsets, ends=order.offsets[1:]
    )
    launch("place_choices", sorting, blocks_for(math.prod(places.shape)), places=places)
    slabs = rk.gather_rows(x, order.tokens).reshape(
        [num_experts, max_tokens_per_expert, x.shape[1]]
    )
    return [slabs, order.counts, places]


def moe_deepgemm_depermute(
    ffn_out: Tensor, permute_indices_per_token: Tensor, topk_idx: Tensor, topk_weights: Tensor
) -> list[Tensor]:
    choices = permute_indices_per_token, topk_idx, topk_weights
    weights, rows, _ = _weigh(*choices, capacity=ffn_out.shape[1])
    return [rk.moe_combine(as_matrix(ffn_out), weights, rows)]


def _sorted_rows(x: Tensor, tokens: Tensor, offsets: Tensor, in_scale: Tensor | None) -> Tensor:
    """With a scale, `round(127 * in_scale[expert] * x)`."""
    if in_scale is None:
        return rk.gather_rows(as_matrix(x), tokens)
    scale = in_float32(in_scale, 1 / 127)
    return rk.quantize(as_matrix(x), rk.INT8_ROW, scale=scale, offsets=offsets, rows=tokens).values


def _place(
    topk_ids: Tensor, topk_weights: Tensor, order: Any, ends: Tensor, num_rows: int
) -> tuple[Tensor, ...]:
    tokens, experts, rows, offsets = len(topk_ids), len(ends), order.rows, order.offsets
    row_tokens, row_experts = (indices(ends, num_rows, fill=-1) for _ in range(2))
    rows_by_expert = indices(ends, experts, tokens, fill=-1)
    experts_by_token = indices(ends, tokens, experts, fill=-1)
    row_weights = ends.new_zeros([num_rows], dtype="float32")
    launch("place_choices", locals(), blocks_for(math.prod(topk_ids.shape)))
    return row_tokens, row_experts, rows_by_expert, row_weights, experts_by_token


def _weigh(
    places: Tensor,
    ids: Tensor,
    given_weights: Tensor,
    *,
    capacity: int = 0,
    are_weights_by_row: bool = False,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, ...]:
    if places.shape != ids.shape or not (are_weights_by_row or given_weights.shape == ids.shape):
        raise ValueError(f"the rows or the weights do not go with ids of shape {list(ids.shape)}")
    rows, experts = indices(ids, *ids.shape), indices(ids, *ids.shape)
    weights = ids.new_empty(ids.shape, dtype="float32")
    launch("weigh_choices", locals(), blocks_for(len(ids)))
    return weights, rows, experts


def _sum_biases(bias: Tensor | None, weights: Tensor | None, ids: Tensor) -> Tensor | None:
    if bias is None:
        return None
    out = bias.new_empty([len(ids), bias.shape[-1]], dtype="float32")
    return rk.moe_combine(as_matrix(bias), weights, ids, out=out)
