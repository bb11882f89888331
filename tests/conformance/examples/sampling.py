import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random


def sample(rng, tokens):
    seeds, top_p = rng.integers(1000, size=tokens, dtype=np.int32), np.full(tokens, 0.9, "float32")
    return Example(
        rk.sample, random(rng, (tokens, 1000)), seed=seeds, offset=3, top_k=50, top_p=top_p
    )


EXAMPLES = [sample]

FULL_SIZE = [
    Example(rk.sample, rk.Spec((64, 128256), "float32"), seed=0, offset=0),
    Example(rk.sample, rk.Spec((1, 2**21 - 1), "float16"), seed=0, offset=0, input="probs"),
]
