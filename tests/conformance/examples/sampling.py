import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random


def sample(rng, tokens):
    seeds, top_p = rng.integers(1000, size=tokens, dtype=np.int32), np.full(tokens, 0.9, "float32")
    return Example(
        rk.sample, random(rng, (tokens, 1000)), seed=seeds, offset=3, top_k=50, top_p=top_p
    )


def softmax(rng, tokens):
    return Example(rk.softmax, random(rng, (tokens, 1000)), temperature=0.7)


def filter_logits(rng, tokens):
    top_k = rng.integers(50, size=tokens, dtype=np.int32)
    return Example(rk.filter_logits, random(rng, (tokens, 1000)), top_k=top_k, top_p=0.9)


def filter_probs(rng, tokens):
    return Example(rk.filter_probs, random(rng, (tokens, 1000)), input="logits", min_p=0.1)


def top_k(rng, tokens):
    return Example(rk.top_k, random(rng, (tokens, 1000)), 5)


def token_logprobs(rng, tokens):
    chosen = rng.integers(1000, size=tokens, dtype=np.int32)
    return Example(rk.token_logprobs, random(rng, (tokens, 1000)), chosen, top_k=5)


def apply_token_bitmask(rng, tokens):
    bitmask = rng.integers(-(2**31), 2**31, (tokens, 32), np.int32)
    rows = np.arange(tokens, dtype=np.int32)
    return Example(rk.apply_token_bitmask, random(rng, (tokens, 1000)), bitmask, rows=rows)


def apply_penalties(rng, tokens):
    def integers(limit, *shape):
        return rng.integers(limit, size=shape, dtype=np.int32)

    return Example(
        rk.apply_penalties,
        *(random(rng, (tokens, 1000)), integers(1000, 3, 20)),
        lengths=integers(20, tokens),
        requests=integers(3, tokens),
        prompt_lens=integers(10, 3),
        repetition=1.2,
        frequency=0.5,
        min_tokens=5,
        stop_tokens=integers(1000, 2),
        banned_words=integers(1000, 3, 2, 2),
    )


EXAMPLES = [
    *(sample, softmax, filter_logits, filter_probs),
    *(top_k, token_logprobs, apply_token_bitmask, apply_penalties),
]

LOGITS, TOKENS = rk.Spec((64, 128256), "float32"), rk.Spec((64,), "int32")
FULL_SIZE = [
    Example(rk.sample, LOGITS, seed=0, offset=0),
    Example(rk.sample, rk.Spec((1, 2**21 - 1), "float16"), seed=0, offset=0, input="probs"),
    Example(rk.sample, rk.Spec((256, 128256), "float32"), seed=0, offset=0, top_p=0.9),
    Example(rk.softmax, LOGITS),
    Example(rk.filter_logits, LOGITS, top_p=0.9),
    Example(rk.token_logprobs, LOGITS, TOKENS, top_k=4096),
    Example(rk.apply_token_bitmask, LOGITS, rk.Spec((64, 4008), "int32")),
    Example(rk.apply_penalties, LOGITS, rk.Spec((64, 8192), "int32"), repetition=1.1),
]
