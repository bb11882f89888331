"""Rotary embeddings of `[tokens, heads, head_dim]`, all by `rk.rope`."""

import math
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat._tensors import split_heads, to_fp8


@kept
def frequencies(rotary_dim: int, theta: float, scale: float, device: torch.device) -> Tensor:
    """`rk.rope_frequencies` in torch, which a tracer can follow."""
    channels = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=device)
    return theta ** -(channels / rotary_dim) / scale


def _positions(q: Tensor, indptr: Tensor, offsets: Tensor) -> Tensor:
    """Rows outside the requests get 0, which turns nothing."""
    _, positions = rk.token_positions(
        offsets + indptr.diff(), cu_seqlens_q=indptr, num_tokens=q.shape[0]
    )
    return positions.clamp_(min=0)


def _plain(q: Tensor, rotary_dim: int | None, scale: float, theta: float) -> Tensor:
    return frequencies(rotary_dim or q.shape[-1], theta, scale, q.device)


def _llama31(q: Tensor, rotary_dim: int | None, *settings: Any) -> Tensor:
    return _llama31_frequencies(rotary_dim or q.shape[-1], q.device, *settings)


@kept
def _llama31_frequencies(
    rotary_dim: int,
    device: torch.device,
    scale: float,
    theta: float,
    low: float,
    high: float,
    context: int,
) -> Tensor:
    """Channels that turn less than `low` times in `context` are slowed, and above `high` not."""
    plain = frequencies(rotary_dim, theta, 1.0, device)
    share = ((plain * context / math.tau - low) / (high - low)).clamp(0, 1)
    return plain * (share + (1 - share) / scale)


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Rotated copies, with token j of request i at position `offsets[i] + j`."""
    inv_freq = _plain(q, rotary_dim, rope_scale, rope_theta)
    return rk.rope(q, k, _positions(q, indptr, offsets), inv_freq=inv_freq, interleaved=interleave)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope`, written to `q` and `k`."""
    inv_freq = _plain(q, rotary_dim, rope_scale, rope_theta)
    rk.rope(
        q, k, _positions(q, indptr, offsets), inv_freq=inv_freq, interleaved=interleave, out=(q, k)
    )


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Rotated copies, with a position for each token."""
    inv_freq = _plain(q, rotary_dim, rope_scale, rope_theta)
    return rk.rope(q, k, pos_ids, inv_freq=inv_freq, interleaved=interleave)


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope_pos_ids`, written to `q` and `k`."""
    inv_freq = _plain(q, rotary_dim, rope_scale, rope_theta)
    rk.rope(q, k, pos_ids, inv_freq=inv_freq, interleaved=interleave, out=(q, k))


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` with Llama 3.1's frequencies."""
    settings = rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len
    inv_freq = _llama31(q, rotary_dim, *settings)
    return rk.rope(q, k, _positions(q, indptr, offsets), inv_freq=inv_freq, interleaved=interleave)


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope`, written to `q` and `k`."""
    settings = rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len
    inv_freq = _llama31(q, rotary_dim, *settings)
    rk.rope(
        q, k, _positions(q, indptr, offsets), inv_freq=inv_freq, interleaved=interleave, out=(q, k)
    )


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` with Llama 3.1's frequencies."""
    settings = rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len
    inv_freq = _llama31(q, rotary_dim, *settings)
    return rk.rope(q, k, pos_ids, inv_freq=inv_freq, interleaved=interleave)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope_pos_ids`, written to `q` and `k`."""
    settings = rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len
    inv_freq = _llama31(q, rotary_dim, *settings)
    rk.rope(q, k, pos_ids, inv_freq=inv_freq, interleaved=interleave, out=(q, k))


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor]:
    """Rotated copies of `[tokens, heads * head_size]`, by a table of cosines and then sines."""
    heads = split_heads(query, head_size), split_heads(key, head_size)
    q, k = rk.rope(*heads, positions, cos_sin=cos_sin_cache, interleaved=not is_neox)
    assert k is not None
    return q.view(query.shape), k.view(key.shape)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """`apply_rope_with_cos_sin_cache`, written to `query` and `key`."""
    heads = split_heads(query, head_size), split_heads(key, head_size)
    rk.rope(*heads, positions, cos_sin=cos_sin_cache, interleaved=not is_neox, out=heads)


def mla_rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor,
    k_nope: Tensor,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, ...]:
    """The four in FP8, times their scales; the first two rotated. Keys have no axis of heads."""
    q, k = rk.rope(q_rope, k_rope[:, None], pos_ids, cos_sin=cos_sin_cache, interleaved=not is_neox)
    assert k is not None
    outs = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    dtypes = [out.dtype for out in outs if out is not None]
    dtype = quantize_dtype or (dtypes[0] if dtypes else torch.float8_e4m3fn)
    parts = zip(
        (q, k[:, 0], q_nope, k_nope), (quant_scale_q, quant_scale_kv) * 2, outs, strict=True
    )
    return tuple(
        to_fp8(x, 1 / scale, x.new_empty(x.shape, dtype=dtype) if out is None else out)
        for x, scale, out in parts
    )
