"""The steps of a layer of experts around its products: routing, sorting and combining."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.xllm._operands import one_of, per_token, run_of


def moe_active_topk(
    *,
    input: Tensor,
    finished: Tensor | None = None,
    topk: int,
    num_expert_group: int = 1,
    topk_group: int = 1,
    normalize: bool = False,
    mask: Tensor | None = None,
    normed_by: str = "topk_logit",
    scoring_func: str = "softmax",
    route_scale: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Weights and ids. `mask` multiplies the scores, and a finished token's ids name no expert."""
    scoring, bias = (
        one_of("scoring_func", scoring_func, "softmax", "sigmoid"),
        e_score_correction_bias,
    )
    over_all = one_of("normed_by", normed_by, "topk_logit", f"{scoring}_logit") != "topk_logit"
    over_all &= normalize
    if over_all and bias is not None:
        refuse("xllm.moe_active_topk", "a bias, if normed by all scores", "norm by topk_logit")
    options: dict[str, Any] = dict(top_k=topk, bias=bias, scale=route_scale)
    if num_expert_group > 1:
        by = "top2" if scoring == "sigmoid" and bias is not None else "max"
        options.update(num_groups=num_expert_group, top_groups=topk_group, group_score=by)
    x = input.flatten(0, -2)
    if mask is not None or over_all:
        x = rk.softmax(x) if scoring == "softmax" else rk.activation(x.float(), activation=scoring)
        scoring = "none"
    if mask is not None:
        rows = x.view(-1, mask.numel())
        rk.scaled_add(rows, rows, x_scale=mask.flatten(), y_scale=0.0, out=rows)
    if over_all:
        rk.filter_probs(x, out=x)  # which only makes their sum 1
    weights, ids = rk.moe_route(
        x, scoring=scoring, renormalize=normalize and not over_all, **options
    )
    shape = *input.shape[:-1], topk
    weights, ids = weights.view(shape), ids.view(shape)
    if finished is not None:
        ids = ids.masked_fill(finished[..., None], input.shape[-1])
    return weights, ids


def moe_gen_idx(*, expert_id: Tensor, expert_num: int) -> list[Tensor]:
    """Each sorted row's token, each choice's row, and the experts' counts and first rows."""
    order = rk.moe_sort(expert_id, num_experts=expert_num)
    return [order.tokens, order.rows.flatten(), order.counts, order.offsets]


def moe_expand_input(
    *,
    input: Tensor,
    gather_index: Tensor,
    cusum_token_count: Tensor | None = None,
    start_expert_id: int = 0,
    expert_size: int = 0,
    combine_idx: Tensor | None = None,
    topk: int = 0,
) -> Tensor:
    """`input[gather_index]`. With `cusum_token_count`, some experts' rows and then zeros."""
    if cusum_token_count is not None:
        first, end = _rows_of(cusum_token_count, start_expert_id, expert_size)
        gather_index = run_of(gather_index, first, end - first)
    return rk.gather_rows(input, gather_index)


def moe_combine_result(
    *,
    input: Tensor,
    reduce_weight: Tensor | None = None,
    gather_ids: Tensor,
    probes: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
    residual: Tensor | None = None,
    cusum_token_count: Tensor | None = None,
    start_expert_id: int = 0,
    expert_size: int = 0,
    bias: Tensor | None = None,
) -> Tensor:
    """Each token's weighted sum. `input` has the rows that `moe_expand_input` gave."""
    if padded_mode or bias is not None:
        refuse("xllm.moe_combine_result", "padded_mode or bias", "use rk.moe_combine")
    weights = reduce_weight if probes is None else probes
    if weights is None:
        raise ValueError("reduce_weight is None; expected it, or probes")
    rows = gather_ids.view(weights.shape)
    if cusum_token_count is not None:
        first, end = _rows_of(cusum_token_count, start_expert_id, expert_size)
        rows = (rows - first).masked_fill(rows >= end, -1)
    return rk.moe_combine(input, weights, rows, residual=residual)


def _rows_of(offsets: Tensor, first_expert: int, experts: int) -> tuple[Tensor, Tensor]:
    return offsets[first_expert], offsets[first_expert + experts]


def moe_init_routing_v2(
    *,
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = 0,
    expert_num: int,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = True,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The sorted rows, each choice's row or -1, the experts' counts, and the rows' scales.

    The counts are running sums for an `expert_tokens_num_type` of 0. A `quant_mode` of 1 gives int8
    rows, and -1 no scales.
    """
    if scale is not None or offset is not None or drop_pad_mode or row_idx_type:
        refuse(
            "xllm.moe_init_routing_v2",
            "scale, offset, drop_pad_mode or row_idx_type",
            "leave them out, as xLLM does not pass them on",
        )
    if quant_mode not in (-1, 1) or expert_tokens_num_type not in (0, 1):
        refuse("xllm.moe_init_routing_v2", "static scales, or counts in pairs", "use rk.moe_sort")
    first, end = active_expert_range or (0, expert_num)
    order = rk.moe_sort(expert_idx, num_experts=end - first, expert_offset=first)
    tokens = order.tokens[:active_num] if active_num > 0 else order.tokens
    rows = order.rows.flatten()
    counts = (order.counts if expert_tokens_num_type else order.offsets[1:]).long()
    if quant_mode < 0:
        return rk.gather_rows(x, tokens), rows, counts, None
    codes = per_token(x, torch.int8, rows=tokens)
    return codes.values, rows, counts, codes.scales.flatten()


def gather_split(
    *,
    input: Tensor,
    gather_index: Tensor,
    valid_token_num: Tensor,
    output_head: Tensor,
    output_tail: Tensor | None = None,
) -> None:
    """The first and the next columns of `input[gather_index[:valid_token_num]]`, and then zeros."""
    rows, column = run_of(gather_index, 0, valid_token_num)[: len(output_head)], 0
    for out in (output_head, output_tail):
        if out is not None and out.numel():
            rk.gather_rows(input.narrow(1, column, out.shape[1]), rows, out=out[: len(rows)])
            column += out.shape[1]
