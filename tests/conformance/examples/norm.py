import rtkernels as rk
from tests.conformance.examples import Example, random


def rmsnorm(rng, tokens):
    return Example(rk.rmsnorm, random(rng, (tokens, 128)), random(rng, 128), eps=1e-5)


def add_rmsnorm(rng, tokens):
    x, residual = random(rng, (tokens, 128), "float16"), random(rng, (tokens, 128), "float16")
    return Example(rk.add_rmsnorm, x, residual)


def gated_norm(rng, tokens):
    arrays = random(rng, (tokens, 64)), random(rng, (tokens, 64)), random(rng, 64), random(rng, 64)
    return Example(rk.gated_norm, *arrays, kind="layer", group_size=32)


EXAMPLES = [rmsnorm, add_rmsnorm, gated_norm]

_X = rk.Spec((64, 8192), "bfloat16")
_WEIGHT = rk.Spec((8192,), "bfloat16")
FULL_SIZE = [
    Example(rk.add_rmsnorm, _X, _X, _WEIGHT),
    Example(rk.gated_norm, _X, _X, _WEIGHT, _WEIGHT, kind="layer", group_size=1024),
]
