"""FlashAttention-3's two calls. Log-sum-exps are natural, with the heads before the tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rtkernels.compat import _flash
from rtkernels.compat._flash import Keys
from rtkernels.compat._refusals import refuse


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> None:
        refuse("sgl_kernel.flash_attn.*", "a backward pass", "train with flash-attn")


def _forward_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like sgl-kernel's, it takes tensors that need a gradient. Asking for one is an error."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        given = (*args, *options.values()) if torch.is_grad_enabled() else ()
        sources = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
        if not sources:
            return function(*args, **options)
        with torch.no_grad():
            result = function(*args, **options)
        if isinstance(result, Tensor):
            return _NoBackward.apply(result, *sources)
        return tuple(_NoBackward.apply(x, *sources) for x in result)

    return call


def is_fa3_supported(device: Any = None) -> bool:
    """Both calls run on every supported GPU."""
    return True


def get_scheduler_metadata(*sizes: Any, **options: Any) -> None:
    """None, as `scheduler_metadata`: the kernels list their own work."""


@_forward_only
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    ver: int = 3,
    *,
    attention_chunk: int | None = None,
    only_qv: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`rk.paged_attention`, or with `qv` `rk.mla_attention`, after appending `k` and `v`."""
    if only_qv:
        if k is not None:
            refuse("sgl_kernel.flash_attn.*", "only_qv with new keys", "write the cache first")
        q, k_cache = _without_channels(qv, v_cache)
    _flash.check_new_keys(k, v, cache_seqlens, rotary_cos, rotary_sin)
    options = _flash.score_options(softmax_scale, causal, window_size, softcap)
    options.update(_flash.hints(max_seqlen_q), sinks=sinks, out=out, return_lse=return_softmax_lse)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    places = cache_seqlens, page_table, cache_batch_idx, cache_leftpad
    keys = Keys.cached(k_cache, v_cache, batch, *places)
    if k is not None and v is not None:
        q, keys = _flash.append(
            *(q, k, v, keys, dict(options, causal=causal or bool(attention_chunk))),
            cos=rotary_cos,
            sin=rotary_sin,
            interleaved=rotary_interleaved,
            q_starts=cu_seqlens_q,
            k_starts=cu_seqlens_k_new,
            rotary_starts=rotary_seqlens,
        )
    descales = q_descale, k_descale, v_descale
    result = _flash.attend(
        q, keys, options, starts=cu_seqlens_q, qv=qv, descales=descales, chunk=attention_chunk
    )
    return (result[0], _flash.heads_first(result[1])) if return_softmax_lse else result


@_forward_only
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int | None, int | None] = (-1, -1),
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    ver: int = 3,
    *,
    page_table: Tensor | None = None,
    attention_chunk: int = 0,
    only_qv: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`rk.attention` for packed requests, of which `seqused_*` may leave the ends unused."""
    if only_qv:
        q, k = _without_channels(qv, v)
    if seqused_q is not None and cu_seqlens_q is None:
        raise ValueError("seqused_q is given; expected cu_seqlens_q with it")
    options = _flash.score_options(softmax_scale, causal, window_size, softcap)
    options.update(_flash.hints(max_seqlen_q, max_seqlen_k))
    options.update(sinks=sinks, out=out, return_lse=return_softmax_lse)
    result = _flash.attend(
        *(q, Keys(k, v, page_table, cu_seqlens_k, seqused_k), options),
        starts=cu_seqlens_q,
        used=seqused_q,
        qv=qv,
        descales=(q_descale, k_descale, v_descale),
        chunk=attention_chunk,
    )
    return (result[0], _flash.heads_first(result[1])) if return_softmax_lse else result


def _without_channels(qv: Tensor | None, v: Tensor) -> tuple[Tensor, Tensor]:
    """The queries and keys of `only_qv`, whose own are not read and may be None."""
    if qv is None:
        raise ValueError("only_qv is True, but there is no qv")
    return qv[..., :0], v[..., :0]
