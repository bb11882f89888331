"""The decode call that FlashInfer hands to cuDNN."""

import torch
from torch import Tensor

import rtkernels as rk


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
    """`rk.paged_attention` over HND caches. Without a table, each request has one page.

    As in FlashInfer with cuDNN's front end, strides locate the requests, not the offsets.
    """
    if actual_seq_lens_kv is None:
        actual_seq_lens_kv = torch.full((len(q),), max_sequence_kv, device=q.device)
    if block_tables is None:
        block_tables = torch.arange(len(q), device=q.device)[:, None]
    seq_lens = actual_seq_lens_kv.to(q.device, non_blocking=True).flatten()
    return rk.paged_attention(
        q,
        k_cache,
        v_cache,
        block_tables,
        seq_lens,
        layout="HND",
        scale=scale,
        max_seqlen_k=max_sequence_kv,
        out=out,
    )
