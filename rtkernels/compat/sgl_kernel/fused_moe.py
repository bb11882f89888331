"""A whole layer of experts with Marlin's weights."""

from typing import Any

from torch import Tensor

import rtkernels as rk
from rtkernels.compat.sgl_kernel._marlin_layout import integer_weight
from rtkernels.compat.sgl_kernel._packed import given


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
    gate_up, down = (
        integer_weight(words, num_bits, scales, given(zeros), None if is_k_full else given(g_idx))
        for words, scales, zeros, g_idx in [
            (w1, w1_scale, w1_zeros, g_idx1),
            (w2, w2_scale, w2_zeros, g_idx2),
        ]
    )
    out = hidden_states if inplace else None
    if given(sort_indices1) is None and given(sort_indices2) is None:
        return rk.fused_moe(hidden_states, gate_up, down, topk_weights, topk_ids, out=out)

    order = rk.moe_sort(topk_ids, num_experts=len(w1))

    def product(x: Tensor, weights: Any, columns: Tensor | None, **options: Any) -> Tensor:
        if given(columns) is not None:
            x = x.gather(1, rk.gather_rows(columns, order.block_experts).long())
        return rk.grouped_linear(x, weights, order.offsets, **options)

    x = rk.gather_rows(hidden_states, order.tokens)
    inner = product(x, gate_up, sort_indices1, activation="silu", gated=True)
    return rk.moe_combine(product(inner, down, sort_indices2), topk_weights, order.rows, out=out)
