import numpy as np
import pytest

import rtkernels as rk
from tests.ops.sampling.test_sampling import DRAWS, assert_follows
from tests.reference import speculative as reference
from tests.support import Padded, assert_same_bits, assign, device, fetch, host, huge, poisoned, xp

LAST_UNIFORM = 1 - 2**-24


def unpadded(tokens, num_accepted):
    """Each request's tokens as a list, after checking that -1 follows them."""
    tokens, counts = fetch(tokens), fetch(num_accepted) + 1
    np.testing.assert_array_equal(tokens >= 0, np.arange(tokens.shape[1]) < counts[:, None])
    assert tokens.min() >= -1
    return [row[:count].tolist() for row, count in zip(tokens, counts, strict=True)]


def sparse_probs(rng, shape, vocabulary, likely=6):
    """Each row has its mass on the same few tokens, so that drafts are often right."""
    probs = np.zeros((*shape, vocabulary))
    places = [0, vocabulary - 1, *rng.choice(np.arange(1, vocabulary - 1), likely - 2, False)]
    probs[..., places] = rng.dirichlet(np.full(likely, 3), shape)
    return probs, np.array(places)


def assert_follows_model(rng, outputs, model):
    """Carried on by the Markov model from token 0, the first three tokens have its distribution."""
    size, sums = len(model), np.cumsum(model, axis=1)
    codes, last = np.zeros((2, len(outputs)), int)
    for place in range(3):
        drawn = (rng.random((len(outputs), 1)) > sums[last, :-1]).sum(1)
        last = np.array(
            [[*row, *[own] * 3][place] for row, own in zip(outputs, drawn, strict=True)]
        )
        codes = codes * size + last
    assert_follows(codes, np.einsum("a,ab,bc->abc", model[0], model, model).ravel())


def test_uniforms_and_probabilities_of_candidates_in_any_float_dtype(rng):
    probs, places = sparse_probs(rng, (9, 4), 50)
    drafts, probs = device(rng.choice(places, (9, 3))), device(probs, "float32")
    coins = rng.integers(0, 64, (9, 4)) / 64
    candidates = device(np.broadcast_to(places[:4], (9, 4, 4)))
    shares = np.broadcast_to([0.5, 0.25, 0.125, 0.125], (9, 4, 4))

    def results(dtype):
        uniforms = device(coins[:, :3], dtype), device(coins[:, 3], dtype)
        options = dict(candidate_probs=device(shares, dtype), top_p=0.75)
        return (
            unpadded(*rk.verify_draft(drafts, probs, seed=None, offset=None, uniforms=uniforms)),
            unpadded(*rk.verify_draft_candidates(drafts, candidates, **options)),
        )

    assert results("bfloat16") == results("float64") == results("float32")


@pytest.mark.parametrize("has_probs", [True, False])
def test_output_has_the_distribution_of_the_target(rng, has_probs):
    target, drafter = rng.dirichlet(np.full(4, 2), (2, 4))
    chain = np.zeros((DRAWS, 3), int)
    for i in range(2):
        sums = np.cumsum(drafter[chain[:, i]], axis=1)[:, :-1]
        chain[:, i + 1] = (rng.random((DRAWS, 1)) > sums).sum(1) if has_probs else i + 1
    results = rk.verify_draft(
        device(chain[:, 1:]),
        device(target[chain], "float32"),
        seed=1,
        offset=0,
        draft_probs=device(drafter[chain[:, :-1]], "float32") if has_probs else None,
    )
    assert set(fetch(results[1])) == {0, 1, 2}
    assert_follows_model(rng, unpadded(*results), target)


@pytest.mark.parametrize("vocabulary", [1000, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_final_token_follows_a_long_row(rng, vocabulary):
    weights = np.exp(3 * rng.standard_normal(vocabulary))
    row, count = device(weights / weights.sum(), "float32"), DRAWS // 2
    drafts, target = device(np.full((count, 1), weights.argmax())), (count, 2, vocabulary)
    tokens, _ = rk.verify_draft(drafts, xp.broadcast_to(row, target), seed=2, offset=0)
    assert_follows(fetch(tokens)[:, 0], host(row))


@pytest.mark.parametrize("has_probs", [True, False])
@pytest.mark.parametrize(
    ("dtype", "vocabulary", "drafts"),
    [("float32", 1000, 3), ("bfloat16", 20_001, 2), ("float16", 8, 40), ("float32", 1000, 0)],
)
def test_given_uniforms_decide_each_token(rng, dtype, vocabulary, drafts, has_probs):
    batch = 30
    (target, draft), places = sparse_probs(rng, (2, batch, drafts + 1), vocabulary)
    target, draft = device(target, dtype), device(draft, dtype)[:, :drafts]
    tokens, lengths = rng.choice(places, (batch, drafts)), rng.integers(drafts + 1, size=batch)
    coins = device(rng.random((drafts, batch)) ** rng.choice([1, 4, 99], batch), "float32").T
    finals = device(rng.random(batch), "float32")
    *results, passed = rk.verify_draft(
        device(tokens, "int32"),
        target,
        seed=None,
        offset=None,
        draft_probs=draft if has_probs else None,
        num_drafts=device(lengths),
        uniforms=(coins, finals),
        return_passed=True,
    )
    drafted = host(draft) if has_probs else [None] * batch
    rows = zip(tokens, lengths, host(target), drafted, host(coins), host(finals), strict=True)
    expected = [reference.verify_draft(row[:length], *rest) for row, length, *rest in rows]
    assert list(zip(unpadded(*results), fetch(passed), strict=True)) == expected


@pytest.mark.parametrize(
    ("dtype", "vocabulary", "drafts", "shift"),
    [
        ("float32", 1000, 3, 0),
        ("float32", 1000, 0, 0),
        ("bfloat16", 9000, 2, 0),
        pytest.param("float16", 151_936, 2, 1, marks=pytest.mark.gpu),
    ],
)
def test_given_exponentials_decide_the_final_token(rng, dtype, vocabulary, drafts, shift):
    batch = 12
    target, draft = rng.dirichlet(np.ones(vocabulary), (2, batch, drafts + 1))
    target, draft = device(target, dtype), device(draft, dtype)[:, :drafts]
    tokens = rng.integers(vocabulary, size=(batch, drafts))
    coins = device(rng.random(tokens.shape), "float32")
    noise = Padded(target.shape, "float32", shift=shift).array
    *results, passed = rk.verify_draft(
        *(device(tokens), target),
        seed=None,
        offset=None,
        draft_probs=draft,
        uniforms=(coins, None),
        exponentials=assign(noise, rng.standard_exponential(noise.shape)),
        return_passed=True,
    )
    rows = zip(tokens, *map(host, (target, draft, coins, noise)), strict=True)
    expected = [reference.verify_draft(*row) for row in rows]
    assert list(zip(unpadded(*results), fetch(passed), strict=True)) == expected


def test_any_exponentials_give_a_possible_token():
    """Ties; no noise on a token with nothing left; nothing left at all; NaN in either array."""
    target, draft, noise = np.zeros((5, 2, 1000)), np.zeros((5, 1, 1000)), np.ones((5, 2, 1000))
    target[:, 0, [300, 700, 701]] = 1 / 3
    draft[1:3, 0, 300], noise[1, 0, [0, 300]] = 0.5, 0
    draft[2, 0, [700, 701]], noise[2, 0, 701] = 0.5, 0.5
    target[3], noise[4] = np.nan, np.nan
    results = rk.verify_draft(
        *(device([[5]] * 5), device(target, "float32")),
        seed=0,
        offset=0,
        draft_probs=device(draft, "float32"),
        exponentials=device(noise, "float32"),
    )
    assert unpadded(*results) == [[300], [700], [701], [0], [300]]


def test_a_token_outside_the_vocabulary_ends_the_draft():
    target = device(np.broadcast_to(np.eye(4), (4, 4, 4)), "float32")
    drafts = device([[0, 1, 2], [0, -1, 2], [4, 1, 2], [0, 1, 2**32 + 2]])
    results = rk.verify_draft(drafts, target, seed=0, offset=0)
    assert unpadded(*results) == [[0, 1, 2, 3], [0, 1], [0], [0, 1, 2]]


@pytest.mark.parametrize("final", [0.0, LAST_UNIFORM, 1.0, np.nan])
def test_a_sum_that_falls_short_still_gives_a_possible_token(final):
    """The draft is rejected, and little or nothing is left of the target."""
    target, draft = np.zeros((4, 2, 1000)), np.zeros((4, 1, 1000))
    target[:2, 0, [300, 700]] = [0.4999, 0.5]
    draft[:, 0, [300, 700]] = 0.5
    draft[1, 0, 700] = 0.25
    target[3] = np.nan
    uniforms = device(np.full((4, 1), LAST_UNIFORM), "float32"), device([final] * 4, "float32")
    results = rk.verify_draft(
        *(device([[300]] * 4), device(target, "float32")),
        seed=None,
        offset=None,
        draft_probs=device(draft, "float32"),
        uniforms=uniforms,
    )
    outputs = unpadded(*results)
    assert outputs[0] in ([300], [700])
    assert outputs[1] in ([300], [700])
    assert outputs[2:] == [[0], [0]]


def test_each_request_follows_its_own_seed():
    drafts, target = device([[5]] * 4), device(np.full((4, 2, 1000), 1e-3), "float32")

    def finals(seed, offset=0):
        return fetch(rk.verify_draft(drafts, target, seed=seed, offset=offset)[0])[:, 0].tolist()

    assert len({*finals(device([5, 6, 7, 8]))}) == len({*finals(5)}) == 4
    assert finals(device([8, 7, 6, 5]))[::-1] == finals(device([5, 6, 7, 8]))
    assert finals(5, device(1)) == finals(5, 1) != finals(5)


def test_requests_beyond_32_bit_offsets(rng):
    probs, places = sparse_probs(rng, (3, 2), 1000)
    drafts, near = device(places[:3, None]), device(probs, "bfloat16")
    with huge((3, 2, 2**30 + 512), "bfloat16") as whole:
        far = assign(whole[..., :1000], fetch(near))
        assert_same_bits(*(rk.verify_draft(drafts, p, seed=0, offset=0)[0] for p in (far, near)))


CANDIDATES = [[10, 11, 12], [20, 21, 22], [30, 31, -1], [40, 41, 42], [50, 51, 52]]


@pytest.mark.parametrize(
    ("drafts", "options", "expected"),
    [
        ([12, 21, 30, 42], {}, [12, 21, 30, 42, 50]),
        ([12, 21, 30, 42], {"num_drafts": 1}, [12, 20]),
        ([12, 21, -1, 42], {}, [12, 21, 30]),
        ([9, 21, 30, 42], {}, [10]),
        ([11, 22, 30, 40], {"top_p": 0.75}, [11, 20]),
        ([10, 21, 30, 40], {"top_p": 0.0}, [10, 20]),
        ([11, 20, 30, 40], {"top_p": 0.5, "window": 2}, [11, 20, 30, 40]),
        ([10, 21, 30, 40], {"top_p": 0.5, "window": 2}, [10, 21, 30, 40, 50]),
        ([10, 21, 30, 41], {"top_p": 0.5, "window": 2}, [10, 20]),
        ([10, 20, 31, 40], {"top_p": 0.5, "window": 2}, [10, 20, 30]),
        ([10, 22, 30, 40], {"top_p": 0.5, "window": 2}, [10, 20]),
        ([11, 20, 30, 40], {"top_p": 0.5, "window": 0}, [11, 20]),
    ],
)
def test_candidates(drafts, options, expected):
    probs = device([[[0.5, 0.25, 0.125]] * 5], "float32")
    arrays = device([drafts], "int32"), device([CANDIDATES])
    results = rk.verify_draft_candidates(*arrays, candidate_probs=probs, **options)
    assert unpadded(*results) == [expected]


def test_final_candidate_is_drawn_from_those_that_count():
    probs = np.linspace(2, 1, 40) / 60
    tokens, _ = rk.verify_draft_candidates(
        device(np.zeros((DRAWS, 0)), "int32"),
        xp.broadcast_to(device(np.arange(40)), (DRAWS, 1, 40)),
        candidate_probs=xp.broadcast_to(device(probs, "float32"), (DRAWS, 1, 40)),
        top_p=0.9,
        seed=3,
        offset=0,
    )
    kept = probs * (np.cumsum(probs) - probs < 0.9)
    assert_follows(fetch(tokens)[:, 0], kept / kept.sum())


def own_randomness(*shapes):
    given, final, noise = (shape and poisoned(shape, "float32") for shape in [(4, 2), *shapes])
    return dict(seed=None, offset=None, uniforms=(given, final), exponentials=noise)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"draft_tokens": poisoned((4, 1025), "int32")}, ValueError, "the limit is 1024"),
        (lambda: {"target_probs": poisoned((4, 2, 8), "float32")}, ValueError, r"\[4, 3, voc"),
        (lambda: {"draft_probs": poisoned((4, 2, 8), "float16")}, TypeError, "draft_probs has dt"),
        (lambda: {"num_drafts": 3}, ValueError, "num_drafts is 3; expected 0 to 2"),
        (lambda: {"offset": None}, TypeError, "offset is None"),
        (lambda: {"uniforms": (poisoned((4,), "float32"),) * 2}, ValueError, "uniforms is given"),
        (lambda: {"exponentials": poisoned((4, 2, 8), "float32")}, ValueError, "exponentials has"),
        (lambda: own_randomness(None, None), TypeError, r"uniforms\[1\] is None"),
        (lambda: own_randomness((4,), (4, 3, 8)), ValueError, "exponentials is given"),
    ],
)
def test_wrong_arguments_are_named(wrong, error, message):
    arrays = poisoned((4, 2), "int32"), poisoned((4, 3, 8), "float32")
    arguments = {"draft_tokens": arrays[0], "target_probs": arrays[1], "seed": 0, "offset": 0}
    with pytest.raises(error, match=message):
        rk.verify_draft(**{**arguments, **wrong()})


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (0, {}, "candidates has 0 for a place"),
        (2, {"window": -1}, "window is -1"),
        (2, {"top_p": 0.5}, "candidate_probs is None"),
        (2, {"seed": 0, "offset": 0}, "candidate_probs is None"),
    ],
)
def test_wrong_candidates_are_named(count, options, message):
    arrays = poisoned((4, 2), "int32"), poisoned((4, 3, count), "int32")
    with pytest.raises(ValueError, match=message):
        rk.verify_draft_candidates(*arrays, **options)
