import numpy as np
import pytest
from scipy import special

import rtkernels as rk
from tests.ops.sampling.test_sampling import (
    OPTIONS,
    TIES,
    VOCABULARY,
    as_input,
    mixed_filters,
    spread,
)
from tests.reference import sampling as reference
from tests.support import (
    FLOATS,
    Padded,
    assert_close,
    assert_same_bits,
    assign,
    device,
    fetch,
    host,
    huge,
    normal,
    poisoned,
)

RTOL = 2e-5  # an approximate exponential of a product that is up to 50


def distributions(x, **options):
    return np.stack([reference.distribution(row, **options) for row in host(x)])


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(1, "float32"), (VOCABULARY, "bfloat16"), (50_257, "float16")]
    + [
        pytest.param(vocabulary, dtype, marks=pytest.mark.hopper)
        for vocabulary, dtype in [(128_256, "float32"), (262_400, "bfloat16")]
    ]
    + [pytest.param(2**21, "float16", marks=pytest.mark.gpu)],
)
def test_softmax(rng, vocabulary, dtype):
    x, out = normal(rng, (4, vocabulary), dtype, scale=3), poisoned((4, vocabulary), "float32")
    temperatures = [0.7, 1.0, 0.0, np.inf]
    rk.softmax(x, temperature=device(temperatures, "float32"), out=out)
    rows = zip(host(x), temperatures, strict=True)
    assert_close(out, [reference.distribution(r, temperature=t) for r, t in rows], rtol=RTOL)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("function", [rk.softmax, rk.filter_logits])
def test_rows_with_one_possible_token_or_none(function, temperature):
    x, expected = np.full((5, 100_000), -np.inf), np.zeros((5, 100_000))
    x[1:3] = np.nan
    x[2:4, 50_001] = -1e30
    x[4, [7, 9, 70_000, 80_000]] = [5, np.inf, np.inf, 6]
    expected[2:4, 50_001] = 1
    expected[4, [9, 70_000]] = [0.5, 0.5] if temperature else [1, 0]
    if function is rk.softmax:
        assert_close(rk.softmax(device(x, "float32"), temperature=temperature), expected)
    else:
        logits = fetch(rk.filter_logits(device(x, "float32"), temperature=temperature, top_p=0.9))
        np.testing.assert_array_equal(logits != -np.inf, expected > 0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("input", "dtype", "vocabulary"),
    [
        ("logits", "float32", VOCABULARY),
        ("logits", "bfloat16", VOCABULARY),
        ("probs", "float16", VOCABULARY),
        pytest.param("logits", "bfloat16", 151_936, marks=pytest.mark.gpu),
    ],
)
def test_filters_keep_what_sample_draws_from(rng, input, dtype, vocabulary, options):
    x = as_input(rng.standard_normal((5, vocabulary)) * 2, input, dtype)
    expected = distributions(x, input=input, **options)
    assert_close(rk.filter_probs(x, input=input, **options), expected, rtol=RTOL)
    if input == "logits":
        scaled = host(x) / (options.get("temperature") or 1)
        assert_close(rk.filter_logits(x, **options), np.where(expected > 0, scaled, -np.inf))


@pytest.mark.parametrize("top_p", [0.001, 0.5, 0.999])
@pytest.mark.parametrize("scale", [1e-3, 3])
def test_top_p_over_a_long_row_is_exact_but_for_rounding(rng, scale, top_p):
    x = normal(rng, (1, 100_000), "float32", scale)
    kept = fetch(rk.filter_logits(x, top_p=top_p)) > -np.inf
    assert kept[distributions(x, top_p=top_p - 3e-5) > 0].all()
    assert not kept[distributions(x, top_p=top_p + 3e-5) == 0].any()


@pytest.mark.parametrize(("values", "options", "kept"), TIES)
def test_ties_at_a_cut_all_stay(values, options, kept):
    row, places = spread(values, 0.0 if "input" in options else -np.inf)
    probs = rk.filter_probs(device(row, "bfloat16"), **{"input": "logits", **options})
    assert set(np.flatnonzero(fetch(probs))) == set(places[:kept])


@pytest.mark.parametrize("top_k", [lambda: -1, lambda: device([-1] * 3)], ids=["number", "array"])
def test_a_top_k_of_minus_one_keeps_all(rng, top_k):
    x = normal(rng, (3, VOCABULARY), "float32")
    assert_same_bits(rk.filter_logits(x, top_k=top_k()), x)
    assert_same_bits(rk.sample(x, seed=1, offset=0, top_k=top_k()), rk.sample(x, seed=1, offset=0))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_options_in_any_float_dtype(rng, dtype):
    x = normal(rng, (3, VOCABULARY), "float32")
    options = dict(temperature=[0.5, 1, 2], top_p=[0.75, 1, 0.5], min_p=[0, 0.125, 0.25])
    results = (
        rk.filter_logits(x, **{name: device(values, kind) for name, values in options.items()})
        for kind in (dtype, "float32")
    )
    assert_same_bits(*results)


def test_options_per_row_equal_separate_calls(rng):
    x = normal(rng, (24, VOCABULARY), "bfloat16", scale=2)
    options = {
        "temperature": device(rng.choice([0.0, 0.7, 1.0], 24), "float32"),
        "top_k": device(rng.choice([0, 1, 40, 2**40], 48), "int64")[::2],
        "top_p": device(rng.choice([0.3, 0.9, 1.0], 24), "float32"),
        "min_p": device(rng.choice([0.0, 0.2], 24), "float32"),
    }
    together = rk.filter_logits(x, **options)
    for row in range(24):
        alone = {name: fetch(values)[row].item() for name, values in options.items()}
        assert_same_bits(rk.filter_logits(x[row : row + 1], **alone), together[row : row + 1])


@pytest.mark.hopper
@pytest.mark.parametrize(("vocabulary", "dtype"), [(50_257, "float32"), (151_936, "bfloat16")])
def test_a_large_batch_is_cut_where_small_ones_are(rng, vocabulary, dtype):
    """On Hopper they give a row to different numbers of blocks."""
    sms = rk.device_info().multiprocessors
    x, options = normal(rng, (sms + 2, vocabulary), dtype, scale=3), mixed_filters(rng, sms + 2)
    assign(x[5], -np.inf)
    together = rk.filter_probs(x, input="logits", **options)
    for rows in (slice(sms // 8), slice(5, 5 + sms // 8), slice(2, sms)):
        part = {name: values[rows] for name, values in options.items()}
        assert_same_bits(rk.filter_probs(x[rows], input="logits", **part), together[rows])


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("function", [rk.softmax, rk.filter_probs])
def test_in_place_on_a_view(rng, function, shift):
    x = Padded((3, VOCABULARY), "float32", shift=shift)
    assign(x.array, rng.random(x.array.shape))
    expected = function(device(fetch(x.array)), temperature=0.5)
    assert_same_bits(function(x.array, temperature=0.5, out=x.array), expected)
    x.assert_padding_untouched()


@pytest.mark.parametrize(
    "function",
    [
        rk.softmax,
        lambda x: rk.filter_logits(x, top_k=9),
        lambda x: rk.top_k(x, 9)[1],
        lambda x: rk.token_logprobs(x, device([1, 2, 3]))[0],
        lambda x: rk.apply_token_bitmask(x, device(np.full((3, 32), 99), "int32")),
        lambda x: rk.apply_penalties(x, device([[1], [2], [3]]), presence=1.0),
    ],
)
def test_rows_beyond_32_bit_offsets(rng, function):
    values = normal(rng, (3, VOCABULARY), "bfloat16")
    with huge((3, 2**31 + 1024), "bfloat16") as whole:
        x = assign(whole[:, :VOCABULARY], fetch(values))
        assert_same_bits(function(x), function(values))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("top_k", [0, 5])
def test_token_logprobs(rng, dtype, top_k):
    logits = rng.standard_normal((6, VOCABULARY)) * 9
    logits[3, 5], logits[4] = np.nan, -np.inf
    x, tokens = device(logits, dtype), [0, VOCABULARY - 1, -1, 5, 7, 2**32]
    chosen, top, ids = rk.token_logprobs(x, device(tokens), top_k=top_k)
    cleaned = np.fmax(host(x), -np.inf)
    with np.errstate(invalid="ignore"):
        expected = np.fmax(cleaned - special.logsumexp(cleaned, axis=1, keepdims=True), -np.inf)
    assert_close(chosen, [expected[0, 0], expected[1, -1], *[-np.inf] * 4], atol=2e-6)
    np.testing.assert_array_equal(fetch(ids), reference.top_k(host(x), top_k))
    assert_close(top, np.take_along_axis(expected, fetch(ids), 1), atol=2e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: rk.softmax(x[0]), ValueError, r"logits has shape \[8\]"),
        (lambda x: rk.softmax(x[:, :0]), ValueError, "logits has rows of 0 tokens"),
        (lambda x: rk.softmax(x, temperature=-1), ValueError, "temperature is -1"),
        (lambda x: rk.softmax(x, out=x), TypeError, "out has dtype float16"),
        (lambda x: rk.filter_logits(x, top_k=-2), ValueError, "top_k is -2"),
        (lambda x: rk.filter_probs(x, top_p=2), ValueError, "top_p is 2"),
        (lambda x: rk.filter_probs(x, min_p=device([0] * 4)), TypeError, "min_p has dtype int64"),
        (lambda x: rk.token_logprobs(x, device([0])), ValueError, r"tokens has shape \[1\]"),
        (lambda x: rk.token_logprobs(x, device([0] * 4), top_k=9), ValueError, "top_k is 9"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(poisoned((4, 8), "float16"))
