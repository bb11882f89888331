"""The calls that FlashInfer hands to cuDNN. Pages are HND, and offsets count elements."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat import _flash
from rtkernels.compat._tensors import counting, offsets_of


def cudnn_batch_decode_with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: float,
    workspace_buffer: Tensor,
    *,
    max_sequence_kv: int,
    actual_seq_lens_kv: Tensor | None = None,
    block_tables: Tensor | None = None,
    is_cuda_graph_compatible: bool = False,
    batch_offsets_q: Tensor | None = None,
    batch_offsets_o: Tensor | None = None,
    batch_offsets_k: Tensor | None = None,
    batch_offsets_v: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`rk.paged_attention`. Without a table, each request has one page.

    As in FlashInfer with cuDNN's front end, strides locate the requests, not the offsets.
    """
    lengths = max_sequence_kv if actual_seq_lens_kv is None else _flat(actual_seq_lens_kv, q)
    caches = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    keys = _flash.Keys.cached(*caches, q.shape[0], lengths, block_tables, None, None)
    return _flash.attend(q, keys, dict(scale=scale, max_seqlen_k=max_sequence_kv, out=out))


def cudnn_batch_prefill_with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: float,
    workspace_buffer: Tensor,
    *,
    max_token_per_sequence: int,
    max_sequence_kv: int,
    actual_seq_lens_q: Tensor,
    actual_seq_lens_kv: Tensor,
    block_tables: Tensor | None = None,
    causal: bool,
    return_lse: bool,
    batch_offsets_q: Tensor | None = None,
    batch_offsets_o: Tensor | None = None,
    batch_offsets_k: Tensor | None = None,
    batch_offsets_v: Tensor | None = None,
    batch_offsets_stats: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_cuda_graph_compatible: bool = False,
    backend: str | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    o_data_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Packed queries over pages, or over packed keys. The result and values follow their tokens.

    The log-sum-exps are natural, and `[batch, max_token_per_sequence, heads]` unless
    `batch_offsets_stats` packs them. The scales, one number each, are those of FP8 tensors.
    """
    used, lengths = _flat(actual_seq_lens_q, q), _flat(actual_seq_lens_kv, q)
    starts = _starts(batch_offsets_q, q, used)
    if k_cache.ndim == 3:
        keys = _flash.Keys(
            k_cache, v_cache, None, _starts(batch_offsets_k, k_cache, lengths), lengths
        )
    else:
        caches = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
        keys = _flash.Keys.cached(*caches, used.shape[0], lengths, block_tables, None, None)
    options: dict[str, Any] = dict(scale=scale, causal=causal, out=out, return_lse=return_lse)
    options.update(_flash.hints(max_token_per_sequence, max_sequence_kv), out_dtype=o_data_type)
    descales = q_scale, k_scale, v_scale
    result = _flash.attend(q, keys, options, starts=starts, used=used, descales=descales)
    if not return_lse:
        return result, None
    shape = used.shape[0], max_token_per_sequence, q.shape[1]
    lse = q.new_zeros(shape, dtype=torch.float32) if lse is None else lse
    steps = counting(max_token_per_sequence, q.device)
    places = counting(shape[0] * shape[1], q.device)
    if batch_offsets_stats is not None:
        places = (_flat(batch_offsets_stats, q)[: shape[0], None] // shape[2] + steps).flatten()
    rows = rk.gather_rows(result[1], (starts[:-1, None] + steps).flatten())
    rk.scatter_rows(
        rows, places.where((steps < used[:, None]).flatten(), -1), lse.view(-1, shape[2])
    )
    return result[0], lse


def _flat(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.device, non_blocking=True).flatten()


def _starts(offsets: Tensor | None, x: Tensor, lengths: Tensor) -> Tensor:
    if offsets is None:
        return offsets_of(lengths)
    firsts = _flat(offsets, x)[: lengths.shape[0]] // x.stride(0)
    return torch.cat([firsts, firsts[-1:] + lengths[-1:]])
