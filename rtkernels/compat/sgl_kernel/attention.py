"""Decoding for MLA and lightning attention, and merging partial results."""

import math

import torch
from torch import Tensor

import rtkernels as rk


def lightning_attention_decode(
    q: Tensor, k: Tensor, v: Tensor, past_kv: Tensor, slope: Tensor, output: Tensor, new_kv: Tensor
) -> None:
    """`rk.linear_attention` for one token each, in `[batch, heads, 1, dim]`."""
    q, k, v, output = (x.squeeze(2) for x in (q, k, v, output))
    rk.linear_attention(q, k, v, slope.flatten(), past_kv, scale=1.0, new_states=new_kv, out=output)


def merge_state(
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    v_merged: Tensor | None = None,
    s_merged: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`rk.merge_states` with log-sum-exps in base 2."""
    return _merge([v_a, v_b], [s_a, s_b], v_merged, s_merged, 2)


def merge_state_v2(
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    v_merged: Tensor | None = None,
    s_merged: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`rk.merge_states` with natural log-sum-exps. One of +inf also marks an empty part."""
    return _merge([v_a, v_b], [s_a, s_b], v_merged, s_merged, math.e)


def _merge(
    outs: list[Tensor], lses: list[Tensor], out: Tensor | None, lse: Tensor | None, base: float
) -> tuple[Tensor, Tensor]:
    out = outs[0].new_empty(outs[0].shape) if out is None else out
    lse = out.new_empty(lses[0].shape, dtype=torch.float32) if lse is None else lse
    return rk.merge_states(outs, [x.float() for x in lses], lse_base=base, out=(out, lse))


def cutlass_mla_decode(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    workspace: Tensor,
    sm_scale: float,
    num_kv_splits: int = 1,
) -> Tensor:
    """`rk.mla_attention`, which chooses its own splits."""
    return rk.mla_attention(q_nope, q_pe, kv_c_and_k_pe_cache, page_table, seq_lens, scale=sm_scale)


def cutlass_mla_get_workspace_size(
    max_seq_len: int, num_batches: int, sm_count: int = 0, num_kv_splits: int = 1
) -> int:
    """0, since `cutlass_mla_decode` never touches its workspace."""
    return 0
