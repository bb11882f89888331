"""`rk.causal_conv1d` in place, with the channels before the tokens in `x` and in the states."""

import torch
from torch import Tensor

import rtkernels as rk


def causal_conv1d_fwd(
    x: Tensor,
    weight: Tensor,
    bias_: Tensor | None,
    conv_states: Tensor | None,
    query_start_loc: Tensor | None,
    cache_indices: Tensor | None,
    has_initial_state: Tensor | None,
    silu_activation: bool,
    pad_slot_id: int,
) -> None:
    """For `[batch, channels, tokens]`, or with `query_start_loc` for `[channels, tokens]`."""
    rk.causal_conv1d(
        x,
        weight,
        conv_states,
        _slots(cache_indices, pad_slot_id),
        bias=bias_,
        activation="silu" if silu_activation else None,
        cu_seqlens=query_start_loc,
        has_initial_state=False if has_initial_state is None else has_initial_state,
        channels_first=True,
        out=x,
    )


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias_: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    pad_slot_id: int,
) -> None:
    """For `[batch, channels, steps]`. With `cache_seqlens`, each state is a ring."""
    x = torch.atleast_3d(x)
    rk.causal_conv1d(
        x,
        weight,
        conv_state,
        _slots(conv_state_indices, pad_slot_id),
        bias=bias_,
        activation="silu" if silu_activation else None,
        ring_positions=cache_seqlens,
        channels_first=True,
        out=x,
    )


def _slots(indices: Tensor | None, pad_slot_id: int) -> Tensor | None:
    if indices is None or pad_slot_id < 0:
        return indices
    return indices.masked_fill(indices == pad_slot_id, -1)
