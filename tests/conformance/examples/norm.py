import rtkernels as rk
from tests.conformance.examples import Example, random


def rmsnorm(rng, tokens):
    return Example(rk.rmsnorm, random(rng, (tokens, 128)), random(rng, 128), eps=1e-5)


def add_rmsnorm(rng, tokens):
    x, residual = random(rng, (tokens, 128), "float16"), random(rng, (tokens, 128), "float16")
    return Example(rk.add_rmsnorm, x, residual)


EXAMPLES = [rmsnorm, add_rmsnorm]

_X = rk.Spec((64, 8192), "bfloat16")
FULL_SIZE = [Example(rk.add_rmsnorm, _X, _X, rk.Spec((8192,), "bfloat16"))]
