"""Rotary embeddings, alone and after the norms of a projection."""

from collections.abc import Sequence

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import counting, split_heads
from rtkernels.compat.xllm._operands import consecutive, rope_table

MAX_HEAD_SIZE = 1024
AXES = 3  # time, height and width
PATTERN_UNIT = 2  # a pattern counts the bytes of bfloat16 values
PATTERN_ALIGNMENT = 128


def apply_rotary(
    *,
    q: Tensor,
    k: Tensor | None = None,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    cos_sin: Tensor | None = None,
    precomputed_cos_sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_query_lens: Tensor | None = None,
    interleaved: bool = False,
    discrete: bool = False,
    dynamic_ntk: bool = False,
    max_query_len: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """`rk.rope` in place. `position_ids` has each token's position, or each request's first."""
    if dynamic_ntk:
        refuse("xllm.apply_rotary", "dynamic_ntk", "give rk.rope its table_offsets")
    table = precomputed_cos_sin
    if table is None:
        if cos is None or sin is None:
            if cos_sin is None:
                raise ValueError("there is no table; expected cos and sin, or cos_sin")
            cos, sin = cos_sin.chunk(2, -1)
        table = rope_table(cos, sin, interleaved)
    heads = _as_heads(q, table), None if k is None else _as_heads(k, table)
    tokens = len(heads[0])
    if position_ids is not None and (discrete or position_ids.numel() == tokens):
        positions = position_ids.flatten()
    elif q.ndim != 4 and cu_query_lens is not None:
        ends = cu_query_lens.diff() + (0 if position_ids is None else position_ids)
        _, positions = rk.token_positions(ends, cu_seqlens_q=cu_query_lens, num_tokens=tokens)
    else:
        batch, length = q.shape[:2] if q.ndim == 4 else (1, tokens)
        firsts = q.new_zeros(batch, dtype=torch.int32) if position_ids is None else position_ids
        positions = consecutive(firsts, length)
    rk.rope(*heads, positions, cos_sin=table, interleaved=interleaved, out=heads)
    return q, k


def _as_heads(x: Tensor, table: Tensor) -> Tensor:
    if x.ndim == 2:
        return split_heads(x, table.shape[-1])
    return x.view(x.shape[:-2].numel(), *x.shape[-2:])


def partial_rotary_embedding(
    *,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    rotary_dim: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> tuple[Tensor, Tensor]:
    """New tensors, in which the first `rotary_dim` channels of each head are rotated."""
    if cos_sin_cache.shape[-1] != rotary_dim:
        raise ValueError(f"rotary_dim is {rotary_dim}; expected the width of cos_sin_cache")
    heads = split_heads(query, head_size), split_heads(key, head_size)
    q, k = rk.rope(*heads, positions, cos_sin=cos_sin_cache, interleaved=not is_neox_style)
    return q.view(query.shape), k.view(key.shape)


def split_qkv_rmsnorm_mrope(
    *,
    qkvg: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin: Tensor,
    gather_pattern: Tensor,
    eps: float,
    num_q_heads: int,
    num_kv_heads: int,
    head_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q, k, v and the gate, from rows of `[q | gate | k | v]` and a token's angles on each axis."""
    widths = [num_q_heads, num_q_heads, num_kv_heads, num_kv_heads]
    q, gate, k, v = split_heads(qkvg, head_size).split(widths, 1)
    columns = gather_pattern.view(torch.int32)[: cos_sin.shape[1] // AXES] // PATTERN_UNIT
    q, k, v = rk.qk_norm_rope(
        (q, k, v),
        counting(len(q), q.device),
        q_weight=q_weight,
        k_weight=k_weight,
        eps=eps,
        cos_sin=cos_sin.index_select(1, columns),
    )
    return q, k, v, gate.contiguous()


def has_split_qkv_rmsnorm_mrope_specialization(
    num_q_heads: int, num_kv_heads: int, head_size: int
) -> bool:
    """A kernel is compiled for any numbers of heads."""
    return head_size <= MAX_HEAD_SIZE


def build_split_qkv_rmsnorm_mrope_gather_pattern(
    rope_dim: int, mrope_section: Sequence[int], is_interleaved: bool, device: torch.device | str
) -> Tensor:
    """Where each cosine and sine lies in a token's row of `cos_sin`."""
    pairs, (time, height, _) = rope_dim // 2, mrope_section

    def axis_of(pair: int) -> int:
        if not is_interleaved:
            return (pair >= time) + (pair >= time + height)
        turn, axis = divmod(pair, AXES)
        return axis if turn < mrope_section[axis] else 0

    offsets = [(axis_of(i % pairs) * rope_dim + i) * PATTERN_UNIT for i in range(rope_dim)]
    length = AXES * rope_dim + -AXES * rope_dim % PATTERN_ALIGNMENT
    padded = offsets + [0] * (length - rope_dim)
    return torch.tensor(padded, dtype=torch.int32, device=device).view(torch.uint32)
