from functools import partial

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn


def gated_activation(tokens: int, width: int = 14336, dtype: torch.dtype = torch.bfloat16) -> Case:
    return Case(
        make_inputs=lambda: (randn(tokens, 2 * width, dtype=dtype),),
        ours=rk.gated_activation,
        baselines=[peers.flashinfer().silu_and_mul],
        read_bytes=4 * tokens * width,
        written_bytes=2 * tokens * width,
    )


ROWS = [
    Row("gated_activation/1", 1.5, partial(gated_activation, 1)),
    Row("gated_activation/64", 1.1, partial(gated_activation, 64)),
    Row("gated_activation/8192", 0.99, partial(gated_activation, 8192)),
]
