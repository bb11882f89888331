from functools import partial

import torch

import rtkernels as rk
from benchmarks import peers
from benchmarks.harness import Case, Row, randn


def rmsnorm(tokens: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    return Case(
        make_inputs=lambda: (randn(tokens, width, dtype=dtype), randn(width, dtype=dtype)),
        ours=rk.rmsnorm,
        baselines=[peers.flashinfer().rmsnorm],
        read_bytes=2 * (tokens + 1) * width,
        written_bytes=2 * tokens * width,
    )


def add_rmsnorm(tokens: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    """Both sides write the result over x, which is all that FlashInfer can do."""
    fused_add_rmsnorm = peers.flashinfer().fused_add_rmsnorm

    def baseline(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> object:
        fused_add_rmsnorm(x, residual, weight)
        return x, residual

    return Case(
        make_inputs=lambda: [randn(*rows, width, dtype=dtype) for rows in ([tokens], [tokens], [])],
        ours=lambda x, residual, weight: rk.add_rmsnorm(x, residual, weight, out=x),
        baselines=[baseline],
        read_bytes=2 * (2 * tokens + 1) * width,
        written_bytes=4 * tokens * width,
    )


ROWS = [
    Row("rmsnorm/1x4096", 1.0, partial(rmsnorm, 1, 4096)),
    Row("rmsnorm/64x4096", 1.0, partial(rmsnorm, 64, 4096)),
    Row("rmsnorm/16384x8192", 1.1, partial(rmsnorm, 16384, 8192)),
    Row("add_rmsnorm/1x4096", 1.0, partial(add_rmsnorm, 1, 4096)),
    Row("add_rmsnorm/64x4096", 1.0, partial(add_rmsnorm, 64, 4096)),
    Row("add_rmsnorm/16384x8192", 0.99, partial(add_rmsnorm, 16384, 8192)),
]
