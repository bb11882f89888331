"""DeepSeek-V3's router."""

from torch import Tensor

import rtkernels as rk


def fused_topk_deepseek(
    scores: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    topk_values: Tensor,
    topk_indices: Tensor,
    launch_with_pdl: bool = True,
    routing_replay_out: Tensor | None = None,
    *,
    backend: str = "default",
) -> None:
    """`rk.moe_route` into the given tensors. The ids also go to the start of the last."""
    weights, ids = rk.moe_route(
        scores,
        top_k=topk,
        scoring="sigmoid",
        bias=bias,
        num_groups=n_group,
        top_groups=topk_group,
        scale=routed_scaling_factor,
        out=(topk_values.float(), topk_indices),
    )
    if weights.dtype != topk_values.dtype:
        topk_values.copy_(weights)
    if routing_replay_out is not None:
        routing_replay_out[: ids.shape[0]] = ids
