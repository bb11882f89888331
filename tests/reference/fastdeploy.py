"""What FastDeploy's ops of the batch loop do, a slot at a time.

Each takes a namespace of NumPy arrays and numbers under FastDeploy's names, and updates it.
"""

import numpy as np


def slots(s):
    return range(len(s.seq_lens_this_time))


def put(row, index, value):
    if 0 <= index < len(row):
        row[index] = value


def set_value_by_flags_and_idx(s):
    for b in slots(s):
        prompt = s.seq_lens_encoder[b]
        if not s.stop_flags[b] and (prompt or s.seq_lens_decoder[b]):
            put(s.pre_ids_all[b], s.step_idx[b], s.input_ids[b, prompt - 1 if prompt else 0])


def speculate_set_value_by_flags_and_idx(s):
    for b in slots(s):
        if not s.stop_flags[b] and (s.seq_lens_encoder[b] or s.seq_lens_decoder[b]):
            for back, token in enumerate(s.accept_tokens[b, : s.accept_num[b]][::-1]):
                put(s.pre_ids_all[b], s.step_idx[b] - back, token)


def set_stop_value_multi_ends(s):
    for b in range(len(s.topk_ids)):
        if s.stops_all:
            s.stop_flags[b] = True
            s.topk_ids[b] = s.next_tokens[b] = s.topk_ids[b] if s.seq_lens[b] else -1
        elif not s.stop_flags[b]:
            s.next_tokens[b] = s.topk_ids[b]
        elif s.seq_lens[b]:
            s.topk_ids[b] = s.next_tokens[b] = s.end_ids[0]
        else:
            s.topk_ids[b] = -1
        s.stop_flags[b] |= not s.beam_search and s.topk_ids[b] in s.end_ids


def _ends_with_a_stop(s, tokens):
    stops = [list(stop[:n]) for stop, n in zip(s.stop_seqs, s.stop_seqs_len, strict=True) if n > 0]
    return any(list(tokens[-len(stop) :]) == stop for stop in stops)


def set_stop_value_multi_seqs(s):
    for b in range(len(s.topk_ids) if any(s.stop_seqs_len > 0) else 0):
        if s.stop_flags[b]:
            s.topk_ids[b] = s.end_ids[0] if s.seq_lens[b] else -1
        elif s.topk_ids[b] == s.end_ids[0] or _ends_with_a_stop(s, s.pre_ids[b, : s.step_idx[b]]):
            s.topk_ids[b], s.stop_flags[b] = s.end_ids[0], True


def speculate_set_stop_value_multi_seqs(s):
    for b in np.flatnonzero(~s.stop_flags):
        answer = list(s.pre_ids[b, 1 : max(s.step_idx[b] - s.accept_num[b] + 1, 1)])
        for i in range(s.accept_num[b] if s.step_idx[b] >= s.accept_num[b] else 0):
            if _ends_with_a_stop(s, answer):
                s.accept_tokens[b, i], s.accept_num[b], s.stop_flags[b] = s.end_ids[0], i + 1, True
                break
            answer.append(s.accept_tokens[b, i])


def _note_whether_all_stopped(s):
    stopped = (s.stop_flags & ~s.is_block_step)[: len(slots(s))].sum()
    s.not_need_stop[0] = stopped + len(s.stop_flags) - len(slots(s)) < s.stop_nums[0]


def update_inputs(s):
    for b in slots(s):
        s.seq_lens_decoder[b] += s.seq_lens_encoder[b] or 1
        s.seq_lens_decoder[b] *= not s.stop_flags[b]
        s.seq_lens_this_time[b], s.seq_lens_encoder[b] = not s.stop_flags[b], 0
        s.input_ids[b, 0] = s.next_tokens[b]
    _note_whether_all_stopped(s)


def speculate_update_v3(s):
    for b in slots(s):
        if s.is_block_step[b]:
            continue
        if not s.seq_lens_encoder[b] and s.seq_lens_this_time[b] > 1:
            drafts = s.actual_draft_token_nums[b]
            more = min(drafts + 2, s.draft_tokens.shape[1] - 1)
            s.actual_draft_token_nums[b] = (
                more if s.accept_num[b] == drafts + 1 else max(drafts - 1, 1)
            )
        s.seq_lens_decoder[b] += s.seq_lens_encoder[b] or s.accept_num[b]
        s.seq_lens_decoder[b] *= not s.stop_flags[b]
        s.seq_lens_encoder[b], s.draft_tokens[b, 0] = 0, s.accept_tokens[b, s.accept_num[b] - 1]
    _note_whether_all_stopped(s)


def speculate_clear_accept_nums(s):
    s.accept_num[s.seq_lens_decoder == 0] = 0


def speculate_verify(s):
    """With the best candidate as the final token."""
    for b in slots(s):
        if s.is_block_step[b] or s.stop_flags[b]:
            continue
        first = b * s.max_seq_len - s.output_cum_offsets[b]
        candidates, counts = s.verify_tokens[first:], s.actual_candidate_len[first:]
        has_drafts = not (s.benchmark_mode or s.seq_lens_encoder[b])
        drafts = list(s.draft_tokens[b, 1 : max(s.seq_lens_this_time[b], 1)]) if has_drafts else []
        n = 0
        while n < len(drafts) and drafts[n] in candidates[n, : 1 if s.only_the_best else counts[n]]:
            n += 1
        end = n + 1 + s.verify_window
        if not s.only_the_best and end <= len(drafts):
            n = end if drafts[n:end] == [candidates[n, 1], *candidates[n + 1 : end, 0]] else n
        for i, token in enumerate([*drafts[:n], candidates[n, 0]]):
            s.step_idx[b] += 1
            is_full = s.step_idx[b] >= s.max_dec_len[b]
            s.accept_tokens[b, i], s.accept_num[b] = s.end_tokens[0] if is_full else token, i + 1
            if is_full or token in s.end_tokens:
                s.stop_flags[b] = True
                break
        s.stop_flags[b] |= s.stops_all


def _continuation(s, b):
    answer, step = list(s.pre_ids[b]), s.step_idx[b]
    for n in range(min(s.max_ngram_size, step), 0, -1):
        for text in list(s.input_ids[b, : s.input_ids_len[b]]), answer[:step]:
            for start in range(len(text) - n):
                if text[start : start + n] == answer[step + 1 - n : step + 1]:
                    return text[start + n :]
    return []


def ngram_match(s):
    waiting = sum(bool(s.seq_lens_encoder[b] or s.seq_lens_decoder[b]) for b in slots(s))
    for b in slots(s):
        if s.seq_lens_encoder[b]:
            continue
        s.seq_lens_this_time[b] = bool(s.seq_lens_decoder[b])
        waiting -= bool(s.seq_lens_decoder[b])
        spare = s.budget - s.seq_lens_this_time[: b + 1].sum() - waiting
        if s.seq_lens_decoder[b] and spare > 1:
            most = min(s.draft_token_num[b], s.max_dec_len[b] - s.step_idx[b] - 1, spare)
            drafts = _continuation(s, b)[: max(most, 0)]
            s.draft_tokens[b, 1 : 1 + len(drafts)] = drafts
            s.seq_lens_this_time[b] += len(drafts)


def draft_model_preprocess(s):
    s.not_need_stop[0] = False
    for b in slots(s):
        prompt, accepted = s.seq_lens_encoder[b], s.accept_num[b]
        if not s.splitwise_prefill:
            s.base_model_draft_tokens[b, 1:] = -1
            s.batch_drop[b] |= s.base_model_stop_flags[b] and s.base_model_is_block_step[b]
        if not prompt if s.splitwise_prefill else s.base_model_stop_flags[b] or s.batch_drop[b]:
            s.stop_flags[b] = True
            s.seq_lens_this_time[b] = s.seq_lens_decoder[b] = s.seq_lens_encoder[b] = 0
            continue
        if not s.splitwise_prefill and s.base_model_step_idx[b] == 0:
            s.seq_lens_this_time[b] = 0
            continue
        s.not_need_stop[0] = True
        if prompt:
            length = prompt if s.truncate_first_token else prompt + 1
            s.input_ids[b, length - 1] = s.accept_tokens[b, 0]
            s.stop_flags[b], s.seq_lens_this_time[b] = False, length
        elif accepted > s.max_draft_token:
            s.draft_tokens[b, 1], s.seq_lens_this_time[b] = s.accept_tokens[b, s.max_draft_token], 2
        else:
            for name in "seq_lens_decoder", "step_idx":
                own, base = getattr(s, name), getattr(s, f"base_model_{name}")
                own[b] = base[b] if s.stop_flags[b] else own[b] - (s.max_draft_token - accepted)
            s.stop_flags[b], s.seq_lens_this_time[b] = False, 1
            s.draft_tokens[b, 0] = s.accept_tokens[b, accepted - 1]


def draft_model_update(s):
    for b in slots(s):
        outputs = s.inter_next_tokens[b * s.max_seq_len - s.output_cum_offsets[b] :]
        count, token = s.seq_lens_this_time[b], -1
        if not s.stop_flags[b]:
            if s.seq_lens_decoder[b] and not s.seq_lens_encoder[b]:
                s.pre_ids[b, s.step_idx[b] + 1 :][:count] = outputs[:count]
                token = outputs[count - 1]
                s.seq_lens_decoder[b] += count
                s.step_idx[b] += count
            else:
                s.pre_ids[b, 1] = token = outputs[0]
                s.seq_lens_decoder[b] += s.seq_lens_encoder[b]
                s.step_idx[b] += 1
        s.draft_tokens[b, 0] = s.base_model_draft_tokens[b, s.substep + 1] = token
        if s.stop_flags[b] or s.stops_all or token in s.end_ids:
            s.stop_flags[b] = True
        elif s.step_idx[b] >= s.max_dec_len[b]:
            s.stop_flags[b], s.base_model_draft_tokens[b, s.substep + 1] = True, s.end_ids[0]
            put(s.draft_tokens[b], count - 1, s.end_ids[0])
        s.seq_lens_this_time[b], s.seq_lens_encoder[b] = not s.stop_flags[b], 0
    s.not_need_stop[0] = not s.stop_flags[: len(slots(s))].all()


def draft_model_postprocess(s):
    for b in range(len(s.base_model_seq_lens_this_time)):
        if s.base_model_stop_flags[b]:
            s.base_model_seq_lens_this_time[b] = 0
        elif not s.base_model_seq_lens_encoder[b]:
            s.base_model_seq_lens_this_time[b] = (s.base_model_draft_tokens[b] != -1).sum()


def _release(s, b):
    held = s.block_tables[b, s.encoder_block_lens[b] :][: s.used_list_len[b]]
    s.free_list[s.free_list_len[0] :][: len(held)] = held
    s.free_list_len[0] += len(held)
    held[:] = -1


def _finish(s, b):
    if s.used_list_len[b]:
        _release(s, b)
        s.encoder_block_lens[b] = s.used_list_len[b] = 0


def _ahead(s, b):
    return (s.seq_lens_decoder[b] + s.max_draft_tokens + 1) // s.block_size


def _lacks_block(s, b):
    return _ahead(s, b) < s.block_tables.shape[1] and s.block_tables[b, _ahead(s, b)] == -1


def _take_block(s):
    s.free_list_len[0] -= 1
    return s.free_list[s.free_list_len[0]]


def mtp_step_paddle(s):
    finished = (s.base_model_stop_flags | s.batch_drop)[: len(slots(s))]
    for b in np.flatnonzero(finished):
        _finish(s, b)
    needy = [b for b in np.flatnonzero(~finished) if _lacks_block(s, b)]
    while len(needy) > s.free_list_len[0] and not s.batch_drop[needy].all():
        b = s.used_list_len[: len(finished)].argmax()
        if not s.used_list_len[b]:
            needy.remove(b := next(b for b in needy if not s.batch_drop[b]))
        _release(s, b)
        s.stop_flags[b] = s.batch_drop[b] = True
        s.seq_lens_this_time[b] = s.seq_lens_decoder[b] = s.used_list_len[b] = 0
    for b in (b for b in needy if not s.batch_drop[b]):
        s.block_tables[b, _ahead(s, b)] = _take_block(s)
        s.used_list_len[b] += 1


def speculate_step_paddle(s):
    most = s.input_ids.shape[1] // s.block_size
    for b in slots(s):
        if s.stop_flags[b] and not s.is_block_step[b]:
            s.first_token_ids[b] = -1
            _finish(s, b)
    running = [b for b in slots(s) if not s.stop_flags[b] and s.seq_lens_this_time[b]]
    needy = [b for b in running if _lacks_block(s, b)]
    while len(needy) > s.free_list_len[0]:
        held = (s.used_list_len * ~s.is_block_step)[: len(slots(s))]
        b = np.where(held == most, 0.5, held).argmax() if held.any() else needy[0]
        _release(s, b)
        needy = [other for other in needy if other != b]
        s.step_block_list[s.step_lens[0]] = b
        s.step_lens[0] += 1
        s.stop_flags[b] = s.is_block_step[b] = True
        s.seq_lens_this_time[b] = s.seq_lens_decoder[b] = s.accept_num[b] = 0
    for b in needy:
        s.block_tables[b, _ahead(s, b)] = _take_block(s)
        s.used_list_len[b] += 1
    if s.step_lens[0]:
        b = s.step_block_list[s.step_lens[0] - 1]
        count = min(s.used_list_len[b] + 1, most - s.encoder_block_lens[b])
        if count <= s.free_list_len[0]:
            _recover(s, b, count)


def _recover(s, b, count):
    s.step_lens[0] -= 1
    s.step_block_list[s.step_lens[0]], s.recover_block_list[0], s.used_list_len[b] = -1, b, count
    s.block_tables[b, s.encoder_block_lens[b] :][:count] = [_take_block(s) for _ in range(count)]
    prompt, answer = s.ori_seq_lens_encoder[b], s.pre_ids[b, 1 : s.step_idx[b] + 1]
    s.input_ids[b, 0] = s.first_token_ids[b]
    s.input_ids[b, prompt : prompt + len(answer)] = answer
    s.seq_lens_this_time[b] = s.seq_lens_encoder[b] = prompt + len(answer)
    s.stop_flags[b] = s.is_block_step[b] = False
