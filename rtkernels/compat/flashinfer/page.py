"""Writing to paged caches, whose page tables are flat."""

import dataclasses
from typing import Any

from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import copyable
from rtkernels.compat.flashinfer._caches import PagedCache, scaled_caches, split_cache
from rtkernels.compat.flashinfer.jit.core import gen_module

gen_page_module = gen_module


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each request's tokens. Unlike `rk.paged_seq_lens`, it also takes tensors on the host."""
    return (kv_indptr.diff() - 1).clamp(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor, seq_lens: Tensor, nnz: int
) -> tuple[Tensor, Tensor]:
    """`rk.token_positions`; `seq_lens` includes the appended tokens."""
    return rk.token_positions(seq_lens, cu_seqlens_q=append_indptr, num_tokens=int(nnz))


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """`rk.write_kv_cache` at the `rk.kv_slots` of these requests and positions."""
    k_cache, v_cache = split_cache(paged_kv_cache, kv_layout)
    slots = rk.kv_slots(
        kv_indices, batch_indices, positions, page_size=k_cache.shape[1], page_indptr=kv_indptr
    )
    k, v = copyable(append_key), copyable(append_value)
    rk.write_kv_cache(k, v, copyable(k_cache), copyable(v_cache), slots)


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """The same by `rk.write_mla_cache`."""
    latent, pe, cache, pe_cache = map(copyable, (append_ckv, append_kpe, ckv_cache, kpe_cache))
    slots = rk.kv_slots(
        kv_indices, batch_indices, positions, page_size=cache.shape[1], page_indptr=kv_indptr
    )
    rk.write_mla_cache(latent, pe, cache, slots, pe_cache=pe_cache)


def block_sparse_indices_to_vector_sparse_offsets(
    block_sparse_indices: Tensor,
    block_sparse_indptr: Tensor,
    vector_sparse_offsets: Tensor,
    vector_sparse_indptr: Tensor,
    kv_lens: Tensor,
    stride_block: int,
    stride_n: int,
    block_size: int,
) -> Tensor:
    """Where each request's keys lie in a cache with these strides."""
    if block_size == 1:
        return block_sparse_indices * stride_block
    requests, positions = rk.token_positions(
        vector_sparse_indptr.diff(),
        cu_seqlens_q=vector_sparse_indptr,
        num_tokens=vector_sparse_offsets.shape[0],
    )
    table: dict[str, Any] = dict(page_size=block_size, page_indptr=block_sparse_indptr)
    slots = rk.kv_slots(block_sparse_indices, requests, positions, **table)
    offsets = slots // block_size * stride_block + slots % block_size * stride_n
    is_key = (slots >= 0) & (positions < kv_lens[requests])
    return vector_sparse_offsets.copy_(offsets.where(is_key, vector_sparse_offsets))


def nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: Tensor,
    append_value: Tensor,
    slot_mapping: Tensor,
    paged_kv_cache: PagedCache,
    kv_cache_sf: PagedCache,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    kv_layout: str = "NHD",
    nvfp4_4over6: None = None,
) -> None:
    """`rk.write_kv_cache` into NVFP4. Rows past the last slot are padding."""
    if nvfp4_4over6 is not None:
        refuse("flashinfer.nvfp4_quantize_append_*", "nvfp4_4over6", "leave it None")
    k_cache, v_cache = (
        dataclasses.replace(cache, global_scale=_scalar(scale, append_key))
        for cache, scale in zip(
            scaled_caches(paged_kv_cache, kv_cache_sf, kv_layout), (k_scale, v_scale), strict=True
        )
    )
    rows = len(slot_mapping)
    rk.write_kv_cache(append_key[:rows], append_value[:rows], k_cache, v_cache, slot_mapping)


def _scalar(scale: Tensor | float, like: Tensor) -> Tensor | float:
    if isinstance(scale, Tensor) and scale.device == like.device:
        return scale.reshape(())
    return float(scale)
