"""An activation of the first half of the last axis, times the second half."""

from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer.jit.core import gen_module

gen_act_and_mul_module = gen_module


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rk.gated_activation` with SiLU."""
    return rk.gated_activation(input, activation="silu", out=out)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rk.gated_activation` with the exact GELU."""
    return rk.gated_activation(input, activation="gelu", out=out)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rk.gated_activation` with GELU's approximation by tanh."""
    return rk.gated_activation(input, activation="gelu_tanh", out=out)
