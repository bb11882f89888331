import numpy as np
import pytest
import torch
from scipy import special, stats

from rtkernels.compat import flashinfer
from tests.compat.support import DEVICE, assert_close, host, ints, normal, tensor

PROBS = np.array([[0.1, 0.4, 0.05, 0.25, 0.2], [0.5, 0.1, 0.3, 0.04, 0.06]])
DRAWS = 300


def generator(seed=0):
    return torch.Generator(DEVICE).manual_seed(seed)


def floats(values):
    return tensor(values, torch.float32)


def kept(*tokens):
    """`PROBS` over only these tokens of each row."""
    probs = PROBS * [np.isin(range(5), own) for own in tokens]
    return probs / probs.sum(1, keepdims=True)


def test_softmax(rng):
    logits = normal(rng, 2, 5, dtype=torch.float32)
    probs = special.softmax(host(logits) / [[0.5], [np.inf]], axis=1)
    assert_close(flashinfer.softmax(logits), special.softmax(host(logits), axis=1))
    assert_close(flashinfer.softmax(logits, floats([0.5, 0])), probs)
    assert_close(flashinfer.softmax(logits, 0.0), np.full((2, 5), 0.2))


def test_filters():
    probs, top = floats(PROBS), kept([1, 3], [0, 1, 2])
    assert_close(flashinfer.top_k_renorm_probs(probs, tensor([2, 3])), top)
    assert_close(flashinfer.top_p_renorm_probs(probs, tensor([0.6, 0.85])), top)
    assert_close(flashinfer.top_k_mask_logits(probs, ints([2, 3])), np.where(top, PROBS, -np.inf))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("sampling_from_probs", {}, PROBS),
        ("sampling_from_logits", {}, PROBS),
        (
            "top_k_sampling_from_probs",
            dict(top_k=[3] * DRAWS + [2] * DRAWS),
            kept([1, 3], [0, 1, 2]),
        ),
        ("min_p_sampling_from_probs", dict(min_p=0.55), kept([1, 3], [0, 2])),
        ("top_p_sampling_from_probs", dict(top_p=[0.7, 0.4]), kept([1, 3, 4], [0])),
        ("top_k_top_p_sampling_from_logits", dict(top_k=[3, 1], top_p=0.7), kept([1, 3], [0])),
        (
            "top_k_top_p_sampling_from_probs",
            dict(top_k=3, top_p=0.7, filter_apply_order="joint"),
            kept([1, 3, 4], [0, 2]),
        ),
    ],
)
def test_draws_follow_the_distribution(name, options, expected):
    x = floats(np.log(PROBS) if "logits" in name else PROBS)
    options = {key: tensor(y) if isinstance(y, list) else y for key, y in options.items()}
    rows = ints([1] * DRAWS + [0] * DRAWS)
    tokens = getattr(flashinfer, name)(x, indices=rows, generator=generator(), **options)
    assert tokens.dtype == torch.int32
    for own, probs in zip(host(tokens).reshape(2, DRAWS)[::-1], expected, strict=True):
        low, high = stats.binom.interval(1 - 1e-6, DRAWS, probs)
        counts = np.bincount(own, minlength=5)
        assert ((low <= counts) & (counts <= high)).all()


def test_a_generator_repeats_and_advances():
    probs, source = floats(np.full((40, 5), 0.2)), generator()
    first, second = (flashinfer.sampling_from_probs(probs, generator=source) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(first, flashinfer.sampling_from_probs(probs, generator=generator()))


@pytest.mark.gpu
def test_replays_draw_new_tokens():
    probs, graph = floats(np.full((40, 5), 0.2)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = flashinfer.sampling_from_probs(probs)
    assert len({graph.replay() or tuple(tokens.tolist()) for _ in range(3)}) == 3


def test_chains_of_drafts():
    drafts, targets = [[1, 2, 3], [4, 0, 1]], [[1, 0, 3, 2], [4, 0, 1, 3]]
    arrays = floats(np.eye(5)[drafts]), ints(drafts), floats(np.eye(5)[targets])
    results = [x.tolist() for x in flashinfer.chain_speculative_sampling(*arrays)]
    assert results == [[[1, 0, -1, -1], [4, 0, 1, 3]], [2, 3], [1, 3]]
    counters = ints([10, 20]), ints([30, 40])
    flashinfer.chain_speculative_sampling(arrays[0].half(), *arrays[1:], *counters)
    assert [x.tolist() for x in counters] == [[12, 23], [31, 43]]


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="probs contains NaN"):
        flashinfer.sampling_from_probs(floats([[np.nan]]), check_nan=True)
    with pytest.raises(ValueError, match="filter_apply_order is 'top_p_first'"):
        flashinfer.top_k_top_p_sampling_from_probs(floats(PROBS), 1, 1.0, None, "top_p_first")
