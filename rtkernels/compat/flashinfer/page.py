"""Writing to paged caches, whose page tables are flat."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._tensors import FP8_ELEMENTS, PagedCache, split_cache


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
    k, v = _copyable(append_key), _copyable(append_value)
    rk.write_kv_cache(k, v, _copyable(k_cache), _copyable(v_cache), slots)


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
    latent, pe, cache, pe_cache = map(_copyable, (append_ckv, append_kpe, ckv_cache, kpe_cache))
    slots = rk.kv_slots(
        kv_indices, batch_indices, positions, page_size=cache.shape[1], page_indptr=kv_indptr
    )
    rk.write_mla_cache(latent, pe, cache, slots, pe_cache=pe_cache)


def _copyable(x: Tensor) -> Tensor:
    """FP8 codes, two to an element. A write to a cache of the same dtype only copies bits."""
    return x.view(torch.float16) if x.dtype in FP8_ELEMENTS else x
