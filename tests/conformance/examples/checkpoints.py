import numpy as np

import rtkernels as rk
from tests.conformance.examples import Example, random


def import_weight(rng, tokens):
    qweight, zeros = (rng.integers(2**31, size=(rows, 4), dtype="int32") for rows in (64, 2))
    scales = random(rng, (2, 32), "float16")
    return Example(rk.import_weight, qweight, scales, source="awq", zeros=zeros)


def _act_order_linear(x, qweight, scales, g_idx):
    return rk.linear(x, rk.import_weight(qweight, scales, source="gptq", g_idx=g_idx))


def act_order_linear(rng, tokens):
    qweight, scales = rng.integers(2**31, size=(8, 32), dtype="int32"), random(rng, (2, 32))
    g_idx = rng.permutation(np.arange(64, dtype="int32") // 32)
    return Example(_act_order_linear, random(rng, (tokens, 64)), qweight, scales, g_idx)


EXAMPLES = [import_weight, act_order_linear]

FULL_SIZE = [
    Example(
        _act_order_linear,
        rk.Spec((1, 4096), "float16"),
        rk.Spec((512, 4096), "int32"),
        rk.Spec((32, 4096), "float16"),
        rk.Spec((4096,), "int32"),
    )
]
