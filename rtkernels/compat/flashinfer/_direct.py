"""The attention calls that FlashInfer hands to TensorRT-LLM's kernels. They have no plan.

`bmm1_scale` multiplies the scores and `bmm2_scale` the result. Each is a number or a device scalar.
"""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import FP8_FORMATS, counting, multiply, with_scales
from rtkernels.compat.flashinfer._caches import PagedCache, refuse_swizzled_scales, split_cache
from rtkernels.compat.flashinfer._layouts import TILE_ROWS, scale_words
from rtkernels.compat.flashinfer._scores import LOG2_E, attend, left_window
from rtkernels.compat.flashinfer.utils import FP4Tensor, round_up


def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Tensor | float = 1.0,
    bmm2_scale: Tensor | float = 1.0,
    window_left: int = -1,
    out: Tensor | FP4Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: Tensor | None = None,
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    *,
    kv_layout: str = "HND",
    backend: str = "auto",
    o_scale: float = 1.0,
    mask: Tensor | None = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    kv_cache_sf: None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
) -> Any:
    """`rk.paged_attention` for `q_len_per_req` causal queries each, or for `cum_seq_lens_q`.

    `mask` has a row of bits for each query, lowest first, over its request's queries. `o_scale` is
    already part of `bmm2_scale`.
    """
    refuse_swizzled_scales(kv_cache_sf)
    longest = max_q_len or q_len_per_req or 1
    if cum_seq_lens_q is None and (longest > 1 or mask is not None):
        cum_seq_lens_q = counting(seq_lens.shape[0] + 1, query.device) * longest
    options: dict[str, Any] = dict(cu_seqlens_q=cum_seq_lens_q, max_seqlen_q=longest)
    options.update(max_seqlen_k=max_seq_len, window=left_window(window_left), sinks=sinks)
    if mask is not None:
        options.update(mask=mask.view(torch.uint8).flatten(0, -2), mask_new_keys=True, causal=False)
    q = _scaled(query, bmm1_scale, options)
    pages = *map(with_scales, split_cache(kv_cache, kv_layout)), block_tables, _signed(seq_lens)
    fp4 = out_dtype, o_sf_scale, o_sf_vec_size
    return _attend_paged((q, *pages), options, out, lse, return_lse, bmm2_scale, *fp4)


def xqa_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Tensor | float = 1.0,
    bmm2_scale: Tensor | float = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float = 1.0,
    mask: Tensor | None = None,
    kv_cache_sf: None = None,
    q_cu_seq_lens: Tensor | None = None,
) -> Any:
    """`trtllm_batch_decode_with_kv_cache`, with NHD caches by default."""
    return trtllm_batch_decode_with_kv_cache(
        *(query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len),
        *(bmm1_scale, bmm2_scale, window_left, out),
        sinks=None if sinks is None else sinks.flatten(),
        q_len_per_req=q_len_per_req,
        kv_layout=kv_layout,
        o_scale=o_scale,
        mask=mask,
        cum_seq_lens_q=q_cu_seq_lens,
        kv_cache_sf=kv_cache_sf,
    )


def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Tensor | float,
    bmm2_scale: Tensor | float,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    window_left: int = -1,
    out: Tensor | FP4Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
    *,
    kv_layout: str = "HND",
    kv_cache_sf: None = None,
    causal: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    backend: str = "trtllm-gen",
) -> Any:
    """`rk.paged_attention` for packed queries."""
    refuse_swizzled_scales(kv_cache_sf)
    options: dict[str, Any] = dict(cu_seqlens_q=cum_seq_lens_q[: batch_size + 1], causal=causal)
    options.update(max_seqlen_q=max_q_len, max_seqlen_k=max_kv_len)
    options.update(window=left_window(window_left), sinks=sinks)
    q, caches = _scaled(query, bmm1_scale, options), split_cache(kv_cache, kv_layout)
    pages = *map(with_scales, caches), block_tables[:batch_size], _signed(seq_lens)[:batch_size]
    fp4 = out_dtype, o_sf_scale, o_sf_vec_size
    return _attend_paged((q, *pages), options, out, lse, return_lse, bmm2_scale, *fp4)


def trtllm_ragged_attention_deepseek(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    workspace_buffer: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Tensor | float,
    bmm2_scale: Tensor | float,
    o_sf_scale: float,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    enable_pdl: bool | None,
    is_causal: bool,
    return_lse: bool,
    attention_sinks: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    *,
    backend: str = "trtllm-gen",
) -> Any:
    """`rk.attention` for packed queries and keys, with heads of any size."""
    options: dict[str, Any] = dict(causal=is_causal, sinks=attention_sinks)
    options.update(cu_seqlens_q=cum_seq_lens_q[: batch_size + 1], max_seqlen_q=max_q_len)
    options.update(cu_seqlens_k=cum_seq_lens_kv[: batch_size + 1], max_seqlen_k=max_kv_len)
    options.update(kv_end=_signed(seq_lens)[:batch_size], window=left_window(window_left))
    operands = _scaled(query, bmm1_scale, options), with_scales(key), with_scales(value)
    dtype = torch.bfloat16 if query.dtype in FP8_FORMATS else None
    return attend(rk.attention, operands, options, out, lse, return_lse, bmm2_scale, dtype)


def trtllm_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    out: Tensor | None = None,
    bmm1_scale: Tensor | float = 1.0,
    bmm2_scale: Tensor | float = 1.0,
    bmm1_scale_log2_tensor: Tensor | None = None,
    bmm2_scale_tensor: Tensor | None = None,
    sinks: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Any:
    """`rk.mla_attention` for `[batch, queries, heads, latent + rotary]`, in bfloat16."""
    if bmm1_scale_log2_tensor is not None and bmm2_scale_tensor is not None:
        bmm1_scale, bmm2_scale = bmm1_scale_log2_tensor / LOG2_E, bmm2_scale_tensor
    options: dict[str, Any] = dict(sinks=sinks, max_seqlen_k=max_seq_len)
    cache = kv_cache.flatten(0, -3)
    if isinstance(bmm1_scale, Tensor) and cache.dtype in FP8_FORMATS:  # it scales the values too
        cache, bmm1_scale, bmm2_scale = with_scales(cache, bmm1_scale), 1.0, bmm2_scale / bmm1_scale
    else:
        cache = with_scales(cache)
    q = _scaled(query.bfloat16() if query.dtype in FP8_FORMATS else query, bmm1_scale, options)
    operands = q[..., :kv_lora_rank], q[..., kv_lora_rank:], cache, block_tables, _signed(seq_lens)
    rows = None if out is None else out.view(operands[0].shape)
    result = attend(
        rk.mla_attention, operands, options, rows, None, False, bmm2_scale, torch.bfloat16
    )
    return result if out is None else out


def _signed(lengths: Tensor) -> Tensor:
    return (lengths.view(torch.int32) if lengths.dtype == torch.uint32 else lengths).flatten()


def _scaled(q: Tensor, scale: Tensor | float, options: dict[str, Any]) -> Any:
    """The operand for `q`. A number goes into `options`, and a tensor into the operand."""
    options["scale"] = 1.0 if isinstance(scale, Tensor) else scale
    if not isinstance(scale, Tensor):
        return with_scales(q)
    return with_scales(q, scale) if q.dtype in FP8_FORMATS else multiply(q, scale)


def _attend_paged(
    operands: tuple[Any, ...],
    options: dict[str, Any],
    out: Any,
    lse: Tensor | None,
    return_lse: bool,
    factor: Tensor | float,
    dtype: Any,
    global_scale: float | None,
    group_size: int | None,
) -> Any:
    if dtype != "nvfp4" and not isinstance(out, FP4Tensor):
        return attend(rk.paged_attention, operands, options, out, lse, return_lse, factor, dtype)
    if global_scale is None or group_size not in (None, 16):
        raise ValueError("an NVFP4 result needs an o_sf_scale, and an o_sf_vec_size of 16")
    y = attend(rk.paged_attention, operands, options, None, lse, return_lse, factor, torch.bfloat16)
    return (_as_fp4(y[0], global_scale, out), y[1]) if return_lse else _as_fp4(y, global_scale, out)


def _as_fp4(y: Tensor, global_scale: float, out: FP4Tensor | None) -> FP4Tensor:
    """A token's heads make one row, whose scales may start at any row of their tiles."""
    q, tokens = rk.quantize(y.flatten(1), rk.NVFP4, scale=1 / global_scale), y.shape[0]
    words = torch.nn.functional.pad(q.scales.view(torch.uint8), (0, -q.scales.shape[1] % 4))
    if out is None:
        scales = words.new_zeros(round_up(tokens, TILE_ROWS), words.shape[1])
        data = q.values.view(*y.shape[:-1], y.shape[-1] // 2)
        out = FP4Tensor(data, scales.view(torch.float8_e4m3fn), 0, y.shape)
    else:
        out.data.copy_(q.values.view(out.data.shape))
    rows = counting(tokens, y.device) + out.scale_start_index
    places = scale_words(rows, words.shape[1] // 4)
    tiles = out.scale.view(torch.int32).view(-1, 1)
    rk.scatter_rows(words.view(torch.int32).view(-1, 1), places, tiles)
    return out
