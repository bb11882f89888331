"""DeepSeek V4's `compress_kv`, with our kernel for the pooling.

transformers still lays out the groups of tokens, since its cache keeps them for a roll-back.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

import rtkernels as rk
from rtkernels.transformers._probe import normal, same
from rtkernels.transformers._replacement import HALVES, Context

MAX_RATIO, MAX_WIDTH = 1024, 8192


def counts_of(lengths: list[int], total: int) -> torch.Tensor:
    """transformers' compression mask, for left padding: how many tokens precede each place."""
    return (torch.arange(-total, 1) + torch.tensor(lengths)[:, None]).clamp_min(0)


def pool(kv: Any, gate: Any = None, bias: Any = None, has_previous: Any = None) -> torch.Tensor:
    """From `[batch, groups, rows, width]` to an entry for each group.

    With `has_previous`, `[batch, groups]`, the first half of the rows are the previous group's.
    Anything but 16 bits, such as a probe's values, gets the formula.
    """
    batch, groups, rows, width = kv.shape
    spans = 1 if has_previous is None else 2
    ratio = rows // spans
    if kv.dtype not in HALVES or ratio > MAX_RATIO or width > MAX_WIDTH:
        return _formula(kv, gate, bias, has_previous)
    table = torch.arange(batch * groups * spans, device=kv.device).view(batch * groups, spans)
    requests = table[:, 0] // spans
    if has_previous is not None:
        table[:, 0].masked_fill_(~has_previous.flatten(), -1)
    entries, _ = rk.compress_kv(
        kv.reshape(-1, ratio, width),
        None if gate is None else gate.reshape(-1, ratio, width),
        *(table, requests, torch.full_like(requests, rows - 1)),
        compress_ratio=ratio,
        bias=bias,
        overlap=spans == 2,
    )
    return entries.view(batch, groups, -1)


def _formula(kv: Any, gate: Any, bias: Any, has_previous: Any) -> torch.Tensor:
    if gate is None:
        return kv.mean(2)
    ratio, half = len(bias), kv.shape[-1] // 2
    gate = gate + bias.repeat(kv.shape[2] // ratio, 1)
    if has_previous is not None:
        gate[:, :, :ratio].masked_fill_(~has_previous[..., None, None], -torch.inf)
        kv, gate = (
            torch.cat([x[:, :, :ratio, :half], x[:, :, ratio:, half:]], 2) for x in (kv, gate)
        )
    return (kv * gate.softmax(2)).sum(2).to(kv.dtype)


def compress(
    prepare: Callable[..., Any],
    kv: torch.Tensor,
    gate: torch.Tensor,
    position_bias: torch.Tensor,
    attention_mask: torch.Tensor,
    tail: torch.Tensor | None = None,
    overlap_groups: int = 0,
    **kwargs: Any,
) -> tuple[torch.Tensor, ...]:
    """The entries, their positions, the tail and the groups. `prepare` is the family's own."""
    ratio, tokens = len(position_bias), kv.shape[1]
    options = dict(kwargs, group_size=ratio, overlap_groups=overlap_groups, tail=tail)
    groups, tail = prepare(torch.cat([kv, gate], -1), attention_mask, **options)
    first = attention_mask[:, -tokens - 1, None] // ratio
    positions = (first + torch.arange(groups.shape[1], device=kv.device)) * ratio
    kv, gate = groups.chunk(2, -1)
    entries = pool(kv, gate, position_bias, positions > 0 if overlap_groups else None)
    return entries, positions, tail, groups


def recognise(function: Any, context: Context) -> Callable[..., Any] | None:
    """Gives the function that lays out its groups."""
    prepare = inspect.unwrap(function).__globals__["prepare_compression_groups"]
    for overlap_groups in 0, 1:
        bias, tail = normal(3, 8), None
        for end, tokens in (8, 8), (13, 5):
            kv, gate = normal(2, 2, tokens, 8)
            arguments = kv, gate, bias, counts_of([end, end - 4], end)
            options: Any = dict(tail=tail, overlap_groups=overlap_groups)
            found = function(*arguments, **options)
            if not all(map(same, found, compress(prepare, *arguments, **options))):
                return None
            _, _, tail, _ = found
    return prepare


def run(own: Callable[..., Any], prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_ours = args and args[0].dtype in HALVES and kwargs.get("overlap_groups", 0) in (0, 1)
    return compress(prepare, *args, **kwargs) if is_ours else own(*args, **kwargs)
