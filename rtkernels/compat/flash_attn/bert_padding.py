"""Between padded batches and packed tokens. As in flash-attn, these are torch's own indexing."""

import torch
from torch import Tensor

from rtkernels.compat._tensors import offsets_of


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """So many rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """`unpad_input` undone, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that either mask marks, their places, `cu_seqlens` and the longest length.

    Last come the lengths by `attention_mask` alone.
    """
    mask = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_unpad(hidden_states, mask, mask.sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` for rows of several sequences, whose lengths start the mask's row."""
    lengths = attention_mask_in_length
    mask = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpad(hidden_states, mask, lengths[lengths != 0])


def _unpad(x: Tensor, mask: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = mask.flatten().nonzero()[:, 0]
    longest = int(lengths.max())
    return index_first_axis(x.flatten(0, 1), indices), indices, offsets_of(lengths).int(), longest
