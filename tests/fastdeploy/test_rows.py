"""The ops that pack, pick and list a step's rows."""

import numpy as np
import pytest

from tests.fastdeploy.support import assert_equal, assert_near, call, ints, normal, wide

MAX_LEN = 8
# A first chunk, a decode with drafts, an idle slot, a later chunk and a plain decode.
STEP = dict(
    seq_lens_encoder=ints(5, 0, 0, 2, 0),
    seq_lens_decoder=ints(0, 9, 0, 6, 4),
    seq_lens_this_time=ints(5, 3, 0, 2, 1),
)
LENGTHS, OUTPUTS = STEP["seq_lens_this_time"], ints(1, 3, 0, 1, 1)


def padding(lengths):
    """Up to each slot's end, and before its start."""
    ends = np.cumsum(MAX_LEN - lengths, dtype="int32")
    return ends, ends - (MAX_LEN - lengths)


@pytest.mark.parametrize("name", ["get_padding_offset", "speculate_get_padding_offset"])
def test_packing(rng, name):
    ids, drafts = rng.integers(99, size=(6, MAX_LEN)), rng.integers(99, size=(6, 4))
    ends, starts = padding(LENGTHS)
    given = dict(input_ids=ids, draft_tokens=drafts, cum_offsets=ends, seq_len=LENGTHS)
    tokens, offsets, slots, *cu_seqlens = call(name, STEP, given, token_num=np.array(12))
    decoding = drafts if "speculate" in name else ids
    assert_equal(tokens, [*ids[0, :5], *decoding[1, :3], *ids[3, :2], decoding[4, 0], 0], "int64")
    assert_equal(offsets, starts)
    assert_equal(slots, [*np.repeat(range(5), LENGTHS), 0])
    assert_equal(np.stack(cu_seqlens), [[0, 5, 8, 8, 10, 11]] * 2)


def test_rows_of_logits():
    (outputs,) = call("speculate_get_seq_lens_output", STEP)
    assert_equal(outputs, OUTPUTS)
    ends, starts = padding(OUTPUTS)
    given = dict(output_cum_offsets_tmp=ends, out_token_num=np.array(6), seq_lens_output=outputs)
    by_row, by_slot = call("speculate_get_output_padding_offset", given, max_seq_len=MAX_LEN)
    assert_equal(by_row, np.repeat(starts, OUTPUTS))
    assert_equal(by_slot, starts)


def test_rebuild_padding(rng):
    x = normal(rng, 11, 16)
    given = dict(tmp_out=x, cum_offsets=padding(LENGTHS)[1], seq_len_this_time=LENGTHS)
    expected = x[[4, 5, 0, 9, 10]] * (LENGTHS > 0)[:, None]
    assert_equal(call("rebuild_padding", STEP, given, max_input_length=MAX_LEN), expected, x.dtype)
    given["output_padding_offset"] = np.repeat(padding(OUTPUTS)[1], OUTPUTS)
    rows = call("rebuild_padding", STEP, given, max_input_length=MAX_LEN)
    assert_equal(rows, x[[4, 5, 6, 7, 9, 10]], x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_penalties(rng, dtype):
    vocabulary, requests = 5000, np.repeat(range(5), OUTPUTS)
    logits, history = normal(rng, 6, vocabulary, dtype=dtype), np.full((7, 12), -1)
    history[:, 1:9] = rng.choice([3, 50, 4500, 77], (7, 8))  # the newest lies at `cur_len`
    history[:, 9] = 600
    r, f, p, t = rng.uniform(1.1, 1.5, (4, 7, 1)).astype(dtype)
    cur_len, min_len = np.array([9, 9, 9, -1, 9, 9, 9]), np.array([0, 11, 0, 5, 10, 0, 0])
    expected = wide(logits)
    for row, (x, b) in enumerate(zip(expected, requests, strict=True)):
        if cur_len[b] >= 0:
            if cur_len[b] + row - list(requests).index(b) < min_len[b]:
                x[[2, 4999]] = -1e4 if dtype == "float16" else -1e10
            seen, counts = np.unique(history[b][history[b] >= 0], return_counts=True)
            x[seen] = x[seen] * wide(r[b]) ** -np.sign(x[seen]) - counts * wide(f[b]) - p[b]
        x /= t[b]
        x[[9, 4200]] = -np.inf if dtype == "float16" else -1e10
    call(
        "speculate_get_token_penalty_multi_scores",
        STEP,
        dict(pre_ids=history, logits=logits, cur_len=cur_len, min_len=min_len, max_seq_len=MAX_LEN),
        dict(penalty_scores=r, frequency_scores=f, presence_scores=p, temperatures=t.astype("f4")),
        bad_tokens=np.array([9, -1, 4200, vocabulary]),
        eos_token_id=np.array([[2], [4999]]),
        output_padding_offset=np.repeat(padding(OUTPUTS)[1], OUTPUTS),
        output_cum_offsets=padding(OUTPUTS)[1],
    )
    np.testing.assert_allclose(logits, expected, rtol=4 * np.finfo(dtype).eps, atol=1e-6)


def test_eagle_get_hidden_states(rng):
    """A prefill, a decode, a slot that has ended, an idle one, and two that accepted drafts."""
    x = normal(rng, 16, 8)
    (rows,) = call(
        "eagle_get_hidden_states",
        dict(seq_lens_this_time=ints(4, 1, 0, 0, 1, 2), seq_lens_encoder=ints(4, 0, 0, 0, 0, 0)),
        base_model_seq_lens_this_time=ints(4, 3, 3, 0, 3, 3),
        base_model_seq_lens_encoder=ints(0, 0, 0, 0, 0, 0),
        accept_nums=ints(1, 1, 2, 0, 2, 3),
        actual_draft_token_num=2,
        input=x,
    )
    assert_equal(rows, x[[0, 1, 2, 3, 4, 11, 14, 15]], x.dtype)


def test_eagle_get_self_hidden_states(rng):
    """Prefills that go on and end, an idle slot, and decodes that end and go on."""
    x, lengths = normal(rng, 7, 8), dict(last_seq_lens_this_time=ints(9, 4, 0, 2, 2, 1))
    lengths |= dict(seq_lens_this_time=ints(1, 0, 0, 0, 1, 1), step_idx=ints(1, 1, 1, 5, 7, 2))
    (rows,) = call("eagle_get_self_hidden_states", lengths, input=x)
    assert_equal(rows, x[[0, 5, 6]], x.dtype)


def test_positions():
    positions, mask = np.full((2, 14), -1, "int32")
    outputs = dict(position_ids=positions, mask_encoder_batch=mask)
    call("get_position_ids_and_mask_encoder_batch", STEP, outputs)
    assert_equal(positions, [0, 1, 2, 3, 4, 9, 10, 11, 0, 1, 6, 7, 4, -1])
    assert_equal(mask, [1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 0, 0, 0, -1])


def assert_lists(batch_ids, tile_ids, counts):
    assert_equal(batch_ids[: sum(counts)], np.repeat(range(len(counts)), counts))
    assert_equal(tile_ids[: sum(counts)], [i for count in counts for i in range(count)])


def test_tiles():
    sizes = dict(encoder_block_shape_q=8, decoder_block_shape_q=4, group_size=3, block_size=4)
    name = "get_block_shape_and_split_kv_block"
    *lists, max_len_kv, maxima = call(name, STEP, sizes, decoder_step_token_num=3)
    for kind, counts in enumerate([[2, 0, 0, 1, 0], [2, 0, 0, 1, 0], [0, 3, 0, 0, 1]]):
        assert_lists(*lists[3 * kind :][:2], counts)
        assert_equal(lists[3 * kind + 2], [sum(counts)])
    assert [len(x) for x in lists[::3]] == [25, 15, 15]
    assert_equal(max_len_kv, [12])
    assert_equal(maxima, [5, 5, 9, 12, 9, 0, 0, 0])

    decodes = call(name, STEP, sizes, decoder_step_token_num=5, seq_lens_encoder=ints(*[0] * 5))
    assert [len(x) for x in decodes[:6]] == [0] * 6


def test_pre_cache_len_concat():
    cached = ints(0, 9, 7, 6, 4)
    results = call(
        "pre_cache_len_concat", STEP, seq_lens_decoder=cached, max_dec_len=9, block_size=4
    )
    assert_equal(results[0], [0, 5, 17, 17, 25, 30])
    assert_lists(*results[1:3], [0, 3, 0, 2, 1])
    assert_equal(np.stack(results[3:]), [[6], [30]])


def test_text_and_images(rng):
    types = rng.integers(3, size=600, dtype="int32")
    text_index, image_index = np.full((2, 600), 7, "int32")
    call(
        "text_image_index_out", token_type_ids=types, text_input=text_index, image_input=image_index
    )
    assert_equal(text_index, np.where(types == 0, np.cumsum(types == 0) - 1, 7))
    assert_equal(image_index, np.where(types > 0, np.cumsum(types > 0) - 1, 7))

    x, text, images = (normal(rng, n, 8, dtype="bfloat16") for n in (600, 300, (types > 0).sum()))
    given = dict(token_type_ids=types, text_index=text_index, image_index=image_index)
    given |= dict(text_input=text, image_input=images)
    expected = np.concatenate([x[types == 0], text[(types == 0).sum() :], x[types > 0]])
    call("text_image_gather_scatter", given, input=x, is_scatter=True)
    assert_equal(np.concatenate([text, images]), expected, x.dtype)
    call("text_image_gather_scatter", given, input=(y := np.zeros_like(x)), is_scatter=False)
    assert_equal(y, x, x.dtype)


@pytest.mark.parametrize("images", [2, 3])
def test_extract_text_token_output(rng, images):
    scores = normal(rng, 11 - images, 300, dtype="float32")
    (output,) = call(
        "extract_text_token_output",
        STEP,
        dict(max_seq_len=ints(3), max_seq_len_index=ints(1), mm_token_num_len=ints(images)),
        dict(cu_seqlens_q=ints(0, 5, 8, 8, 10, 11), score_text=scores),
    )
    second = scores[5] if images == 2 else np.zeros(300)
    assert_near(output, np.stack([scores[4], second, np.ones(300), *scores[-2:]]), roundings=0)
