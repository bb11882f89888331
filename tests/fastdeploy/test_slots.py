"""The ops that update FastDeploy's arrays in place, on random batches."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

from tests.fastdeploy.support import call, ints
from tests.reference import fastdeploy as reference

WIDTH, MAX_LEN, BLOCK_SIZE = 5, 32, 4
VECTORS = "end_ids", "end_tokens", "stop_seqs_len", "free_list", "not_need_stop"


def random_batch(rng, real, spare):
    """Few kinds of token, so that matches are common. Arrays have more slots than are in use."""
    n = real + spare

    def between(low, high, *shape, dtype="int32"):
        return rng.integers(low, high + 1, shape or n).astype(dtype)

    def tokens(*shape):
        return between(0, 3, *shape, dtype="int64")

    def flags(share=0.25):
        return rng.random(n) < share

    s = SimpleNamespace(max_seq_len=MAX_LEN, block_size=BLOCK_SIZE, max_draft_tokens=2)
    for prefix in "", "base_model_":
        vars(s)[f"{prefix}seq_lens_this_time"] = between(1, WIDTH, real)
        vars(s)[f"{prefix}seq_lens_encoder"] = between(1, 9) * flags()
        vars(s)[f"{prefix}seq_lens_decoder"] = between(1, 20) * flags(0.8)
        vars(s)[f"{prefix}step_idx"] = between(0, 12, dtype="int64")
        vars(s)[f"{prefix}stop_flags"] = flags()
        vars(s)[f"{prefix}is_block_step"] = flags()
        vars(s)[f"{prefix}draft_tokens"] = tokens(n, WIDTH)
    s.base_model_draft_tokens -= 1
    s.input_ids, s.pre_ids, s.pre_ids_all = (tokens(n, MAX_LEN) for _ in range(3))
    s.topk_ids, s.next_tokens, s.first_token_ids = tokens(real), tokens(), tokens()
    s.accept_tokens, s.accept_num = tokens(n, WIDTH), between(1, WIDTH)
    s.seq_lens, s.batch_drop, s.input_ids_len = between(0, 2), flags(), between(0, 9, dtype="int64")
    s.actual_draft_token_nums, s.draft_token_num = between(1, WIDTH - 1), between(0, WIDTH - 1)
    s.max_dec_len, s.ori_seq_lens_encoder = between(6, 20, dtype="int64"), between(1, 8)
    s.end_ids = s.end_tokens = ints(7, rng.choice([3, 8]), dtype="int64")
    s.stop_seqs, s.stop_seqs_len = tokens(3, 3), between(0, 3, 3) * (rng.random() < 0.9)
    s.stop_nums = ints(rng.integers(n + 1), dtype="int64")
    s.not_need_stop = rng.random(1) < 0.5
    s.output_cum_offsets = np.arange(n, dtype="int32") * (MAX_LEN - WIDTH)
    s.verify_tokens = np.argsort(rng.random((n * WIDTH, 4)) + np.array([0, 0.5, 1, 1]))[
        :, :3
    ].copy()
    s.verify_scores, s.topp = np.ones((n * WIDTH, 3), "float32"), np.ones(n, "float32")
    s.actual_candidate_len, s.inter_next_tokens = between(1, 2, n * WIDTH), tokens(n * WIDTH)
    s.verify_window, s.max_ngram_size, s.max_draft_token = map(int, between(1, 3, 3))
    s.budget, s.substep, s.enable_topp = int(rng.integers(3 * n)), int(rng.integers(3)), False
    switches = "beam_search benchmark_mode only_the_best stops_all splitwise_prefill"
    vars(s).update({name: bool(rng.random() < 0.2) for name in switches.split()})
    s.truncate_first_token = bool(rng.random() < 0.5)
    return s


def give_blocks(rng, s):
    """Each slot holds the blocks of its cached tokens, and few are free."""
    n, width = len(s.stop_flags), MAX_LEN // BLOCK_SIZE
    s.is_block_step &= s.stop_flags & (np.arange(n) < len(s.seq_lens_this_time))
    held = s.seq_lens_decoder // BLOCK_SIZE + 1
    s.encoder_block_lens = np.minimum(held, rng.integers(1, rng.choice([3, 99]), n)).astype("int32")
    s.used_list_len = held - s.encoder_block_lens
    blocks = rng.permutation(n * (width + 1)).astype("int32")
    s.block_tables = np.where(np.arange(width) < held[:, None], blocks[n:].reshape(n, -1), -1)
    s.free_list, s.free_list_len = np.resize(blocks[:n], n * width), ints(rng.integers(n // 2 + 1))
    s.step_block_list, s.recover_block_list = (np.full(n, -1, "int32") for _ in range(2))
    s.step_lens = ints(s.is_block_step.sum())
    s.step_block_list[: s.step_lens[0]] = np.flatnonzero(s.is_block_step)


def check(name, s, monkeypatch):
    monkeypatch.setenv("PREFILL_NODE_ONE_STEP_STOP", str(int(s.stops_all)))
    monkeypatch.setenv("SPECULATE_VERIFY_USE_TOPK", str(int(s.only_the_best)))
    monkeypatch.setenv("INFER_WITH_REFERENCE_TOKENUM_THRESHOLD", str(s.budget))
    expected = copy.deepcopy(s)
    getattr(reference, name)(expected)
    # As in FastDeploy, an array of the slots is a column.
    arrays = {k: x for k, x in vars(s).items() if isinstance(x, np.ndarray)}
    call(
        name,
        vars(s),
        {k: x[:, None] for k, x in arrays.items() if x.ndim == 1 and k not in VECTORS},
    )
    for key, array in arrays.items():
        np.testing.assert_array_equal(array, getattr(expected, key), key)


SIZES = [(6, 2)] * 25 + [(1, 0), (300, 3)]


@pytest.mark.parametrize(
    "name",
    [
        "set_value_by_flags_and_idx",
        "set_stop_value_multi_ends",
        "set_stop_value_multi_seqs",
        "update_inputs",
        "speculate_set_value_by_flags_and_idx",
        "speculate_set_stop_value_multi_seqs",
        "speculate_update_v3",
        "speculate_clear_accept_nums",
        "speculate_verify",
        "ngram_match",
        "draft_model_preprocess",
        "draft_model_update",
        "draft_model_postprocess",
    ],
)
def test_updates(rng, monkeypatch, name):
    for size in SIZES:
        s = random_batch(rng, *size)
        if name == "speculate_set_stop_value_multi_seqs":
            s.step_idx += s.accept_num  # as `speculate_verify` leaves it
        check(name, s, monkeypatch)


@pytest.mark.parametrize("name", ["mtp_step_paddle", "speculate_step_paddle"])
def test_blocks(rng, monkeypatch, name):
    """Some batches run short of blocks, and some take a pre-empted slot back."""
    shortages = recoveries = 0
    for size in SIZES * 2:
        s = random_batch(rng, *size)
        if rng.random() < 0.6:
            s.stop_flags[:] = s.base_model_stop_flags[:] = s.batch_drop[:] = False
        else:
            s.is_block_step |= rng.random(len(s.stop_flags)) < 0.4
        give_blocks(rng, s)
        had_stopped = s.stop_flags.copy()
        check(name, s, monkeypatch)
        shortages += (s.stop_flags & ~had_stopped).any()
        recoveries += s.recover_block_list[0] >= 0
    assert shortages > 3
    assert recoveries > 3 or name == "mtp_step_paddle"


def test_verify_draws_the_final_token_from_the_candidates_within_top_p(rng):
    s = random_batch(rng, 2000, 0)
    s.stop_flags[:], s.is_block_step[:], s.step_idx[:], s.actual_candidate_len[:] = 0, 0, 0, 3
    s.verify_tokens[:], s.verify_scores[:], s.topp[:] = [10, 11, 12], [0.5, 0.3, 0.2], 0.9
    draws = []
    for _ in range(2):
        call("speculate_verify", vars(s), enable_topp=True)
        draws.append(s.accept_tokens[:, 0].copy())
    shares = np.bincount(np.concatenate(draws))[10:] / 4000
    np.testing.assert_allclose(shares, np.array([0.5, 0.3, 0.1]) / 0.9, atol=0.04)
    assert 0.3 < (draws[0] == draws[1]).mean() < 0.55


@pytest.mark.parametrize(
    "name", ["speculate_verify", "draft_model_update", "speculate_step_paddle"]
)
def test_wild_indices_change_nothing_outside_the_arrays(rng, name):
    """The simulator reports any access out of bounds."""
    s = random_batch(rng, 6, 0)
    give_blocks(rng, s)
    inputs = s.verify_tokens.copy()
    for key in "step_idx", "output_cum_offsets", "used_list_len", "seq_lens_this_time":
        vars(s)[key][:] = rng.choice([-(2**30), 2**30], 6)
    call(name, vars(s))
    np.testing.assert_array_equal(s.verify_tokens, inputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            dict(step_idx=np.zeros(3, "int64")),
            ValueError,
            "step_idx has 3 rows, but the batch has 6",
        ),
        (dict(accept_num=np.zeros(8, "float32")), TypeError, "accept_num has dtype float32"),
        (dict(draft_tokens=np.zeros((8, 2, 2), "int64")), ValueError, "draft_tokens has shape"),
        (dict(end_tokens=None), TypeError, "end_tokens is None; expected an array"),
        (dict(max_seq_len=0), ValueError, "max_seq_len is 0; expected a positive number"),
    ],
)
def test_wrong_arguments_are_named(rng, change, error, message):
    with pytest.raises(error, match=message):
        call("speculate_verify", vars(random_batch(rng, 6, 2)), change)
