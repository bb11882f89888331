"""Where a step's tokens go in caches of `[blocks, kv_heads, block_size, head_dim]`."""

from typing import Any, NamedTuple

from paddle import Tensor

import rtkernels as rk
from rtkernels.compat.fastdeploy_ops._kernels import blocks_for, launch
from rtkernels.compat.fastdeploy_ops._tensors import as_matrix, indices
from rtkernels.compat.fastdeploy_ops._weights import in_float32

WARP_SIZE = 32
ELEMENTS = dict(none=None, cache_int8="int8", cache_fp8="e4m3", cache_int4_zp="int4")


class Places(NamedTuple):
    """Those of a step's tokens, in the form that our ops take."""

    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    slots: Tensor
    key_rows: Tensor | None
    angle_rows: Tensor | None
    cos_sin: Tensor | None


def place_tokens(
    tokens: int,
    cu_seqlens_q: Tensor,
    block_tables: Tensor,
    block_size: int,
    *,
    cached: Tensor | None,
    needed: Tensor,
    barred: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    rotary_embs: Tensor | None = None,
    has_table_per_slot: bool = False,
    head_dim: int = 0,
) -> Places:
    """A slot takes part if its `needed` is positive and its `barred` is not."""
    slots = min(len(needed), len(cu_seqlens_q) - 1)
    seq_lens, cache_slots = indices(needed, slots), indices(needed, tokens)
    key_rows = None if cu_seqlens_k is None else indices(needed, tokens)
    angle_rows, cos_sin, table_len = None, None, 0
    if rotary_embs is not None:
        if rotary_embs.ndim != 5 + has_table_per_slot or rotary_embs.shape[-1] < head_dim // 2:
            raise ValueError(
                f"rotary_embs has shape {list(rotary_embs.shape)}; expected [2, 1, positions, 1,"
                f" {head_dim // 2} or more], after an axis of slots with rope_3d"
            )
        table_len, rotary_embs = rotary_embs.shape[-3], as_matrix(rotary_embs)
        angle_rows = indices(needed, tokens)
        cos_sin = needed.new_empty([tokens, head_dim], dtype="float32")
    launch("place_tokens", locals(), blocks_for(max(tokens * WARP_SIZE, slots)))
    starts = cu_seqlens_q[: slots + 1].flatten()
    return Places(
        block_tables[:slots], seq_lens, starts, cache_slots, key_rows, angle_rows, cos_sin
    )


def element_of(cache_quant_type: str) -> str | None:
    if cache_quant_type not in ELEMENTS:
        raise ValueError(
            f"the cache's quant type is {cache_quant_type!r}; expected one of {', '.join(ELEMENTS)}"
        )
    return ELEMENTS[cache_quant_type]


def head_dim_of(cache: Tensor, element: str | None) -> int:
    return int(cache.shape[3]) * (2 if element == "int4" else 1)


def quantized(
    cache: Tensor,
    element: str | None,
    quant_scales: Tensor | None,
    dequant_scales: Tensor | None,
    zeros: Tensor | None,
) -> tuple[Any, Any]:
    """The cache to write to, and to read from. Scales are for each head, or each of its channels.

    FastDeploy multiplies by the one set and by the other, which need not be exact inverses.
    """
    if element is None:
        return cache, cache
    if quant_scales is None or dequant_scales is None:
        raise ValueError("a quantized cache needs its quant_scales and its dequant_scales")
    heads, writing = cache.shape[1], in_float32(quant_scales, 1.0)
    is_per_head = len(writing) == heads
    shape = [heads] if is_per_head else [heads, -1]
    zeros = in_float32(zeros).reshape(shape) if element == "int4" and zeros is not None else None
    format = rk.Format(element, (-1, 1, -1, -1 if is_per_head else 1), zero_point=zeros is not None)
    codes = cache.view("int8") if element == "int8" else cache
    return (
        rk.Quantized(codes, writing.reshape(shape), format, zeros=zeros),
        rk.Quantized(codes, in_float32(dequant_scales).reshape(shape), format, zeros=zeros),
    )
