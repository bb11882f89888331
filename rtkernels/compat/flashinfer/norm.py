"""Normalisation over the last axis."""

from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import into_fp8
from rtkernels.compat.flashinfer.jit.core import gen_module

gen_norm_module = gen_module


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rk.rmsnorm`."""
    return rk.rmsnorm(input, weight, eps=eps, out=out)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rk.rmsnorm` with a multiplier of `1 + weight`."""
    return rk.rmsnorm(input, weight, eps=eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`rk.add_rmsnorm`, which leaves the sum in `residual` and its normalised form in `input`."""
    rk.add_rmsnorm(input, residual, weight, eps=eps, out=input)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` with a multiplier of `1 + weight`."""
    rk.add_rmsnorm(input, residual, weight, eps=eps, weight_offset=1.0, out=input)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor | float,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`rmsnorm` over `scale`, into an FP8 `out`."""
    rk.rmsnorm(input, weight, eps=eps, **into_fp8(out, scale))


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor | float,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`rmsnorm_quant` of `residual`, after adding `input` to it."""
    rk.add_rmsnorm(input, residual, weight, eps=eps, **into_fp8(out, scale))


def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """`rk.layernorm`; `gemma` is the weight."""
    return rk.layernorm(input, gemma, beta, eps=eps)
