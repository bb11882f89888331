"""Attention over the few keys that an indexer or a mask selects, with each query as a request."""

from typing import Any

import torch
from torch.nn import Module

import rtkernels as rk
from rtkernels.transformers._masks import may_synchronize
from rtkernels.transformers._replacement import Replacement


class Selector(Replacement):
    """An indexer of ours. The attention beside it reads only the keys that it lists."""


def has_selector(attention: Module) -> bool:
    return isinstance(getattr(attention, "indexer", None), Selector)


def as_mask(lists: torch.Tensor, keys: int) -> torch.Tensor:
    """True for the keys that are listed. Other numbers, such as -1, stand for none."""
    columns = torch.where((lists >= 0) & (lists < keys), lists, keys).long()
    chosen = lists.new_zeros((*lists.shape[:-1], keys + 1), dtype=torch.bool)
    return chosen.scatter(-1, columns, True)[..., :keys]


def visible_keys(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of a mask, the keys that it does not hide, and how many they are."""
    is_visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    ranks = is_visible.cumsum(-1, dtype=torch.int32)
    counts, width = ranks[..., -1], mask.shape[-1]
    if mask.shape[-2] > 1 and may_synchronize(mask):
        width = max(int(counts.max()), 1)
    wanted = torch.arange(1, width + 1, dtype=torch.int32, device=mask.device)
    lists = torch.searchsorted(ranks, wanted.repeat(*counts.shape, 1), out_int32=True)
    return lists, counts


def attend_to(
    query: Any, key: Any, value: Any, lists: Any, counts: Any = None, *, mask: Any, **options: Any
) -> torch.Tensor:
    """`lists` is `[batch, 1 or kv_heads, tokens, width]`, and so are `mask` and `counts` before
    their last axis. The result is `[batch, tokens, heads, head_dim]`."""
    (batch, heads, tokens, _), (_, kv_heads, keys, _) = query.shape, key.shape

    def by_request(x: torch.Tensor) -> torch.Tensor:
        return x.expand(batch, kv_heads, tokens, -1).transpose(1, 2).flatten(0, 2)

    if mask is not None:
        mask = mask.expand(*lists.shape[:-1], -1).gather(-1, lists.clamp(0, keys - 1).long())
        mask = by_request(mask)
    starts = torch.arange(batch * kv_heads, dtype=torch.int32, device=key.device) * keys
    table = torch.where((lists >= 0) & (lists < keys), lists + starts.view(batch, -1, 1, 1), -1)
    table = by_request(table)  # of pages of one token and head
    if counts is None:
        seq_lens = table.new_full((len(table),), table.shape[1])
    else:
        seq_lens = by_request(counts[..., None])[:, 0]

    q = query.transpose(1, 2).reshape(len(table), heads // kv_heads, -1)
    k, v = (x.reshape(-1, 1, 1, x.shape[-1]) for x in (key, value))
    if key is value:
        out = rk.mla_attention(q, None, k[:, 0], table, seq_lens, mask=mask, **options)
    else:
        out = rk.paged_attention(q, k, v, table, seq_lens, mask=mask, **options)
    return out.view(batch, tokens, heads, -1)
