"""Making drafts, by n-grams or with a draft model whose target's arrays are `base_model_*`."""

import os
from typing import Any

import paddle
from paddle import Tensor

import rtkernels as rk
from rtkernels.compat.fastdeploy_ops._kernels import launch
from rtkernels.compat.fastdeploy_ops._tensors import indices, is_on, launch_for_host
from rtkernels.compat.fastdeploy_ops.batch import STOPS_ALL


def ngram_match(
    input_ids: Tensor,
    input_ids_len: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    draft_token_num: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    max_dec_len: Tensor,
    max_ngram_size: int,
    max_draft_tokens: int,
) -> None:
    """Tensors on the host go to the current device and back. As in FastDeploy, `draft_token_num`
    overrides `max_draft_tokens`."""
    given, device, slots = dict(locals()), paddle.get_device(), len(seq_lens_this_time)
    here = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in given.items()}
    matches = indices(here["draft_tokens"], slots, 3)
    budget = int(os.environ.get("INFER_WITH_REFERENCE_TOKENUM_THRESHOLD", 128))
    launch("find_ngrams", here, slots, matches=matches, slots=slots)
    launch("deal_ngrams", here, matches=matches, budget=budget, slots=slots)
    for name in "draft_tokens", "seq_lens_this_time":
        if here[name].data_ptr() != given[name].data_ptr():
            given[name].copy_(here[name], True)


def draft_model_preprocess(
    draft_tokens: Tensor,
    input_ids: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    not_need_stop: Tensor,
    batch_drop: Tensor,
    accept_tokens: Tensor,
    accept_num: Tensor,
    base_model_seq_lens_encoder: Tensor,
    base_model_seq_lens_decoder: Tensor,
    base_model_step_idx: Tensor,
    base_model_stop_flags: Tensor,
    base_model_is_block_step: Tensor,
    base_model_draft_tokens: Tensor,
    max_draft_token: int,
    truncate_first_token: bool,
    splitwise_prefill: bool,
) -> None:
    launch_for_host("begin_drafting", locals())


def eagle_get_hidden_states(
    input: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    stop_flags: Tensor,
    accept_nums: Tensor,
    base_model_seq_lens_this_time: Tensor,
    base_model_seq_lens_encoder: Tensor,
    actual_draft_token_num: int,
) -> list[Tensor]:
    """The target's hidden states that the draft model reads. It waits to learn how many."""
    last_seq_lens_this_time = base_model_seq_lens_this_time
    return _hidden_states(input, locals())


def eagle_get_self_hidden_states(
    input: Tensor, last_seq_lens_this_time: Tensor, seq_lens_this_time: Tensor, step_idx: Tensor
) -> list[Tensor]:
    """Likewise of the draft model's own: the last of each slot that goes on."""
    return _hidden_states(input, dict(locals(), actual_draft_token_num=0))


def _hidden_states(x: Tensor, step: dict[str, Any]) -> list[Tensor]:
    slots, rows, count = len(step["seq_lens_this_time"]), indices(x, len(x)), indices(x, 1, fill=0)
    launch("find_draft_rows", step, slots, rows=rows, num_rows=count, slots=slots)
    return [rk.gather_rows(x, rows[: count.item()])]


def draft_model_update(
    inter_next_tokens: Tensor,
    draft_tokens: Tensor,
    pre_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    output_cum_offsets: Tensor,
    stop_flags: Tensor,
    not_need_stop: Tensor,
    max_dec_len: Tensor,
    end_ids: Tensor,
    base_model_draft_tokens: Tensor,
    max_seq_len: int,
    substep: int,
) -> None:
    launch_for_host("advance_drafting", locals(), stops_all=is_on(STOPS_ALL))


def draft_model_postprocess(
    base_model_draft_tokens: Tensor,
    base_model_seq_lens_this_time: Tensor,
    base_model_seq_lens_encoder: Tensor,
    base_model_stop_flags: Tensor,
) -> None:
    launch("end_drafting", locals(), slots=len(base_model_seq_lens_this_time))


def mtp_step_paddle(
    base_model_stop_flags: Tensor,
    stop_flags: Tensor,
    batch_drop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    block_tables: Tensor,
    encoder_block_lens: Tensor,
    used_list_len: Tensor,
    free_list: Tensor,
    free_list_len: Tensor,
    block_size: int,
    max_draft_tokens: int,
) -> None:
    launch("step_draft_blocks", locals(), slots=len(seq_lens_this_time))
