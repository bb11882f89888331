"""The steps of a Gated DeltaNet layer."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import counting, multiply

LEAST_THRESHOLD = 15  # from here on, softplus(x) is x in float32


def fused_qkvzba_split_reshape_cat(
    *,
    mixed_qkvz: Tensor,
    mixed_ba: Tensor,
    num_heads_qk: int,
    num_heads_v: int,
    head_qk: int,
    head_v: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`rk.split_gated_projection`, which reads the values' sizes from the shapes."""
    return rk.split_gated_projection(mixed_qkvz, mixed_ba, key_heads=num_heads_qk, key_dim=head_qk)


def causal_conv1d_update(
    *,
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    activation: bool = True,
    bias: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    pad_slot_id: int = -1,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    validate_data: bool = False,
) -> Tensor:
    """For `[batch, channels]`, `[batch, channels, steps]`, or packed `[tokens, channels]`.

    States are `[slots, width - 1, channels]`. Where a request has a row of slots, it starts from
    the one in column `initial_state_idx` and ends in `block_idx_last_scheduled_token`.
    """
    slots, sources = conv_state_indices, None
    if slots is not None and pad_slot_id >= 0:
        slots = slots.masked_fill(slots == pad_slot_id, -1)
    if slots is not None and slots.ndim == 2:
        sources = _column(slots, initial_state_idx)
        slots = _column(slots, block_idx_last_scheduled_token).masked_fill(sources < 0, -1)
    is_packed = query_start_loc is not None
    y, _ = rk.causal_conv1d(
        x if is_packed else torch.atleast_3d(x).mT,
        weight,
        conv_state[:, : weight.shape[1] - 1],
        slots,
        bias=bias,
        activation="silu" if activation else None,
        cu_seqlens=query_start_loc,
        initial_state_indices=sources,
    )
    return y if is_packed else y.mT.reshape(x.shape)


def _column(table: Tensor, columns: Tensor | None) -> Tensor:
    if columns is None:
        return table[:, 0].contiguous()
    return table[counting(len(table), table.device), columns]


def fused_gdn_gating(
    *,
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
) -> tuple[Tensor, Tensor]:
    """`g` and `beta`, each `[1, tokens, heads]`. The arguments of those names are softplus's."""
    if threshold < LEAST_THRESHOLD:
        refuse("xllm.fused_gdn_gating", "a threshold below 15", "leave it 20")
    if beta != 1:
        a, dt_bias = multiply(a.float(), beta), multiply(dt_bias.float(), beta)
    g, strength = rk.gated_delta_gates(a, b, A_log, dt_bias)
    return (g if beta == 1 else multiply(g, 1 / beta))[None], strength[None]


def chunk_gated_delta_rule(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The outputs, and new float32 states of `[requests, heads, key_dim, value_dim]`.

    `cu_seqlens` packs the requests into a batch of one. In a larger batch each has a row, which is
    padded beyond its length.
    """
    if head_first:
        q, k, v, g, beta = (x.transpose(1, 2).contiguous() for x in (q, k, v, g, beta))
    starts = _starts(q, cu_seqlens)
    states = _zero_states(q, v, starts)
    if initial_state is not None:
        states.copy_(initial_state)
    slots = None
    if cu_seqlens is not None and len(q) > 1:
        starts, slots = _between_padding(_starts(q, None), cu_seqlens.diff())
    options = dict(cu_seqlens=starts, normalize_qk=use_qk_l2norm_in_kernel, scale=scale)
    y = _delta_rule((q, k, v, g, beta), states, slots, **options)
    return y.transpose(1, 2) if head_first else y, states if output_final_state else None


def _between_padding(rows: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Starts and slots, in which the rest of each row is a request without a slot."""
    if len(rows) != len(lengths) + 1:
        raise ValueError(f"cu_seqlens has {len(lengths)} requests; expected one for each row of q")
    starts, slots = rows.repeat_interleave(2)[:-1], rows.new_full([2 * len(lengths)], -1)
    starts[1::2] += lengths
    slots[::2] = counting(len(lengths), rows.device)
    return starts, slots


def fused_recurrent_gated_delta_rule(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """The outputs, and the updated pool or else each request's last state.

    Slots of `[requests, kept]` take the state after each token, and a request starts from that of
    its last accepted one.
    """
    starts, states, slots = _starts(q, cu_seqlens), initial_state, ssm_state_indices
    columns = None if num_accepted_tokens is None else num_accepted_tokens - 1
    if states is None:
        states, slots, columns = _zero_states(q, v, starts), None, None
    elif not inplace_final_state:
        slots = counting(len(starts) - 1, q.device) if slots is None else slots
        firsts = _column(slots.view(len(slots), -1), columns)
        states = rk.gather_rows(states.flatten(1), firsts).unflatten(1, states.shape[1:])
        slots = columns = None
    beta = torch.ones_like(g) if beta is None else beta
    options = dict(cu_seqlens=starts, normalize_qk=use_qk_l2norm_in_kernel, scale=scale)
    return _delta_rule((q, k, v, g, beta), states, slots, num_accepted=columns, **options), states


def _starts(q: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return counting(len(q) + 1, q.device) * q.shape[1] if cu_seqlens is None else cu_seqlens


def _zero_states(q: Tensor, v: Tensor, starts: Tensor) -> Tensor:
    return q.new_zeros(len(starts) - 1, v.shape[2], q.shape[3], v.shape[3], dtype=torch.float32)


def _delta_rule(
    batches: tuple[Tensor, ...], states: Tensor, slots: Tensor | None, **options: Any
) -> Tensor:
    q, k, v, g, beta = (x.flatten(0, 1) for x in batches)
    y, _ = rk.gated_delta_rule(q, k, v, g, beta, states, slots, **options)
    return y.view(batches[2].shape)


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> Tensor:
    """For packed tokens and a pool of `[slots, heads, value_dim, key_dim]`, updated in place.

    `actual_seq_lengths` starts with the count of tokens before the first request. Each token has a
    slot for the state after it. A request starts from that of its first token, or of its last
    accepted one.
    """
    decay = beta.new_zeros(beta.shape) if g is None else g
    if gk is not None:
        decay = rk.scaled_add(gk, decay[..., None].expand(gk.shape).contiguous())
    starts, tokens = actual_seq_lengths.cumsum(0), counting(len(query), query.device)
    rows = (starts[:-1, None] + tokens).clamp(max=len(query) - 1)
    slots = ssm_state_indices[rows].masked_fill(tokens >= actual_seq_lengths[1:, None], -1)
    columns = None if num_accepted_tokens is None else num_accepted_tokens - 1
    options: dict[str, Any] = dict(cu_seqlens=starts, num_accepted=columns, scale=scale)
    y, _ = rk.gated_delta_rule(query, key, value, decay, beta, state, slots, layout="VK", **options)
    return y
