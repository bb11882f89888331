"""Norms, activations, rope, and small copies."""

import dataclasses

from torch import Tensor

import rtkernels as rk
from rtkernels.compat import flashinfer
from rtkernels.compat._tensors import split_heads
from rtkernels.compat.flashinfer.concat_ops import concat_mla_k
from rtkernels.compat.flashinfer.norm import (
    fused_add_rmsnorm,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    rmsnorm,
)
from rtkernels.compat.sgl_kernel.kvcacheio import copy_to_gpu_no_ce

__all__ = [
    "FusedSetKVBufferArg",
    "apply_rope_with_cos_sin_cache_inplace",
    "concat_mla_absorb_q",
    "concat_mla_k",
    "copy_to_gpu_no_ce",
    "downcast_fp8",
    "fused_add_rmsnorm",
    "gelu_and_mul",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "rmsnorm",
    "rotary_embedding",
    "silu_and_mul",
]


def silu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`rk.gated_activation` with SiLU."""
    return flashinfer.silu_and_mul(input, out)


def gelu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`rk.gated_activation` with the exact GELU."""
    return flashinfer.gelu_and_mul(input, out)


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`rk.gated_activation` with GELU's approximation by tanh."""
    return flashinfer.gelu_tanh_and_mul(input, out)


def gelu_quick(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`input * sigmoid(1.702 * input)`."""
    return rk.activation(input, activation="quick_gelu", out=out)


@dataclasses.dataclass
class FusedSetKVBufferArg:
    """Asks rope to store the rotated keys, and `value`, in rows `cache_loc` of the two buffers.

    The buffers are `[slots, kv_heads * head_size]`. Both scales must be None.
    """

    value: Tensor
    k_buffer: Tensor
    v_buffer: Tensor
    k_scale: float | None
    v_scale: float | None
    cache_loc: Tensor


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    fused_set_kv_buffer_arg: FusedSetKVBufferArg | None = None,
    enable_pdl: bool | None = None,
) -> None:
    """`rk.rope` on `[tokens, heads * head_size]`, or with a cache to write `rk.qk_norm_rope`."""
    store = fused_set_kv_buffer_arg
    if store is None:
        flashinfer.apply_rope_with_cos_sin_cache_inplace(
            positions, query, key, head_size, cos_sin_cache, is_neox
        )
        return
    if store.k_scale is not None or store.v_scale is not None:
        raise ValueError(
            f"k_scale and v_scale are {store.k_scale} and {store.v_scale}; expected None"
        )
    q, k, v, k_cache, v_cache = (
        split_heads(x, head_size) for x in (query, key, store.value, store.k_buffer, store.v_buffer)
    )
    rk.qk_norm_rope(
        (q, k, v),
        positions,
        k_cache[:, None],
        v_cache[:, None],
        store.cache_loc,
        cos_sin=cos_sin_cache,
        interleaved=not is_neox,
        out=(q, k),
    )


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """`rk.rope` in place, with the axes of `positions` first in `query` and `key`."""

    def heads(x: Tensor) -> Tensor:
        return split_heads(x.view(positions.numel(), *x.shape[positions.ndim :]), head_size)

    q, k = heads(query), None if key is None else heads(key)
    rk.rope(q, k, positions.flatten(), cos_sin=cos_sin_cache, interleaved=not is_neox, out=(q, k))


def downcast_fp8(
    k: Tensor,
    v: Tensor,
    k_out: Tensor,
    v_out: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    loc: Tensor,
    mult: int = 1,
    offset: int = 0,
) -> None:
    """`rk.write_kv_cache` to rows `loc * mult + offset` of e4m3 `[slots, heads, head_dim]`."""
    k_cache = rk.Quantized(k_out[:, None], k_scale.reshape(()), rk.FP8_TENSOR)
    v_cache = rk.Quantized(v_out[:, None], v_scale.reshape(()), rk.FP8_TENSOR)
    slots = loc if (mult, offset) == (1, 0) else loc * mult + offset
    rk.write_kv_cache(k, v, k_cache, v_cache, slots)


def concat_mla_absorb_q(a: Tensor, b: Tensor) -> Tensor:
    """`rk.concat_heads`."""
    return rk.concat_heads(a, b)
