"""Our entry in transformers' mask interface.

A mask that is no more than causal, a window and padding is not computed: the attention kernel reads
its rule. To any other reader it is the additive mask of eager attention, which every model takes.
"""

import sys
from typing import Any, NamedTuple

import torch
from transformers.masking_utils import sdpa_mask

from rtkernels.transformers._lazy import Lazy


class Rule(NamedTuple):
    """Which keys a query sees. The last query aligns with the last key."""

    causal: bool
    window: tuple[int, int] | None = None
    padding: torch.Tensor | None = None  # [batch, keys], False where a key is padding
    kv_end: torch.Tensor | None = None  # [batch]: how much of a static cache is filled

    def additive(self, like: torch.Tensor, queries: int, keys: int) -> torch.Tensor:
        """`[batch or 1, 1, queries, keys]`, with the dtype and device of `like`."""
        end = keys if self.kv_end is None else self.kv_end.view(-1, 1, 1, 1)
        positions = torch.arange(-queries, 0, device=like.device).view(1, 1, -1, 1) + end
        ahead = torch.arange(keys, device=like.device) - positions
        visible = ahead <= 0 if self.causal else torch.ones_like(ahead, dtype=torch.bool)
        if self.window is not None:
            visible = visible & (ahead >= -self.window[0]) & (ahead <= self.window[1])
        if self.padding is not None:
            visible = visible & self.padding[:, None, None]
        return additive(visible, like.dtype)


def additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)


class LazyMask(Lazy):
    """Once it is computed, it has no rule."""

    rule: Rule | None
    computed: torch.Tensor | None
    is_implied: bool  # sdpa would get None in its place
    may_be_packed: bool  # causal and unpadded, so that positions that start anew mark sequences

    def compute(self) -> torch.Tensor:
        if self.rule is not None:
            self.computed = self.rule.additive(self, *self.shape[2:]).expand(self.shape)
            self.rule = None
        return self.computed


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: torch.Tensor | int = 0,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    config: Any = None,
    **rest: Any,
) -> torch.Tensor | None:
    """Either `allow_` says that nothing but padding and `local_size` limits that kind of mask."""
    causal, padding = allow_is_causal_skip, attention_mask
    covers_keys = padding is None or padding.shape[1] == kv_offset + kv_length
    if padding is not None and covers_keys and may_synchronize(padding) and padding.all():
        padding = None
    if local_size is not None and max(kv_offset + kv_length, q_length) < local_size:
        local_size = None
    is_aligned = not torch.is_tensor(q_offset) and q_offset + q_length == kv_offset + kv_length
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", 0)
    has_rule = (
        (causal or allow_is_bidirectional_skip)
        and not is_chunked
        and (causal or is_aligned or local_size is None)
        and covers_keys
    )
    is_implied = (
        has_rule
        and padding is None
        and local_size is None
        and (not causal or (is_aligned and q_length in (1, kv_length)))
        and _takes_no_mask(type(config).__module__)
    )
    if is_implied and torch.compiler.is_compiling():
        return None
    if not has_rule or torch.compiler.is_compiling():
        sizes = dict(batch_size=batch_size, q_length=q_length, kv_length=kv_length)
        offsets = dict(q_offset=q_offset, kv_offset=kv_offset)
        options = dict(attention_mask=padding, allow_is_causal_skip=False, device=device)
        mask = additive(sdpa_mask(**sizes, **offsets, **options, **rest), dtype)
        mask.may_be_packed = causal and padding is None
        return mask

    mask = LazyMask.standing_for((batch_size, 1, q_length, kv_length), dtype, device)
    mask.is_implied, mask.may_be_packed = is_implied, causal and padding is None
    kv_end = None
    if causal and not is_aligned:
        kv_end = torch.full((batch_size,), q_length - kv_offset, device=device) + q_offset
    window = local_size and ((local_size - 1, 0) if causal else (local_size, local_size))
    padding = None if padding is None else padding[:, kv_offset:].bool().contiguous()
    mask.rule = Rule(causal, window or None, padding, kv_end)
    return mask


def may_synchronize(tensor: torch.Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


@torch.compiler.assume_constant_result
def _takes_no_mask(config_module: str) -> bool:
    """Whether a family's layers say truly if they are causal, which sdpa and flash rely on."""
    family = config_module.replace(".configuration_", ".modeling_")
    flags = [
        value._supports_sdpa or value._supports_flash_attn
        for name, value in getattr(sys.modules.get(family), "__dict__", {}).items()
        if name.endswith("PreTrainedModel") and value.__module__ == family
    ]
    return bool(flags) and all(flags)
