"""Attention over batches, packed requests and caches. A last query aligns with the last key."""

import math
from typing import Any

import torch
from torch import Tensor

from rtkernels.compat import _flash
from rtkernels.compat._flash import Keys
from rtkernels.compat._refusals import refuse


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`rk.attention` for `[batch, tokens, heads, head_dim]`.

    With `return_attn_probs` it also gives the log-sum-exps, `[batch, heads, tokens]`, and None for
    the dropout's mask.
    """
    options = _flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = _attend(q, Keys(k, v), options, dropout_p, return_attn_probs)
    return (*result, None) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """The same for `[tokens, heads, head_dim]`. With `block_table`, `k` and `v` are pages."""
    options = _flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(_flash.hints(max_seqlen_q, max_seqlen_k))
    keys = Keys(k, v, block_table, cu_seqlens_k)
    result = _attend(q, keys, options, dropout_p, return_attn_probs, cu_seqlens_q)
    return (*result, None) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`rk.paged_attention`, after rotating `q` and `k` and appending `k` and `v` in place.

    Without `block_table`, each row of a cache is one request's only page.
    """
    _flash.refuse_gradients(q, k, v, k_cache, v_cache)
    _flash.check_new_keys(k, v, cache_seqlens, rotary_cos, rotary_sin)
    options = _flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    places = cache_seqlens, block_table, cache_batch_idx, cache_leftpad
    keys = Keys.cached(k_cache, v_cache, q.shape[0], *places)
    if k is not None and v is not None:
        q, keys = _flash.append(
            q, k, v, keys, options, cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved
        )
    return _attend(q, keys, options, 0.0, return_softmax_lse)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func` for `[batch, tokens, 3, heads, head_dim]`."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func` for a `kv` of `[batch, keys, 2, kv_heads, head_dim]`."""
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func` for `[tokens, 3, heads, head_dim]`."""
    q, k, v = qkv.unbind(1)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_varlen_func` for a `kv` of `[keys, 2, kv_heads, head_dim]`."""
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *args, **options)


def _attend(
    q: Tensor,
    keys: Keys,
    options: dict[str, Any],
    dropout_p: float,
    return_lse: bool,
    starts: Tensor | None = None,
) -> Any:
    _flash.refuse_gradients(q, keys.k, keys.v)
    if dropout_p:
        refuse("flash_attn.*", "dropout_p", "pass 0, as a model does after eval()")
    result = _flash.attend(q, keys, dict(options, return_lse=return_lse), starts=starts)
    if not return_lse:
        return result
    out, lse = result  # flash-attn marks a row that sees no key with +inf
    return out, _flash.heads_first(torch.nan_to_num(lse, math.nan, math.inf, math.inf))
