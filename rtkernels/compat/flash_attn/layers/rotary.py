"""Rope for queries and keys, packed together or apart."""

from typing import Any

import torch
from torch import Tensor

from rtkernels.compat.flash_attn.ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of channels `(a, b)` as `(-b, a)`."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rope in torch's own ops, with a gradient. The tables have a row for each token of `x`."""
    axis, size = -1 if interleaved else -2, 2 * cos.shape[-1]
    cos, sin = (torch.stack([t, t], axis).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    turned = x[..., :size] * cos + rotate_half(x[..., :size], interleaved) * sin
    return torch.cat([turned, x[..., size:]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its options in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Tensor | int = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """In place, on `[batch, tokens, 3, heads, dim]`, or on all heads along one axis."""
    if qkv.ndim == 5:
        q, k = qkv[:, :, 0], qkv[:, :, 1]
    elif num_heads_q is None:
        raise ValueError("num_heads_q is None; a qkv of four axes needs it")
    else:
        q, k = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q : (qkv.shape[2] + num_heads_q) // 2]
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(k, cos_k, sin_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: Tensor | int = 0,
) -> Tensor:
    """In place, on the keys of `[batch, tokens, 2, heads, dim]`."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Holds the tables, and lengthens them as needed. `scale_base` asks for XPos."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base = scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._cos_cached = self._sin_cached = torch.empty(0)
        self._cos_k_cached = self._sin_k_cached = torch.empty(0)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, device=device) / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        """Under the name by which models call it."""
        old = self._cos_cached
        if seqlen <= old.shape[0] and (old.device, old.dtype) == (device, dtype):
            return
        positions = torch.arange(seqlen, device=device)[:, None]
        is_exact = self.inv_freq.dtype == torch.float32
        angles = positions * (self.inv_freq if is_exact else self._compute_inv_freq(device))
        growth: Any = 1.0
        if self.scale_base is not None:
            rates = (torch.arange(0, self.dim, 2, device=device) / self.dim + 0.4) / 1.4
            growth = rates ** ((positions - seqlen // 2) / self.scale_base)
        both = torch.stack([angles.cos(), angles.sin()])
        self._cos_cached, self._sin_cached = (both * growth).to(dtype).unbind()
        self._cos_k_cached, self._sin_k_cached = (both / growth).to(dtype).unbind()

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Tensor | int = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates in place. With `kv`, `qkv` holds only the queries, and both come back."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        for_q, for_k = (
            (self._cos_cached, self._sin_cached),
            (self._cos_k_cached, self._sin_k_cached),
        )
        if kv is None:
            tables = *for_q, *for_k
            return apply_rotary_emb_qkv_(qkv, *tables, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
