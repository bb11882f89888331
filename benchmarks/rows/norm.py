import dataclasses
import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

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


def against_floor(
    ours: Callable[..., object], reference: Callable[..., object], *shapes: tuple[int, ...]
) -> Case:
    """For an op that reads arrays of these shapes, and writes one like the first."""
    sizes = [2 * math.prod(shape) for shape in shapes]
    return Case(
        make_inputs=lambda: [randn(*shape) for shape in shapes],
        ours=ours,
        baselines=[],
        reference=reference,
        read_bytes=sum(sizes),
        written_bytes=sizes[0],
    )


def layernorm(tokens: int, width: int) -> Case:
    def reference(x: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, [width], *factors)

    return against_floor(rk.layernorm, reference, (tokens, width), (width,), (width,))


def add_layernorm(tokens: int, width: int) -> Case:
    def reference(x: torch.Tensor, residual: torch.Tensor, *factors: torch.Tensor) -> object:
        return functional.layer_norm(x + residual, [width], *factors), x + residual

    case = against_floor(rk.add_layernorm, reference, *[(tokens, width)] * 2, (width,), (width,))
    return dataclasses.replace(case, written_bytes=2 * case.written_bytes)


def gated_norm(*shape: int, group_size: int) -> Case:
    def reference(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        groups = functional.rms_norm(x.unflatten(-1, (-1, group_size)), [group_size], eps=1e-6)
        return groups.flatten(-2).float() * weight * functional.silu(gate)

    ours = partial(rk.gated_norm, group_size=group_size)
    return against_floor(ours, reference, shape, shape, shape[-1:])


def l2_normalize(*shape: int) -> Case:
    return against_floor(rk.l2_normalize, partial(functional.normalize, dim=-1), shape)


ROWS = [
    Row("rmsnorm/1x4096", 1.0, partial(rmsnorm, 1, 4096)),
    Row("rmsnorm/64x4096", 1.0, partial(rmsnorm, 64, 4096)),
    Row("rmsnorm/16384x8192", 1.1, partial(rmsnorm, 16384, 8192)),
    Row("add_rmsnorm/1x4096", 1.0, partial(add_rmsnorm, 1, 4096)),
    Row("add_rmsnorm/64x4096", 1.0, partial(add_rmsnorm, 64, 4096)),
    Row("add_rmsnorm/16384x8192", 0.99, partial(add_rmsnorm, 16384, 8192)),
    Row("layernorm/16384x8192", 0.9, partial(layernorm, 16384, 8192)),
    Row("layernorm/65536x1280", 0.9, partial(layernorm, 65536, 1280)),
    Row("add_layernorm/16384x8192", 0.9, partial(add_layernorm, 16384, 8192)),
    Row("gated_norm/16384x32x128", 0.9, partial(gated_norm, 16384, 32, 128, group_size=128)),
    Row("gated_norm/16384x8192-groups", 0.9, partial(gated_norm, 16384, 8192, group_size=1024)),
    Row("l2_normalize/16384x32x128", 0.9, partial(l2_normalize, 16384, 32, 128)),
]
