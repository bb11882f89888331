import rtkernels as rk
from tests.conformance.examples import Example, distinct, random


def gather_rows(rng, tokens):
    return Example(
        rk.gather_rows, random(rng, (7, 128)), rng.integers(7, size=tokens, dtype="int32")
    )


def scatter_rows(rng, tokens):
    x, destination = random(rng, (tokens, 128)), random(rng, (40, 128))
    return Example(rk.scatter_rows, x, distinct(rng, tokens, 40), destination)


def pack_bits(rng, tokens):
    return Example(rk.pack_bits, rng.random((tokens, 50)) < 0.5)


EXAMPLES = [gather_rows, scatter_rows, pack_bits]

_INDICES = rk.Spec((64,), "int32")
FULL_SIZE = [
    Example(rk.gather_rows, rk.Spec((128256, 4096), "bfloat16"), _INDICES),
    Example(
        rk.scatter_rows, rk.Spec((64, 4096), "bfloat16"), _INDICES, rk.Spec((99, 4096), "bfloat16")
    ),
    Example(rk.pack_bits, rk.Spec((2**20,), "bool"), indptr=_INDICES),
]
