"""Our entries in transformers' attention and mask interfaces.

A mask comes in one of three forms. None means causal, within the layer's window. `[batch, keys]`
means the same with padding. `[batch, heads, queries, keys]` says all by itself.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

import rtkernels as rk

NAME = "rtkernels"


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)


def make_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: torch.Tensor | int,
    kv_offset: int,
    attention_mask: torch.Tensor | None,
    allow_is_causal_skip: bool = False,
    **rest: Any,
) -> torch.Tensor | None:
    """`allow_is_causal_skip` says that nothing but padding and a window limits the causal mask."""
    padding, end = attention_mask, kv_offset + kv_length
    ends_at_last_key = not isinstance(q_offset, torch.Tensor) and q_offset + q_length == end
    if allow_is_causal_skip and ends_at_last_key and (padding is None or padding.shape[1] == end):
        return None if padding is None or (_may_synchronize(padding) and padding.all()) else padding
    return sdpa_mask(
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        attention_mask=padding,
        allow_is_causal_skip=False,
        **rest | {"allow_is_bidirectional_skip": False},
    )


def _may_synchronize(tensor: torch.Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    dropout: float,
    scaling: float,
    sliding_window: int | None,
    softcap: float | None,
    s_aux: torch.Tensor | None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[batch, heads, tokens, head_dim]` and gives `[batch, tokens, heads, head_dim]`."""
    if dropout:
        raise ValueError(f"attention dropout is {dropout}; expected 0, so call model.eval()")
    mask = attention_mask
    causal = mask is None or mask.ndim == 2
    if mask is not None and causal:
        mask = mask[:, None, None, -key.shape[2] :].expand(-1, -1, query.shape[2], -1)
    out = rk.attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=causal,
        scale=scaling,
        window=(sliding_window - 1, 0) if causal and sliding_window else None,
        softcap=softcap,
        sinks=None if s_aux is None else s_aux.float(),
        mask=mask,
    )
    return out, None
