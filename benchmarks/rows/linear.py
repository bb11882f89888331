from functools import partial

import torch

import rtkernels as rk
from benchmarks.harness import Case, Row, randn


def linear(tokens: int, features: int, depth: int) -> Case:
    return Case(
        make_inputs=lambda: (randn(tokens, depth), randn(features, depth)),
        ours=rk.linear,
        baselines=[torch.nn.functional.linear],
        read_bytes=2 * (tokens + features) * depth,
        flops=2 * tokens * features * depth,
    )


ROWS = [
    Row("linear/1x4096x4096", 1.15, partial(linear, 1, 4096, 4096)),
    Row("linear/1x28672x4096", 1.03, partial(linear, 1, 28672, 4096)),
    Row("linear/16x28672x4096", 1.03, partial(linear, 16, 28672, 4096)),
    Row("linear/16x4096x14336", 1.05, partial(linear, 16, 4096, 14336)),
]
