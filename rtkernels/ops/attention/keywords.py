"""The keywords of the attention ops, for the overloads that tell a type checker their results."""

from typing import Any, TypedDict

from rtkernels.ops.attention.hooks import Hook
from rtkernels.runtime import Array


class SoftmaxKeywords(TypedDict, total=False):
    softcap: float | None
    sinks: Array | None
    batch_invariant: bool
    out: Array | None


class MaskKeywords(SoftmaxKeywords, total=False):
    cu_seqlens_q: Array | None
    causal: bool | Array
    window: tuple[Array | int | None, Array | int | None] | None
    mask: Array | None
    mask_new_keys: bool
    rope_inv_freq: Array | None
    rope_interleaved: bool
    max_seqlen_q: int | None
    max_seqlen_k: int | None


class _SharedKeywords(MaskKeywords, total=False):
    scale: float | None
    alibi_slopes: Array | None
    score_hook: Hook | None
    mask_hook: Hook | None
    out_dtype: Any
    quant_scale: Array | float | None


class DenseKeywords(_SharedKeywords, total=False):
    cu_seqlens_k: Array | None
    kv_start: Array | int | None
    kv_end: Array | int | None


class PagedKeywords(_SharedKeywords, total=False):
    page_indptr: Array | None
    layout: str
    layer: Array | int | None
