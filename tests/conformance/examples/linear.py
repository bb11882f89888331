import rtkernels as rk
from tests.conformance.examples import Example, random


def linear(rng, tokens):
    return Example(
        rk.linear, random(rng, (tokens, 64)), random(rng, (48, 64)), bias=random(rng, 48)
    )


EXAMPLES = [linear]


def _halves(*shape):
    return rk.Spec(shape, "bfloat16")


FULL_SIZE = [
    Example(rk.linear, _halves(1, 7168), _halves(256, 7168), out_dtype="float32"),
    Example(rk.linear, _halves(4096, 4096), _halves(28672, 4096), activation="silu", gated=True),
]
