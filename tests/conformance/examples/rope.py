import rtkernels as rk
from tests.conformance.examples import Example, random


def rope(rng, tokens):
    q, k = random(rng, (tokens, 4, 64)), random(rng, (tokens, 2, 64))
    positions = rng.integers(100, size=tokens, dtype="int32")
    return Example(rk.rope, q, k, positions, inv_freq=random(rng, 32, "float32"))


EXAMPLES = [rope]

_ARRAYS = [*(rk.Spec((64, heads, 128), "bfloat16") for heads in (32, 8)), rk.Spec((64,), "int32")]
FULL_SIZE = [
    Example(rk.rope, *_ARRAYS, cos_sin=rk.Spec((131072, 128), "float32")),
    Example(rk.rope, *_ARRAYS, inv_freq=rk.Spec((32,), "float64"), interleaved=True),
]
