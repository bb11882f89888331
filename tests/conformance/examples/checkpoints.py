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


def _act_order_values(qweight, scales, g_idx):
    weight = rk.import_weight(qweight, scales, source="gptq", g_idx=g_idx)
    return rk.dequantize(weight, dtype="float32")


def act_order_values(rng, tokens):
    return Example(_act_order_values, *act_order_linear(rng, tokens).args[1:])


def _wint2_linear(x, qweight, scales, group_scales, line):
    lines = dict(zeros=line, code_scales=line)
    weight = rk.import_weight(
        qweight, scales, source="wint2", bits=2, group_scales=group_scales, **lines
    )
    return rk.linear(x, weight)


def wint2_linear(rng, tokens):
    qweight, group_scales = (rng.integers(256, size=(rows, 32), dtype="uint8") for rows in (32, 1))
    tensors = qweight, random(rng, 32), group_scales, 100 * rng.random(32, "float32")
    return Example(_wint2_linear, random(rng, (tokens, 128)), *tensors)


EXAMPLES = [import_weight, act_order_linear, act_order_values, wint2_linear]

FULL_SIZE = [
    Example(
        _act_order_linear,
        rk.Spec((1, 4096), "float16"),
        rk.Spec((512, 4096), "int32"),
        rk.Spec((32, 4096), "float16"),
        rk.Spec((4096,), "int32"),
    ),
    Example(
        _wint2_linear,
        rk.Spec((1, 4096), "bfloat16"),
        rk.Spec((1024, 4096), "uint8"),
        rk.Spec((4096,), "bfloat16"),
        rk.Spec((32, 4096), "uint8"),
        rk.Spec((4096,), "float32"),
    ),
]
