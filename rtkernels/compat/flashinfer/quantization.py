"""Packing booleans eight to a byte."""

from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer.jit.core import gen_module

gen_quantization_module = gen_module


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """`rk.pack_bits`. Attention's masks need `bitorder="little"`."""
    return rk.pack_bits(x.bool().flatten(), bit_order=bitorder)


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """The bytes, and where each segment's start. It synchronises to learn how many there are."""
    packed, starts = rk.pack_bits(x.bool(), indptr=indptr.to(x.device), bit_order=bitorder)
    return packed.narrow(0, 0, starts[-1].item()), starts.int()
