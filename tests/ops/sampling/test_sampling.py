import numpy as np
import pytest
from scipy import special

import rtkernels as rk
from tests.reference import sampling as reference
from tests.support import (
    FLOATS,
    ON_GPU,
    Padded,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
    poisoned,
    xp,
)

DRAWS = 100_000 if ON_GPU else 2000
VOCABULARY = 1000  # three whole chunks and a part


def draw(x, count=DRAWS, row=0, **options):
    rows = device(np.full(count, row), "int32")
    return fetch(rk.sample(x, **{"seed": 1, "offset": 0, "rows": rows, **options}))


def assert_follows(tokens, probabilities):
    """No token is impossible, and a chi-square test passes, with rare tokens pooled."""
    assert probabilities[tokens].all()
    order = np.argsort(-probabilities)[: np.count_nonzero(probabilities)]
    expected = probabilities[order] * tokens.size
    observed = np.bincount(tokens, minlength=probabilities.size)[order]
    pools = np.minimum(np.cumsum(expected) - expected, tokens.size - 25) // 25
    starts = np.flatnonzero(np.diff(pools, prepend=-1))
    expected, observed = np.add.reduceat(expected, starts), np.add.reduceat(observed, starts)
    if expected.size > 1:
        statistic = ((observed - expected) ** 2 / expected).sum()
        assert special.chdtrc(expected.size - 1, statistic) > 1e-5


def as_input(logits, input, dtype="float32"):
    return device(special.softmax(logits, axis=-1) if input == "probs" else logits, dtype)


OPTIONS = [
    {},
    {"temperature": 0.6},
    {"temperature": 0.0, "top_k": 9, "top_p": 0.5},
    {"top_k": 3},
    {"top_k": 200, "temperature": 3.0},
    {"top_p": 0.9},
    {"top_p": 0.1, "temperature": 4.0},
    {"min_p": 0.1},
    {"top_k": 20, "top_p": 0.6, "temperature": 2.0},
    {"top_k": 20, "top_p": 0.1, "temperature": 2.0, "joint": True},
    {"top_k": 60, "top_p": 0.8, "min_p": 0.3, "temperature": 2.5},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("input", "dtype"), [("logits", "float32"), ("logits", "bfloat16"), ("probs", "float16")]
)
def test_tokens_follow_the_filtered_distribution(rng, input, dtype, options):
    x = as_input(rng.standard_normal((1, VOCABULARY)) * 2, input, dtype)
    expected = reference.distribution(host(x)[0], input=input, **options)
    assert_follows(draw(x, input=input, **options), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("input", "vocabulary"), [("logits", 151_936), ("probs", 50_257)])
def test_distribution_over_a_real_vocabulary(rng, input, vocabulary, options):
    x = as_input(rng.standard_normal((1, vocabulary)) * 3, input)
    expected = reference.distribution(host(x)[0], input=input, **options)
    assert_follows(draw(x, 20_000, input=input, **options), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("top_k", [1, 2, 7, 30])
def test_top_k_keeps_exactly_its_tokens(rng, dtype, top_k):
    """Heat makes every kept token as likely, so all of them turn up."""
    for scale, shift in [(1, 0), (1e-3, 0), (1, -100), (0.01, 1)]:
        x = device(rng.standard_normal((1, VOCABULARY)) * scale + shift, dtype)
        kept = np.flatnonzero(reference.distribution(host(x)[0], top_k=top_k))
        tokens = draw(x, 15 * kept.size, top_k=top_k, temperature=1e6)
        np.testing.assert_array_equal(np.unique(tokens), kept)


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(1, "float32"), (50_257, "float16"), (2**21 if ON_GPU else 300_000, "bfloat16")],
)
def test_smallest_odd_and_largest_vocabulary(rng, vocabulary, dtype):
    x = normal(rng, (2, vocabulary), dtype)
    assign(x[1, -1:], 30.0)
    greedy = rk.sample(x, seed=0, offset=0, temperature=0.0)
    np.testing.assert_array_equal(fetch(greedy), host(x).argmax(1))
    for options in [{"top_k": 50, "top_p": 0.5}, {"top_p": 0.01}, {"top_k": 9000}]:
        tokens = fetch(rk.sample(x, seed=0, offset=0, **options))
        assert reference.distribution(host(x)[0], **options)[tokens[0]] > 0
        assert tokens[1] == vocabulary - 1


def spread(values, fill=-np.inf):
    """A row with the values in different chunks, and where they are."""
    row, places = np.full((1, VOCABULARY), fill), np.array([700, 3, 999, 256, 255])[: len(values)]
    row[0, places] = values
    return row, places


TIES = [
    ([5, 4, 4, 4, 0], {"top_k": 2}, 4),
    ([5, 4, 4, 4, 0], {"top_p": 0.5}, 4),
    ([5, 4, 4, 4, 0], {"top_k": 2, "top_p": 0.5, "joint": True}, 4),
    ([5, 5, 4, 4, 0], {"top_p": 0.0}, 2),
    ([5, 5, 4, 4, 0], {"min_p": 1.0}, 2),
    ([1, 0.0, -0.0, -1], {"top_k": 2}, 3),
    ([0.5, 0.0, -0.0, -0.1], {"top_p": 0.3}, 1),
    ([1, 1, 1], {"top_k": 500}, 3),
    ([np.inf, np.inf, 7], {"top_p": 0.9}, 2),
    ([0.5, 0.25, 0.25], {"input": "probs", "top_p": 0.5}, 1),
    ([0.5, 0.25, 0.125], {"input": "probs", "min_p": 0.5}, 2),
    ([8, 4, np.nan, -1], {"input": "probs"}, 2),
]


@pytest.mark.parametrize(("values", "options", "kept"), TIES)
def test_ties_at_a_cut_all_stay(values, options, kept):
    row, places = spread(values, 0.0 if "input" in options else -np.inf)
    assert set(draw(device(row, "bfloat16"), 200, **options)) == set(places[:kept])


def test_greedy_takes_the_first_of_equals():
    row, _ = spread([2, 1, 2, 2, 2], fill=0.0)
    assert draw(device(row, "bfloat16"), 1, temperature=0.0) == [255]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.0}, {"top_k": 5, "top_p": 0.5}], ids=str)
def test_rows_with_one_possible_token_or_none(options):
    x = np.full((4, 100_000), -np.inf)
    x[1:3] = np.nan
    x[2:, 50_001] = -1e30
    tokens = rk.sample(device(x, "float32"), seed=0, offset=0, **options)
    assert fetch(tokens).tolist() == [0, 0, 50_001, 50_001]


def test_options_per_row_equal_separate_calls(rng):
    x = normal(rng, (24, VOCABULARY), "bfloat16", scale=2)
    options = {
        "seed": device(rng.integers(-(2**63), 2**63, 24), "int64"),
        "offset": device(rng.integers(0, 100, 24), "int32"),
        "temperature": device(rng.choice([0.0, 0.7, 1.0], 24), "float32"),
        "top_k": device(rng.choice([0, 1, 40, 2**40], 48), "int64")[::2],
        "top_p": device(rng.choice([0.3, 0.9, 1.0], 24), "float32"),
        "min_p": device(rng.choice([0.0, 0.2], 24), "float32"),
    }
    together = fetch(rk.sample(x, **options))
    for row, token in enumerate(together):
        alone = {name: fetch(values)[row].item() for name, values in options.items()}
        assert fetch(rk.sample(x[row : row + 1], **alone)) == [token]


def test_arrays_out_of_range_count_as_the_nearest_end(rng):
    x = normal(rng, (1, VOCABULARY), "float32")
    for name, wild, nearest in [
        ("temperature", -1.0, 0.0),
        ("top_k", -1, 0),
        ("top_p", -1.0, 0.0),
        ("top_p", 2.0, 1.0),
        ("min_p", -1.0, 0.0),
        ("min_p", 2.0, 1.0),
    ]:
        array = device(wild, "int32" if name == "top_k" else "float32")
        assert (draw(x, 20, **{name: array}) == draw(x, 20, **{name: nearest})).all()


def test_each_row_follows_its_own_seed():
    x = device(np.zeros((4, VOCABULARY)), "float32")
    seeds = np.array([5, 6, 7, 5 + 2**32])
    tokens = fetch(rk.sample(x, seed=device(seeds), offset=0))
    assert len(set(tokens)) == 4
    assert (fetch(rk.sample(x, seed=device(seeds[::-1]), offset=0)) == tokens[::-1]).all()
    assert len(set(fetch(rk.sample(x, seed=device([5] * 4), offset=0)))) == 1
    assert len(set(fetch(rk.sample(x, seed=device(5), offset=0)))) == 4


def test_successive_offsets_are_independent():
    x = device(np.zeros((1, VOCABULARY)), "float32")
    offsets = device(np.arange(DRAWS))
    tokens = draw(x, seed=device(np.ones(DRAWS), "int32"), offset=offsets)
    assert_follows(tokens, np.full(VOCABULARY, 1 / VOCABULARY))
    assert_follows(tokens[::2] // 125 * 8 + tokens[1::2] // 125, np.full(64, 1 / 64))


def test_random_numbers_are_philox():
    """Among equal tokens of one chunk, the one with the least random number wins."""
    known_answer = (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)  # from Random123
    assert reference.philox((0, 0, 0, 0), (0, 0)) == known_answer
    x = device(np.zeros((3, 200)), "float32")
    tokens = fetch(rk.sample(x, seed=2**64 - 2, offset=7 * 2**32 + 9))
    for row, token in enumerate(tokens):
        numbers = [reference.philox((9, 7, row, i), (2**32 - 2, 2**32 - 1))[0] for i in range(200)]
        assert token == np.argmin(numbers)


def test_a_seed_keeps_its_tokens():
    """Users replay seeds, so these must not change. Most come after a rejected draw."""
    x = device(2 * np.sin(np.arange(VOCABULARY) ** 2)[None], "float32")
    assert draw(x, 12, top_p=0.3).tolist() == [
        465,
        489,
        245,
        852,
        94,
        131,
        740,
        746,
        79,
        339,
        225,
        145,
    ]


def mixed_filters(rng, rows):
    return {
        "temperature": device(rng.choice([0.0, 0.7, 1.0, 1.0], rows), "float32"),
        "top_k": device(rng.choice([0, 0, 40, 5000], rows), "int32"),
        "top_p": device(rng.choice([0.3, 0.9, 1.0], rows), "float32"),
        "min_p": device(rng.choice([0.0, 0.0, 0.01], rows), "float32"),
    }


@pytest.mark.hopper
@pytest.mark.parametrize("vocabulary", [128_256, 151_937])
def test_a_large_batch_draws_what_small_ones_do(rng, vocabulary):
    """On Hopper they take different kernels."""
    results, few = (640, 32) if ON_GPU else (16, 4)  # more than L2 holds, and less
    x = normal(rng, (4, vocabulary), "float32", scale=3)
    assign(x[3], -np.inf)
    options = mixed_filters(rng, results)
    del options["top_k"]
    options |= {"seed": device(np.arange(results)), "rows": device(rng.integers(-1, 4, results))}
    together = rk.sample(x, offset=0, **options)
    for first in range(0, results, few):
        part = {name: values[first : first + few] for name, values in options.items()}
        assert_same_bits(rk.sample(x, offset=0, **part), together[first : first + few])


@pytest.mark.gpu
def test_graph_replay_draws_fresh_numbers(rng):
    x, offset = normal(rng, (8, VOCABULARY), "float32"), device(0)
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        tokens = rk.sample(x, seed=3, offset=offset, top_p=0.9)
        graph = stream.end_capture()
        for step in range(3):
            assign(offset, step)
            graph.launch()
            assert_same_bits(tokens, rk.sample(x, seed=3, offset=step, top_p=0.9))


@pytest.mark.parametrize("shift", [0, 1])
def test_views_give_the_same_tokens(rng, shift):
    x, out = Padded((9, VOCABULARY), "float16", shift=shift), Padded((9, 1), "int32")
    assign(x.array, rng.standard_normal(x.array.shape))
    options = {"seed": 2, "offset": 0, "top_k": 300, "top_p": 0.7}
    rk.sample(x.array, out=out.array[:, 0], **options)
    assert_same_bits(out.array[:, 0], rk.sample(device(fetch(x.array)), **options))
    out.assert_padding_untouched()


def test_rows_pick_repeat_and_skip(rng):
    x = normal(rng, (3, VOCABULARY), "float32")
    rows = device([2, -1, 0, 2, 3, 2**32], "int64")
    first, _, last = host(x).argmax(1)
    tokens = rk.sample(x, seed=0, offset=0, temperature=0.0, rows=rows)
    assert fetch(tokens).tolist() == [last, -1, first, last, -1, -1]


def test_rows_beyond_32_bit_offsets(rng):
    values = device(rng.standard_normal((3, VOCABULARY)), "bfloat16")
    with huge((3, 2**31 + 1024), "bfloat16") as whole:
        x = assign(whole[:, :VOCABULARY], fetch(values))
        assert_same_bits(rk.sample(x, seed=0, offset=0), rk.sample(values, seed=0, offset=0))


def test_empty_batch():
    tokens = rk.sample(poisoned((0, VOCABULARY), "float32"), seed=0, offset=0)
    assert (tokens.shape, tokens.dtype) == ((0,), np.int32)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"x": poisoned((8,), "float32")}, ValueError, r"x has shape \[8\]"),
        (lambda: {"x": poisoned((4, 0), "float32")}, ValueError, "x has rows of 0 tokens"),
        (lambda: {"x": poisoned((0, 2**21 + 1), "float32")}, ValueError, "expected 1 to 2097152"),
        (lambda: {"x": poisoned((8, 4), "float32").T}, ValueError, "must be contiguous"),
        (lambda: {"input": "scores"}, ValueError, "input is 'scores'; expected 'logits' or"),
        (lambda: {"seed": 2**64}, ValueError, "seed is 18446744073709551616"),
        (lambda: {"offset": None}, TypeError, "offset is None"),
        (lambda: {"temperature": -1.0}, ValueError, "temperature is -1.0"),
        (lambda: {"top_k": 0.5}, TypeError, "top_k is 0.5"),
        (lambda: {"top_k": -2}, ValueError, "top_k is -2"),
        (lambda: {"top_k": poisoned((4,), "float32")}, TypeError, "top_k has dtype float32"),
        (lambda: {"top_p": float("nan")}, ValueError, "top_p is nan; expected 0 to 1"),
        (lambda: {"top_p": poisoned((3,), "float32")}, ValueError, r"top_p has shape \[3\]"),
        (lambda: {"min_p": 1.5}, ValueError, "min_p is 1.5"),
        (lambda: {"rows": poisoned((2, 2), "int32")}, ValueError, "rows has shape"),
        (lambda: {"out": poisoned((4,), "int64")}, TypeError, "out has dtype int64"),
    ],
)
def test_wrong_arguments_are_named(wrong, error, message):
    with pytest.raises(error, match=message):
        rk.sample(**{"x": poisoned((4, 8), "float32"), "seed": 0, "offset": 0, **wrong()})
