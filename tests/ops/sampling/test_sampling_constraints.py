import numpy as np
import pytest

import rtkernels as rk
from tests.reference import sampling as reference
from tests.support import FLOATS, Padded, assert_close, assign, device, fetch, host, poisoned


def padded_logits(rng, shape, dtype, shift=0):
    logits = Padded(shape, dtype, shift=shift)
    assign(logits.array, rng.standard_normal(shape) * 3)
    return logits


@pytest.mark.parametrize("rows", [None, [3, -1, 0, 3, 4, 2**32]])
@pytest.mark.parametrize(
    ("dtype", "vocabulary", "words"),
    [("float32", 5000, 157), ("bfloat16", 5000, 100), ("float16", 1001, 40)],
)
def test_bitmask(rng, dtype, vocabulary, words, rows):
    logits = padded_logits(rng, (5, vocabulary), dtype)
    allowed = rng.random((4 if rows else 5, 32 * words)) < 0.5
    allowed[:, 64:128], allowed[:, 128:192] = True, False
    bitmask = device(np.packbits(allowed, axis=1, bitorder="little").view("int32"))
    expected = host(logits.array)
    for row in [0, 3] if rows else range(5):
        expected[row, np.flatnonzero(~allowed[row, :vocabulary])] = -np.inf
    result = rk.apply_token_bitmask(logits.array, bitmask, rows=rows and device(rows))
    assert result is logits.array
    np.testing.assert_array_equal(host(result), expected)
    logits.assert_padding_untouched()


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_penalties_per_request(rng, dtype, index_dtype):
    vocabulary, requests, lengths = 20_001, [2, 0, 0, -1, 1, 3], [700, 0, 301, 9, 40, 9]
    logits = padded_logits(rng, (6, vocabulary), dtype, shift=1)
    history = rng.choice([0, 8191, 8192, 20_000, 20_001, *rng.integers(20_000, size=99)], (3, 700))
    prompt_lens = [100, 50, 0]
    penalties = {"repetition": [1.25, 2, 0.5], "frequency": [0.25, 9, -0.5], "presence": [1, 9, 0]}
    expected = host(logits.array)
    for row in (0, 1, 2, 4):
        request = requests[row]
        seen, start = history[request, : lengths[row]].tolist(), prompt_lens[request]
        own = {name: values[request] for name, values in penalties.items()}
        expected[row] = reference.penalized(expected[row], seen[:start], seen[start:], **own)
    rk.apply_penalties(
        logits.array,
        device(history.T, index_dtype).T,
        lengths=device(lengths, index_dtype),
        requests=device(requests, index_dtype),
        prompt_lens=device(prompt_lens, index_dtype),
        **{name: device(values, "float32") for name, values in penalties.items()},
    )
    assert_close(logits.array, expected, atol=1e-6)
    logits.assert_padding_untouched()


def banned(history, **options):
    """For each row, the tokens that get -inf. No other may change."""
    rows = len(options.get("requests", history))
    arrays = {name: device(v) if isinstance(v, list) else v for name, v in options.items()}
    logits = fetch(
        rk.apply_penalties(device(np.ones((rows, 9)), "float32"), device(history), **arrays)
    )
    assert np.isin(logits, [1, -np.inf]).all()
    return [np.flatnonzero(row < 0).tolist() for row in logits]


HISTORY = [[1, 2, 3, -1], [2, 3, 1, 2], [-1, -1, -1, -1]]


def test_a_word_is_banned_once_the_history_ends_with_its_start():
    assert banned(HISTORY, banned_words=[8, -1, 0, 9]) == [[0, 8]] * 3
    words = [[0, -1, -1], [2, 3, 4], [2, 5, -1], [1, 3, 6], [-1, -1, -1]]
    assert banned(HISTORY, banned_words=words) == [[0, 4], [0, 5], [0]]
    assert banned(HISTORY, banned_words=words, requests=[1, 1], lengths=[1, 2]) == [[0, 5], [0, 4]]
    assert banned(HISTORY, banned_words=[[[3, 7]], [[3, 8]], [[6, -1]]]) == [[7], [], [6]]


def test_stop_tokens_wait_for_the_minimum_length():
    assert banned(HISTORY, stop_tokens=[7, 8], min_tokens=3, prompt_lens=1) == [[7, 8], [], [7, 8]]
    stops = [[6, -1], [7, 8], [5, -1]]
    assert banned(HISTORY, stop_tokens=stops, min_tokens=[3, 5, 0]) == [[], [7, 8], []]
    drafts = {"requests": [0, 0, 0], "lengths": [3, 4, 5]}  # they need not be in the history
    assert banned(HISTORY, stop_tokens=stops, min_tokens=5, **drafts) == [[6], [6], []]


def test_bans_need_no_history():
    assert banned(np.zeros((2, 0), "int32"), banned_words=[[4, -1], [4, 5]]) == [[4], [4]]


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"history": (3, 5)}, ValueError, r"history has shape \[3, 5\]"),
        ({"history": (0, 2**24 + 1), "requests": (4,)}, ValueError, "the limit is 16777216"),
        ({"requests": (3,)}, ValueError, "requests has shape"),
        ({"lengths": -1}, ValueError, "lengths is -1"),
        ({"repetition": 0}, ValueError, "repetition is 0"),
        ({"frequency": np.nan}, ValueError, "frequency is nan"),
        ({"presence": (4,)}, TypeError, "presence has dtype int32"),
        ({"min_tokens": 2}, ValueError, "no stop_tokens"),
        ({"stop_tokens": (3, 2)}, ValueError, "stop_tokens has shape"),
        ({"banned_words": (3, 2, 2)}, ValueError, "banned_words has shape"),
    ],
)
def test_wrong_penalties_are_named(wrong, error, message):
    arguments = {
        name: poisoned(value, "int32") if isinstance(value, tuple) else value
        for name, value in {"history": (4, 5), **wrong}.items()
    }
    with pytest.raises(error, match=message):
        rk.apply_penalties(poisoned((4, 8), "float32"), **arguments)


def test_wrong_bitmasks_are_named():
    logits = poisoned((4, 8), "float32")
    with pytest.raises(TypeError, match="bitmask has dtype int64"):
        rk.apply_token_bitmask(logits, poisoned((4, 1), "int64"))
    with pytest.raises(ValueError, match=r"bitmask has shape \[3, 1\]"):
        rk.apply_token_bitmask(logits, poisoned((3, 1), "int32"))
