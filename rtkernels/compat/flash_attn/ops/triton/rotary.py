"""Rope by separate tables of cosines and sines, each `[positions, rotary_dim / 2]`."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat import _flash


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`rk.rope` of `[batch, tokens, heads, head_dim]`, or with `cu_seqlens` of packed tokens."""
    _flash.refuse_gradients(x)
    if not isinstance(seqlen_offsets, Tensor):
        batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        end = seqlen_offsets + (x.shape[1] if cu_seqlens is None else max_seqlen or 0)
        if end > cos.shape[0]:
            raise ValueError(f"cos has {cos.shape[0]} positions; x reaches {end}")
        seqlen_offsets = torch.full((batch,), seqlen_offsets, dtype=torch.int32, device=x.device)
    _, positions, _ = _flash.token_places(x, cu_seqlens, seqlen_offsets)
    angles = _flash.angles_at(positions, cos, -sin if conjugate else sin, interleaved)
    is_in_table = (positions >= 0) & (positions < cos.shape[0])
    angles["positions"] = angles["positions"].where(is_in_table, -1)
    is_direct = inplace and (x.ndim == 3 or x.stride(0) == x.shape[1] * x.stride(1))
    rows = x.flatten(0, -3)
    y, _ = rk.rope(rows, None, **angles, out=(rows, None) if is_direct else None)
    if is_direct:
        return x
    return x.copy_(y.view(x.shape)) if inplace else y.view(x.shape)
