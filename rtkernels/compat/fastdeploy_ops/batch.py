"""The batch loop: packing a step's tokens, and taking in what it sampled.

A slot's `seq_lens_encoder` is the chunk of its prompt that this step prefills, `seq_lens_decoder`
its cached tokens, and `seq_lens_this_time` its tokens in this step. The length of that last array
is the size of the batch.
"""

import paddle
from paddle import Tensor

import rtkernels as rk
from rtkernels.compat.fastdeploy_ops._kernels import launch
from rtkernels.compat.fastdeploy_ops._tensors import indices, is_on, launch_for_host

STOPS_ALL = "PREFILL_NODE_ONE_STEP_STOP"


def get_padding_offset(
    input_ids: Tensor, cum_offsets: Tensor, token_num: Tensor, seq_len: Tensor
) -> list[Tensor]:
    """The packed ids, the padding before each slot, each token's slot, and `cu_seqlens` twice."""
    return speculate_get_padding_offset(input_ids, None, cum_offsets, token_num, seq_len, None)


def speculate_get_padding_offset(
    input_ids: Tensor,
    draft_tokens: Tensor,
    cum_offsets: Tensor,
    token_num: Tensor,
    seq_len: Tensor,
    seq_lens_encoder: Tensor,
) -> list[Tensor]:
    """As `get_padding_offset`, but the slots that decode give their drafts."""
    slots, max_len = len(seq_len), input_ids.shape[1]
    tokens = input_ids.new_zeros([token_num.item()])
    slot_offsets, token_slots = indices(seq_len, slots), indices(seq_len, len(tokens), fill=0)
    cu_seqlens_q, cu_seqlens_k = (indices(seq_len, slots + 1, fill=0) for _ in "qk")
    launch("pack_rows", locals(), slots)
    return [tokens, slot_offsets, token_slots, cu_seqlens_q, cu_seqlens_k]


def rebuild_padding(
    tmp_out: Tensor,
    cum_offsets: Tensor,
    seq_len_this_time: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_encoder: Tensor,
    output_padding_offset: Tensor | None,
    max_input_length: int,
) -> Tensor:
    """The rows that need logits: one for each slot, or for each of `output_padding_offset`."""
    slots = len(cum_offsets)
    rows = indices(tmp_out, slots if output_padding_offset is None else len(output_padding_offset))
    launch("find_output_rows", locals())
    return rk.gather_rows(tmp_out, rows)


def set_value_by_flags_and_idx(
    pre_ids_all: Tensor,
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
) -> None:
    launch("record_tokens", locals(), tokens=input_ids, slots=len(seq_lens_this_time))


def set_stop_value_multi_ends(
    topk_ids: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    end_ids: Tensor,
    next_tokens: Tensor,
    beam_search: bool,
) -> None:
    launch("stop_at_ends", locals(), slots=len(topk_ids), stops_all=is_on(STOPS_ALL))


def set_stop_value_multi_seqs(
    topk_ids: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    end_ids: Tensor,
) -> None:
    launch("stop_at_sequences", locals(), tokens=topk_ids, slots=len(topk_ids))


def update_inputs(
    stop_flags: Tensor,
    not_need_stop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    input_ids: Tensor,
    stop_nums: Tensor,
    next_tokens: Tensor,
    is_block_step: Tensor,
) -> None:
    launch_for_host("end_step", locals())


def get_position_ids_and_mask_encoder_batch(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    position_ids: Tensor,
    mask_encoder_batch: Tensor,
) -> None:
    slots = len(seq_lens_this_time)
    launch("list_positions", locals(), slots)


# Text and images


def text_image_index_out(token_type_ids: Tensor, text_input: Tensor, image_input: Tensor) -> None:
    """Write each token's row among its own kind, to the array of that kind."""
    text, images, *_ = rk.serving.modality_rows(token_type_ids.flatten())
    ranks = paddle.arange(len(text), dtype=text_input.dtype, device=text.place)[:, None]
    rk.scatter_rows(ranks, text, _as_column(text_input))
    rk.scatter_rows(ranks, images, _as_column(image_input))


def text_image_gather_scatter(
    input: Tensor,
    text_input: Tensor,
    image_input: Tensor,
    token_type_ids: Tensor,
    text_index: Tensor,
    image_index: Tensor,
    is_scatter: bool,
) -> None:
    """Copy the rows of `input` to the arrays of their kinds, or back."""
    text, images, *_ = rk.serving.modality_rows(token_type_ids.flatten()[: len(input)])
    for part, tokens, index in (text_input, text, text_index), (image_input, images, image_index):
        ranks = rk.gather_rows(_as_column(index), tokens)
        if is_scatter:  # the other kind's tokens have -1, and so are skipped
            rows = rk.scatter_rows(ranks, tokens, ranks.new_full(ranks.shape, -1))
            rk.scatter_rows(input, rows.flatten(), part)
        else:
            rk.scatter_rows(rk.gather_rows(part, ranks.flatten()), tokens, input)


def _as_column(x: Tensor) -> Tensor:
    return x.reshape([len(x), 1])


def extract_text_token_output(
    max_seq_len: Tensor,
    max_seq_len_index: Tensor,
    mm_token_num_len: Tensor,
    seq_lens_this_time: Tensor,
    cu_seqlens_q: Tensor,
    score_text: Tensor,
) -> list[Tensor]:
    slots = len(seq_lens_this_time)
    output = score_text.new_empty([slots, score_text.shape[1]])
    launch("pick_text_scores", locals(), slots)
    return [output]
