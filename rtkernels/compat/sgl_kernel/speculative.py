"""EAGLE's trees of draft tokens. `retrive_index` numbers the nodes of all trees in one sequence."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._layouts import relocated

MASK_FORMATS = {0: "ragged", 1: "bool", 2: "packed"}
LEAST_THRESHOLD = 1e-9


def build_tree_kernel_efficient(
    parent_list: Tensor,
    selected_index: Tensor,
    verified_seq_len: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    topk: int,
    depth: int,
    draft_token_num: int,
    tree_mask_mode: int,
) -> None:
    """`rk.build_draft_tree`.

    In `tree_mask_mode` 0 a row of the mask starts with the prefix, which is left as it is. In 1 it
    has only the nodes, and in 2 their bits, in 1, 2 or 4 bytes.
    """
    if tree_mask_mode not in MASK_FORMATS:
        raise ValueError(f"tree_mask_mode is {tree_mask_mode!r}; expected 0, 1 or 2")
    mask_format, tokens = MASK_FORMATS[tree_mask_mode], len(parent_list) * draft_token_num
    mask, width = tree_mask.view(-1), draft_token_num
    if mask_format == "packed":
        mask, width = mask.view(torch.uint8), 1 if width <= 8 else 2 if width <= 16 else 4
    if mask_format != "ragged":
        mask = mask[: tokens * width].view(tokens, width)
    rk.build_draft_tree(
        parent_list.long(),
        verified_seq_len,
        selected=selected_index,
        top_k=topk,
        mask_format=mask_format,
        out=(mask, positions.view(-1)[:tokens], retrive_next_token, retrive_next_sibling),
    )
    retrive_index.view(-1).copy_(torch.arange(tokens, device=retrive_index.device))


def verify_tree_greedy(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    """`rk.verify_draft_tree` against the target's tokens.

    `accept_index` gets the path's nodes from the root on, and `predicts` the token after each of
    them. Their other entries are left alone.
    """
    tree = candidates, retrive_next_token, retrive_next_sibling, target_predict
    _verify(predicts, accept_index, accept_token_num, retrive_index, *tree)


def tree_speculative_sampling_target_only(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    uniform_samples: Tensor,
    uniform_samples_for_final_sampling: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    deterministic: bool = True,
) -> None:
    """`verify_tree_greedy` against probabilities. `draft_probs` is scratch that is not needed."""
    _verify(
        *(predicts, accept_index, accept_token_num, retrive_index),
        *(candidates, retrive_next_token, retrive_next_sibling, target_probs),
        uniforms=(uniform_samples, uniform_samples_for_final_sampling),
        threshold_single=threshold_single,
        threshold_sum=max(threshold_acc, LEAST_THRESHOLD),
    )


def _verify(
    predicts: Tensor, paths: Tensor, counts: Tensor, numbers: Tensor, *tree: Tensor, **options: Any
) -> None:
    tokens, accepted, path = rk.verify_draft_tree(*tree, max_depth=paths.shape[1] - 1, **options)
    is_past_end = path < 0
    nodes = numbers.gather(1, path.clamp(min=0).long()).masked_fill_(is_past_end, -1)
    rk.scatter_rows(tokens.view(-1, 1), nodes.view(-1), predicts.view(-1, 1))
    paths.copy_(paths.where(is_past_end, nodes))
    counts.copy_(accepted)


def segment_packbits(
    x: Tensor, input_indptr: Tensor, output_indptr: Tensor, y: Tensor, batch_size: int
) -> None:
    """`rk.pack_bits`, lowest bit first, with each segment's bytes at `output_indptr` in `y`."""
    packed, starts = rk.pack_bits(x, indptr=input_indptr[: batch_size + 1])
    if batch_size:
        places = relocated(len(packed), starts[:-1], starts[1:], output_indptr[:batch_size])
        rk.scatter_rows(packed[:, None], places, y[:, None])
