"""The target model's side of speculative decoding, on the arrays that batch.py describes."""

import itertools
import os

from paddle import Tensor

import rtkernels as rk
from rtkernels.compat.fastdeploy_ops._kernels import launch
from rtkernels.compat.fastdeploy_ops._tensors import indices, is_on, launch_for_host
from rtkernels.compat.fastdeploy_ops.batch import STOPS_ALL

LOGITS_PER_BLOCK = 4096

_draws = itertools.count()


def speculate_get_seq_lens_output(
    seq_lens_this_time: Tensor, seq_lens_encoder: Tensor, seq_lens_decoder: Tensor
) -> list[Tensor]:
    slots = len(seq_lens_this_time)
    outputs = indices(seq_lens_this_time, slots)
    launch("count_outputs", locals())
    return [outputs]


def speculate_get_output_padding_offset(
    output_cum_offsets_tmp: Tensor, out_token_num: Tensor, seq_lens_output: Tensor, max_seq_len: int
) -> list[Tensor]:
    """The padding before each row of logits, and before each slot."""
    seq_len, cum_offsets, slots = seq_lens_output, output_cum_offsets_tmp, len(seq_lens_output)
    token_offsets = indices(seq_len, out_token_num.item(), fill=0)
    slot_offsets = indices(seq_len, slots)
    launch("pack_rows", locals(), slots, max_len=max_seq_len)
    return [token_offsets, slot_offsets]


def speculate_get_token_penalty_multi_scores(
    pre_ids: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
    seq_lens_this_time: Tensor,
    output_padding_offset: Tensor,
    output_cum_offsets: Tensor,
    max_seq_len: int,
) -> None:
    """Ban early ends, penalise all of `pre_ids`, divide by the temperature, and ban bad tokens."""
    slots, (rows, vocabulary) = len(seq_lens_this_time), logits.shape
    requests = indices(logits, rows)
    banned = -1e4 if rk.DType(logits.dtype) == "float16" else -1e10
    launch("ban_early_ends", locals())
    rk.apply_penalties(
        logits,
        pre_ids[:slots],
        requests=requests,
        repetition=penalty_scores[:slots].flatten(),
        frequency=frequency_scores[:slots].flatten(),
        presence=presence_scores[:slots].flatten(),
    )
    blocks = rows * -(-vocabulary // LOGITS_PER_BLOCK)
    launch("temper_logits", locals(), blocks, chunk=LOGITS_PER_BLOCK)


def speculate_verify(
    accept_tokens: Tensor,
    accept_num: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    verify_tokens: Tensor,
    verify_scores: Tensor,
    max_dec_len: Tensor,
    end_tokens: Tensor,
    is_block_step: Tensor,
    output_cum_offsets: Tensor,
    actual_candidate_len: Tensor,
    actual_draft_token_nums: Tensor,
    topp: Tensor,
    max_seq_len: int,
    verify_window: int,
    enable_topp: bool,
    benchmark_mode: bool,
) -> None:
    """Each call has new random numbers, and every process the same ones."""
    slots, draw, stops_all = len(seq_lens_this_time), next(_draws), is_on(STOPS_ALL)
    only_the_best = int(os.environ.get("SPECULATE_VERIFY_USE_TOPK", 0)) != 0
    launch("verify_drafts", locals())


def speculate_set_stop_value_multi_seqs(
    accept_tokens: Tensor,
    accept_num: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    end_ids: Tensor,
) -> None:
    launch("stop_at_sequences", locals(), tokens=accept_tokens, slots=len(accept_tokens))


def speculate_update_v3(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    not_need_stop: Tensor,
    draft_tokens: Tensor,
    actual_draft_token_nums: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    is_block_step: Tensor,
    stop_nums: Tensor,
) -> None:
    launch_for_host("end_step", locals(), next_tokens=accept_tokens, input_ids=draft_tokens)


def speculate_set_value_by_flags_and_idx(
    pre_ids_all: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
) -> None:
    launch("record_tokens", locals(), tokens=accept_tokens, slots=len(seq_lens_this_time))


def speculate_clear_accept_nums(accept_num: Tensor, seq_lens_decoder: Tensor) -> None:
    launch("clear_accepted", locals(), slots=len(seq_lens_decoder))


def speculate_step_paddle(
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    ori_seq_lens_encoder: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    block_tables: Tensor,
    encoder_block_lens: Tensor,
    is_block_step: Tensor,
    step_block_list: Tensor,
    step_lens: Tensor,
    recover_block_list: Tensor,
    recover_lens: Tensor,
    need_block_list: Tensor,
    need_block_len: Tensor,
    used_list_len: Tensor,
    free_list: Tensor,
    free_list_len: Tensor,
    input_ids: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    next_tokens: Tensor,
    first_token_ids: Tensor,
    accept_num: Tensor,
    block_size: int,
    encoder_decoder_block_num: int,
    max_draft_tokens: int,
) -> None:
    """`need_block_list` and the two counts that are 0 between calls are not needed as scratch."""
    launch("step_target_blocks", locals(), slots=len(seq_lens_this_time))
