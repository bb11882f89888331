import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, distinct, random


def causal_conv1d(rng, tokens):
    arrays = random(rng, (tokens, 16)), random(rng, (16, 4)), random(rng, (4, 5, 16))
    return Example(
        rk.causal_conv1d,
        *(*arrays, distinct(rng, 3, 4)),
        activation="silu",
        cu_seqlens=np.array([0, tokens // 3, tokens // 3, tokens], "int32"),
        has_initial_state=np.array([True, True, False]),
        num_accepted=np.array([1, 0, 2], "int32"),
    )


EXAMPLES = [causal_conv1d]

_X, _WEIGHT = rk.Spec((8192, 8192), "bfloat16"), rk.Spec((8192, 4), "bfloat16")
_OPTIONS = dict(activation="silu", cu_seqlens=rk.Spec((9,), "int32"))
FULL_SIZE = [
    Example(rk.causal_conv1d, _X, _WEIGHT, rk.Spec((8, 3, 8192), "bfloat16"), **_OPTIONS),
    Example(rk.causal_conv1d, _X, _WEIGHT, channels_first=True, **_OPTIONS),
]
