"""Choosing experts, and counting their tokens."""

import functools

import paddle
from paddle import Tensor

import rtkernels as rk
from rtkernels.compat.fastdeploy_ops._kernels import launch
from rtkernels.compat.fastdeploy_ops._tensors import as_matrix, copy_integers, in_int64, indices

ROW_ALIGNMENT = 128  # of each expert's rows, for DeepGEMM


def moe_topk_select(
    gating_logits: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool,
) -> list[Tensor]:
    """The ids and the weights."""
    weights, ids = route(gating_logits, bias, moe_topk, renormalize=apply_norm_weight)
    return [in_int64(ids), weights]


def f_moe_redundant_topk_select(
    gating_logits: Tensor,
    expert_id_to_ep_rank_array: Tensor,
    expert_in_rank_num_list: Tensor,
    tokens_per_expert_stats_list: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool,
    redundant_ep_rank_num_plus_one: int,
) -> list[Tensor]:
    """As `moe_topk_select`, with the ids of the experts' copies, and their loads counted.

    As in FastDeploy, that takes `apply_norm_weight` and no `enable_softmax_top_k_fused`.
    """
    if enable_softmax_top_k_fused or not apply_norm_weight:
        return moe_topk_select(gating_logits, bias, moe_topk, apply_norm_weight, False)
    copies = expert_id_to_ep_rank_array.reshape([-1, redundant_ep_rank_num_plus_one])
    weights, ids, _ = rk.moe_route(
        as_matrix(gating_logits),
        top_k=moe_topk,
        bias=None if bias is None else bias.flatten(),
        replicas=copy_integers(copies, indices(copies, *copies.shape), expert_in_rank_num_list),
        loads=tokens_per_expert_stats_list,
    )
    return [in_int64(ids), weights]


def noaux_tc(
    scores: Tensor,
    scores_with_bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
) -> list[Tensor]:
    """Overwrite `scores` with the chosen experts' weights, and zeros."""
    if scores.shape != scores_with_bias.shape:
        raise ValueError(
            f"scores has shape {list(scores.shape)}; expected that of scores_with_bias"
        )
    _, ids = rk.moe_route(
        scores_with_bias, top_k=topk, scoring="none", num_groups=n_group, top_groups=topk_group
    )
    weights, _ = rk.moe_route(
        scores, top_k=topk, scoring="none", picks=ids, scale=routed_scaling_factor
    )
    return [rk.moe_combine(_one_hot_rows(scores.shape[1], scores.place), weights, ids, out=scores)]


@functools.cache
def _one_hot_rows(count: int, place: paddle.base.core.Place) -> Tensor:
    return paddle.eye(count, dtype="float32", device=place)


def route(
    logits: Tensor, bias: Tensor | None, top_k: int, renormalize: bool, scoring: str = "softmax"
) -> tuple[Tensor, Tensor]:
    bias = None if bias is None else bias.flatten()
    return rk.moe_route(
        as_matrix(logits), top_k=top_k, bias=bias, renormalize=renormalize, scoring=scoring
    )


def route_within_groups(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The best of each of `top_k` groups, weighted by a softmax within its group."""
    tokens, width = as_matrix(logits).shape
    if width % top_k:
        raise ValueError(f"moe_topk is {top_k}; with group_moe it must divide {width} experts")
    size = width // top_k
    probs = rk.softmax(logits.reshape([tokens * top_k, size]))
    places = rk.top_k(probs, 1)[1].reshape([tokens, top_k])
    ids = copy_integers(places, indices(places, tokens, top_k), step=size)
    probs = probs.reshape([tokens, width])
    return rk.moe_route(probs, top_k=top_k, scoring="none", picks=ids, renormalize=renormalize)


def sum_counts(counts: Tensor, multiple: int = 1, padded: Tensor | None = None) -> Tensor:
    """Where each expert's rows end, in int64."""
    ends = counts.new_empty([len(counts)], dtype="int64")
    launch("sum_counts", locals())
    return ends


def count_tokens_per_expert_func(topk_ids: Tensor, num_experts: int) -> Tensor:
    """`[2, experts]`: the counts, and those rounded up to 128s."""
    counts = rk.moe_sort(topk_ids, num_experts=num_experts).counts
    both = indices(counts, 2, num_experts)
    copy_integers(counts, both[0])
    sum_counts(counts, ROW_ALIGNMENT, both[1])
    return both


def get_expert_token_num(topk_ids: Tensor, num_experts: int) -> list[list[int]]:
    """On the host: the counts, the next multiples of 128 above them, and the sums of the two."""
    counts = rk.moe_sort(topk_ids, num_experts=num_experts).counts.tolist()
    padded = [count and count + ROW_ALIGNMENT - count % ROW_ALIGNMENT for count in counts]
    return [counts, padded, [sum(counts), sum(padded)]]


def tritonmoe_preprocess_func(
    topk_ids: Tensor, num_experts: int, GEMM_BLOCK_SIZE_M: int
) -> list[Tensor]:
    """The choices in blocks of one expert each, each block's expert, and the rows in use."""
    order = rk.moe_sort(topk_ids, num_experts=num_experts, block_size=GEMM_BLOCK_SIZE_M)
    rows = topk_ids.shape[0] * topk_ids.shape[1] + num_experts * (GEMM_BLOCK_SIZE_M - 1)
    blocks = rows // GEMM_BLOCK_SIZE_M
    return [order.choices[:rows], order.block_experts[:blocks], order.offsets[-1:]]
