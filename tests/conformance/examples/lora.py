import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random


def add_lora(rng, tokens):
    return Example(
        rk.add_lora,
        *(random(rng, (tokens, 24)), random(rng, (tokens, 32))),
        *(random(rng, (3, 16, 32)), random(rng, (3, 24, 8)), rng.integers(-1, 3, tokens, "int32")),
        scales=random(rng, 3, "float32"),
        ranks=np.array([8, 3, 4], "int32"),
        parts=(16, 8),
    )


def add_lora_of_experts(rng, tokens):
    return Example(
        rk.add_lora,
        *(random(rng, (tokens, 8)), random(rng, (tokens, 32))),
        *(random(rng, (3, 2, 8, 32)), random(rng, (3, 2, 8, 8)), np.array([2, 0, 1], "int32")),
        offsets=np.array([0, tokens // 3, tokens // 2], "int32"),
        tokens=rng.integers(-1, 3, tokens, "int32"),
    )


EXAMPLES = [add_lora, add_lora_of_experts]


def _qkv(tokens, adapters, rank):
    shapes = (tokens, 6144), (tokens, 4096), (adapters, 3 * rank, 4096), (adapters, 6144, rank)
    arrays = (rk.Spec(shape, "bfloat16") for shape in shapes)
    return Example(rk.add_lora, *arrays, rk.Spec((tokens,), "int32"), parts=(4096, 1024, 1024))


FULL_SIZE = [_qkv(64, 16, 16), _qkv(4096, 8, 64)]
