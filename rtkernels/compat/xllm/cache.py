"""Writing and reading caches of `[blocks, heads, block_size, head_size]`, with values or not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import counting, offsets_of
from rtkernels.compat.xllm._operands import PER_CHANNEL, PER_ROW, one_of, quantized, write_keys

Pair = Sequence[Any]  # for the keys, and for the values or None


def reshape_paged_cache(
    *,
    key: Tensor,
    value: Tensor | None = None,
    k_cache: Tensor,
    v_cache: Tensor | None = None,
    slot_mapping: Tensor,
    direction: bool = False,
    k_cache_scale: Tensor | None = None,
    v_cache_scale: Tensor | None = None,
    layout: str | None = None,
) -> None:
    """Copy tokens to their slots, or with `direction` from them. The scales are not used.

    xLLM's caches have the heads after the block's tokens on CUDA, "NHD", and before them on MLU,
    "HND". The shapes tell which, unless both are equally many: then `layout` must.
    """
    if layout is None and k_cache.shape[1] == k_cache.shape[2] > 1:
        refuse(
            "xllm.reshape_paged_cache",
            "blocks of as many tokens as heads",
            'add layout="NHD" for the order of CUDA, or "HND"',
        )
    by_shape = "HND" if k_cache.shape[1] == key.shape[1] else "NHD"
    is_head_major = one_of("layout", layout or by_shape, "NHD", "HND") == "HND"
    caches = [x if x is None or is_head_major else x.transpose(1, 2) for x in (k_cache, v_cache)]
    move = _read if direction else _write
    move(_as_floats(key, value), _as_floats(*caches), slot_mapping)


def quant_to_paged_cache(
    *,
    key: Tensor,
    value: Tensor | None = None,
    k_cache: Tensor,
    v_cache: Tensor | None = None,
    slot_mapping: Tensor,
    direction: bool = False,
    k_cache_scale: Tensor,
    v_cache_scale: Tensor | None = None,
) -> None:
    """Write codes, and a scale for each token and head."""
    if direction:
        refuse("xllm.quant_to_paged_cache", "direction", "use dequant_from_paged_cache")
    values = None if v_cache is None else quantized(v_cache, v_cache_scale)
    _write((key, value), (quantized(k_cache, k_cache_scale), values), slot_mapping)


def reshape_from_cache(
    *,
    key: Tensor,
    value: Tensor | None = None,
    key_cache: Tensor,
    value_cache: Tensor | None = None,
    context_lengths: Tensor,
    max_context_len: int = 0,
    context_seq_offset: Tensor | None = None,
    block_tables: Tensor | None = None,
    cache_seq_offset: Tensor | None = None,
    key_cache_quant_scale: Tensor | None = None,
    value_cache_quant_scale: Tensor | None = None,
    quant_mode: int = 1,
    quant_bit: int = 8,
) -> None:
    """Copy each request's tokens out as they are. Without a table, request `i` has block `i`."""
    if block_tables is None:
        block_tables = counting(len(context_lengths), key.device)[:, None]
    where = block_tables, context_lengths, context_seq_offset, cache_seq_offset
    _read_requests(_as_floats(key, value), _as_floats(key_cache, value_cache), *where)


def dequant_from_paged_cache(
    *,
    key: Tensor,
    value: Tensor | None = None,
    key_cache: Tensor,
    value_cache: Tensor | None = None,
    context_lengths: Tensor,
    max_context_len: int = 0,
    context_seq_offset: Tensor | None = None,
    block_tables: Tensor,
    cache_seq_offset: Tensor | None = None,
    key_cache_quant_scale: Tensor,
    value_cache_quant_scale: Tensor | None = None,
    quant_mode: int = 1,
    quant_bit: int = 8,
) -> None:
    """`reshape_from_cache` times the scales: per channel in mode 0, and per token in mode 1."""
    if quant_bit != 8 or quant_mode not in (0, 1):
        refuse("xllm.dequant_from_paged_cache", "other than 8 bits in mode 0 or 1", "use int8")
    block = PER_ROW if quant_mode else PER_CHANNEL
    keys = quantized(key_cache, key_cache_quant_scale, block)
    values = None if value_cache is None else quantized(value_cache, value_cache_quant_scale, block)
    where = block_tables, context_lengths, context_seq_offset, cache_seq_offset
    _read_requests((key, value), (keys, values), *where)


def _read_requests(
    outs: Pair,
    caches: Pair,
    table: Tensor,
    lengths: Tensor,
    first_rows: Tensor | None,
    skipped: Tensor | None,
) -> None:
    tokens = len(outs[0])
    ends = lengths if skipped is None else lengths + skipped
    starts = offsets_of(lengths)
    requests, positions = rk.token_positions(ends, cu_seqlens_q=starts, num_tokens=tokens)
    slots = rk.kv_slots(table, requests, positions, page_size=caches[0].shape[2])
    if first_rows is None:
        _read(outs, caches, slots)
        return
    packed: Pair = [x if x is None else x.new_empty(x.shape) for x in outs]
    _read(packed, caches, slots)
    rows = counting(tokens, table.device) + (first_rows - starts[:-1])[requests]
    rows = rows.masked_fill(requests < 0, -1)
    for source, out in zip(packed, outs, strict=True):
        if out is not None:
            rk.scatter_rows(source.flatten(1), rows, out.view(tokens, out.shape[1:].numel()))


def _read(outs: Pair, caches: Pair, slots: Tensor) -> None:
    (key, value), (k_cache, v_cache) = outs, caches
    if value is None:
        value, v_cache = key.new_empty(key.shape), k_cache
    rk.gather_kv_cache(k_cache, v_cache, slots, layout="HND", out=(key, value))


def _write(tokens: Pair, caches: Pair, slots: Tensor) -> None:
    (key, value), (k_cache, v_cache) = tokens, caches
    if value is None:
        write_keys(key, k_cache, slots)
    else:
        rk.write_kv_cache(key, value, k_cache, v_cache, slots, layout="HND")


def _as_floats(*tensors: Tensor | None) -> Pair:
    """One-byte codes, two to an element. A copy to or from a cache of one dtype keeps the bits."""
    return [x.view(torch.float16) if x is not None and x.itemsize == 1 else x for x in tensors]
