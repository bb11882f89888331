"""What comes before DeepSeek's latent attention: its queries and cache, and its indexer."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import counting, multiply
from rtkernels.compat.xllm._operands import (
    PER_CHANNEL,
    PER_ROW,
    consecutive,
    one_of,
    per_token,
    quantize_rows,
    quantized,
    rope_table,
    write_keys,
)

DYNAMIC, STATIC = "dynamic_per_token", "static_per_channel"


def fused_mla_q(
    *,
    q: Tensor,
    output: Tensor,
    output_scale: Tensor | None = None,
    output_norm: Tensor | None = None,
    gamma: Tensor,
    smooth_quant_scale: Tensor | None = None,
    weight_b: Tensor,
    weight_b_scale: Tensor,
    weight_c: Tensor,
    sin: Tensor,
    cos: Tensor,
    position_id: Tensor,
    quant_mode: str = "none",
    eps: float = 1e-6,
    interleaved: bool = True,
) -> None:
    """Norm, quantize and project `q`. Each head's first part meets `weight_c`; the rest rotates."""
    is_quantized = one_of("quant_mode", quant_mode, "none", DYNAMIC) == DYNAMIC
    heads, rank, nope = weight_c.shape
    normed = rk.rmsnorm(q, gamma, eps=eps, out=output_norm).flatten(0, 1)
    codes = per_token(normed, weight_b.dtype, smoothing=smooth_quant_scale)
    x = rk.linear(codes, quantized(weight_b, weight_b_scale), out_dtype=q.dtype)
    x = x.unflatten(1, (heads, -1))
    result = q.new_empty(output.shape) if is_quantized else output
    rows = result.view(len(x), *output.shape[2:])
    rk.batched_linear(x[..., :nope], weight_c, out=rows[..., :rank])
    positions = consecutive(position_id, q.shape[1])
    _rotate(x[..., nope:], positions, cos, sin, interleaved, rows[..., rank:])
    if is_quantized:
        quantize_rows(result, output, output_scale)


def fused_mla_kv(
    *,
    input_kv: Tensor,
    sin: Tensor,
    cos: Tensor,
    position_id: Tensor,
    gamma: Tensor,
    kv_cache: Tensor,
    kv_cache_scale: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    cache_bs_id: Tensor | None = None,
    cache_seq_offset: Tensor | None = None,
    quant_mode: str = "none",
    is_paged_cache: bool = True,
    eps: float = 1e-6,
    interleaved: bool = True,
) -> None:
    """Norm each head's first part, rotate the rest, and write both to the cache."""
    cache: Any = kv_cache
    if one_of("quant_mode", quant_mode, "none", STATIC, DYNAMIC) != "none":
        cache = quantized(
            kv_cache, kv_cache_scale, PER_CHANNEL if quant_mode == STATIC else PER_ROW
        )
    if quant_mode == STATIC and cache.scales.ndim == 3:
        refuse("xllm.fused_mla_kv", "static scales for each request", "use dynamic_per_token")
    (batch, length), rank = input_kv.shape[:2], len(gamma)
    if not is_paged_cache:
        blocks = counting(batch, gamma.device) if cache_bs_id is None else cache_bs_id
        places = torch.zeros_like(blocks) if cache_seq_offset is None else cache_seq_offset
        requests = counting(batch, gamma.device).repeat_interleave(length)
        positions = consecutive(places.masked_fill(places < 0, -length), length)
        slot_mapping = rk.kv_slots(blocks[:, None], requests, positions, page_size=cache.shape[2])
    if slot_mapping is None:
        raise ValueError("slot_mapping is None; expected each token's slot in the paged cache")
    x = input_kv.flatten(0, 1)
    rows = x.new_empty(x.shape)
    rk.rmsnorm(x[..., :rank], gamma, eps=eps, out=rows[..., :rank])
    positions = consecutive(position_id, length)
    _rotate(x[..., rank:], positions, cos, sin, interleaved, rows[..., rank:])
    write_keys(rows, cache, slot_mapping.flatten())


def fused_indexer_q(
    *,
    input_q: Tensor,
    output: Tensor,
    output_scale: Tensor | None = None,
    w_q: Tensor,
    w_q_scale: Tensor | None = None,
    hadamard_matrix: Tensor | None = None,
    sin: Tensor,
    cos: Tensor,
    position_id: Tensor,
    quant_mode: str = "none",
    interleaved: bool = True,
    rope_at_front: bool = True,
) -> None:
    """Project, rotate one end of each head, and multiply it by `hadamard_matrix.T`."""
    is_quantized = one_of("quant_mode", quant_mode, "none", DYNAMIC) == DYNAMIC
    operands: Any = input_q, w_q.flatten(0, 1)
    if w_q_scale is not None:
        operands = per_token(input_q, w_q.dtype), quantized(operands[1], w_q_scale.flatten())
    q = rk.linear(*operands, out_dtype=input_q.dtype).view(output.shape)
    part = q if rope_at_front else q[..., -cos.shape[-1] :]
    _rotate(part, position_id, cos, sin, interleaved, part)
    if is_quantized:
        q = q if hadamard_matrix is None else rk.linear(q, hadamard_matrix)
        quantize_rows(q, output, output_scale)
    elif hadamard_matrix is None:
        output.copy_(q)
    else:
        rk.linear(q, hadamard_matrix, out=output)


def fused_indexer_k(
    *,
    x: Tensor,
    wk: Tensor,
    wproj: Tensor,
    sin_table: Tensor,
    cos_table: Tensor,
    position_id: Tensor,
    slot_mapping: Tensor,
    head_weights: Tensor,
    k_cache: Tensor,
    k_cache_scale: Tensor | None = None,
    hadamard_matrix: Tensor | None = None,
    interleaved: bool = True,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-6,
) -> None:
    """Likewise with a layernorm before the rotation, into the cache. Also weigh the heads."""
    k = rk.layernorm(rk.linear(x, wk), gamma, beta, eps=eps)[:, None]
    _rotate(k, position_id, cos_table, sin_table, interleaved, k)
    k = k if hadamard_matrix is None else rk.linear(k, hadamard_matrix)
    cache = k_cache if k_cache_scale is None else quantized(k_cache, k_cache_scale)
    write_keys(k, cache, slot_mapping)
    rk.linear(x, wproj, out=head_weights)


def _rotate(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, out: Tensor
) -> None:
    table = rope_table(cos, sin, interleaved)
    rk.rope(x, None, positions, cos_sin=table, interleaved=interleaved, out=(out, None))


def masked_indexer_select_paged_kv(
    *,
    query: Tensor,
    k_cache: Tensor,
    weights: Tensor,
    k_cache_block_table: Tensor | None = None,
    cu_seq_q_lens: Tensor | None = None,
    cu_seq_k_lens: Tensor | None = None,
    k_context_lens: Tensor | None = None,
    kv_cache_block_table: Tensor,
    is_prefill: bool,
    index_topk: int,
    kv_cache_block_size: int,
    softmax_scale: float,
    q_scale: Tensor | None = None,
    k_scale_cache: Tensor | None = None,
    sparse_block_table: Tensor,
    sparse_context_lens: Tensor,
) -> None:
    """For each query, the slots in the main cache of its best keys, and how many they are.

    Without `k_cache_block_table` the keys are packed by `cu_seq_k_lens`. The slots are in the order
    of their positions, and padded with -1.
    """
    q, weights = query.flatten(0, -3), weights.reshape(-1, query.shape[-2])
    starts = cu_seq_q_lens if is_prefill else counting(len(query) + 1, q.device) * query.shape[1]
    queries: Any = q
    if q_scale is not None and q_scale.numel():
        queries = quantized(q, q_scale.view(weights.shape))
    if softmax_scale <= 0:  # any other leaves the order as it is
        weights = multiply(weights, softmax_scale)
    table, lengths, packing = k_cache_block_table, k_context_lens, None
    if table is None and cu_seq_k_lens is not None:
        table, packing = counting(len(k_cache), q.device), cu_seq_k_lens
        lengths = packing.diff()
    if table is None or lengths is None or starts is None:
        raise ValueError("lengths are missing; expected those of the queries and of the keys")
    keys: Any = k_cache.view(len(k_cache), -1, k_cache.shape[-1])
    block_size = keys.shape[1]
    if k_scale_cache is not None and k_scale_cache.numel():
        keys = quantized(keys, k_scale_cache.view(keys.shape[:2]))
    slots, counts = rk.indexer_select(
        queries,
        weights,
        keys,
        table,
        lengths,
        top_k=index_topk,
        cu_seqlens_q=starts,
        page_indptr=packing,
    )
    if table is not kv_cache_block_table or block_size != kv_cache_block_size:
        requests, _ = rk.token_positions(lengths, cu_seqlens_q=starts, num_tokens=len(q))
        if packing is None:
            positions = _positions(slots, table, lengths, requests, block_size)
        else:
            positions = slots - packing[requests, None]
        where = (
            requests.repeat_interleave(index_topk),
            positions.masked_fill(slots < 0, -1).flatten(),
        )
        slots = rk.kv_slots(kv_cache_block_table, *where, page_size=kv_cache_block_size)
    sparse_block_table.view(len(q), -1)[:, :index_topk] = slots.view(len(q), index_topk)
    sparse_context_lens.view(-1).copy_(counts)


def _positions(
    slots: Tensor, table: Tensor, lengths: Tensor, requests: Tensor, block_size: int
) -> Tensor:
    """`rk.kv_slots` undone, for a row of slots of each of `requests`."""
    is_unused = counting(table.shape[1], table.device) * block_size >= lengths[:, None]
    blocks, columns = table.masked_fill(is_unused, -1).sort()
    found = torch.searchsorted(blocks[requests], (slots // block_size).to(blocks.dtype))
    return columns[requests].gather(1, found) * block_size + slots % block_size
