"""Decode over one pool of pages, with a table each for keys and values."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import with_scales


def xqa(
    use_fp16: bool,
    token_per_page: int,
    head_size: int,
    head_grp_size: int,
    use_sliding_window: bool,
    sliding_win_size: int,
    multiProcessorCount: int,
    nbKHeads: int,
    qScale: float,
    output: Tensor,
    q: Tensor,
    attentionSinks: Tensor | None,
    pool: Tensor,
    kvCachePageList: Tensor,
    maxSeqLen: int,
    seqLen: Tensor,
    batchSize: int,
    kvCacheScale: Tensor,
    semaphores: Tensor,
    scratch: Tensor,
) -> None:
    """`rk.paged_attention` into `output`. `kvCacheScale` applies to a pool of FP8 codes only.

    That op has one table for both caches, so the listed pages are first copied in order.
    """
    listed = kvCachePageList.view(torch.int32).flatten()
    width = -(-maxSeqLen // token_per_page)
    page = nbKHeads, token_per_page, head_size
    rows = pool.view(-1, nbKHeads * token_per_page * head_size)
    pages = rk.gather_rows(rows, listed[: batchSize * 2 * width]).view(-1, *page)
    table = torch.arange(pages.shape[0], device=q.device).view(batchSize, 2, width)[:, 0]
    heads = -1, nbKHeads * head_grp_size, head_size
    rk.paged_attention(
        q.view(heads)[:batchSize],
        with_scales(pages[: pages.shape[0] - width], kvCacheScale),
        with_scales(pages[width:], kvCacheScale),
        table,
        seqLen.view(torch.int32).flatten()[:batchSize],
        layout="HND",
        scale=qScale * head_size**-0.5,
        window=(sliding_win_size - 1, 0) if use_sliding_window else None,
        sinks=None if attentionSinks is None else attentionSinks.flatten(),
        out=output.view(heads)[:batchSize],
    )
