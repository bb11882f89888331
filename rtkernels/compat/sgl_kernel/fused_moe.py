"""A whole layer of experts with Marlin's weights."""

from typing import Any

from torch import Tensor

import rtkernels as rk
from rtkernels.compat._library import opaque
from rtkernels.compat.sgl_kernel._marlin_layout import integer_weight


def fused_marlin_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    g_idx1: Tensor | None = None,
    g_idx2: Tensor | None = None,
    sort_indices1: Tensor | None = None,
    sort_indices2: Tensor | None = None,
    w1_zeros: Tensor | None = None,
    w2_zeros: Tensor | None = None,
    workspace: Tensor | None = None,
    num_bits: int = 8,
    is_k_full: bool = True,
    inplace: bool = False,
) -> Tensor:
    """`rk.fused_moe` with each expert's weights as for `gptq_marlin_gemm`.

    `topk_ids` count the experts here, and any other id adds nothing. As in sgl-kernel,
    `expert_map` does not translate them.
    """
    first = w1, w1_scale, w1_zeros, g_idx1, sort_indices1
    second = w2, w2_scale, w2_zeros, g_idx2, sort_indices2
    out = hidden_states if inplace else None
    return _marlin_moe(hidden_states, [*first], [*second], num_bits, topk_weights, topk_ids, out)


@opaque
def _marlin_moe(
    x: Tensor,
    first: list[Tensor | None],
    second: list[Tensor | None],
    bits: int,
    weights: Tensor,
    ids: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    parts: list[Any] = [first, second]
    gate_up, down = (integer_weight(words, bits, *rest) for words, *rest in parts)
    return rk.fused_moe(x, gate_up, down, weights, ids, out=out)
