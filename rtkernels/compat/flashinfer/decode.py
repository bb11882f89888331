"""Attention with one query for each request."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import counting, with_scales
from rtkernels.compat.flashinfer._caches import PagedCache, tokens_first
from rtkernels.compat.flashinfer._direct import (
    trtllm_batch_decode_with_kv_cache,
    trtllm_batch_decode_with_kv_cache_mla,
    xqa_batch_decode_with_kv_cache,
)
from rtkernels.compat.flashinfer._scores import Scores, attend
from rtkernels.compat.flashinfer._wrappers import (
    Wrapper,
    asks_for_invariance,
    dense_table,
    paged_lengths,
)
from rtkernels.compat.flashinfer.cudnn import cudnn_batch_decode_with_kv_cache
from rtkernels.compat.flashinfer.jit.core import gen_module
from rtkernels.compat.flashinfer.utils import get_device_sm_count

__all__ = [
    "BatchDecodeMlaWithPagedKVCacheWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "cudnn_batch_decode_with_kv_cache",
    "fast_decode_plan",
    "get_device_sm_count",
    "single_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache_mla",
    "xqa_batch_decode_with_kv_cache",
]

gen_single_decode_module = gen_batch_decode_module = gen_module


def _grouped_size_compiled_for_decode_kernels(num_qo_heads: int, num_kv_heads: int) -> bool:
    """SGLang imports it. Any number of heads may share a KV head."""
    return True


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`rk.attention` for one query, `[heads, head_dim]`."""
    scores = Scores(
        pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    operands = [
        with_scales(x) for x in (q[None], tokens_first(k, kv_layout), tokens_first(v, kv_layout))
    ]
    options = scores.options(q, q_scale, k_scale)
    result = attend(rk.attention, operands, options, return_lse=return_lse, v_scale=v_scale)
    return (result[0][0], result[1][0]) if return_lse else result[0]


class _DecodeWrapper(Wrapper):
    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        use_tensor_cores: bool,
        indptr: Tensor | None,
        indices: Tensor | None,
        last_page_len: Tensor | None,
        jit_args: Any = None,
    ) -> None:
        buffers = dict(kv_indptr=indptr, kv_indices=indices, last_page_len=last_page_len)
        super().__init__(workspace.device, kv_layout, use_cuda_graph, jit_args, **buffers)
        self.use_tensor_cores = use_tensor_cores

    def _keep_pages(
        self,
        scores: Scores,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        page_size: int,
        seq_lens: Tensor | None = None,
        **more: Any,
    ) -> None:
        if seq_lens is None:
            seq_lens = paged_lengths(indptr, last_page_len, page_size)
        arrays = dict(kv_indptr=indptr, kv_indices=indices, last_page_len=last_page_len)
        self._keep(scores, seq_lens, page_size=page_size, **arrays, **more)


class BatchDecodeWithPagedKVCacheWrapper(_DecodeWrapper):
    """`rk.paged_attention` for `[batch, heads, head_dim]`."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
    ) -> None:
        buffers = paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, use_tensor_cores, *buffers, jit_args
        )
        self._backend, self._batch = backend, 0

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: str | torch.dtype | None = "float16",
        kv_data_type: str | torch.dtype | None = None,
        data_type: str | torch.dtype | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        *,
        o_data_type: str | torch.dtype | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
    ) -> None:
        """Keep a step's page table and options, for every layer's `run`."""
        settings = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        pages = indptr, indices, last_page_len, page_size, seq_lens
        self._keep_pages(
            Scores(*settings),
            *pages,
            non_blocking=non_blocking,
            dtype=o_data_type,
            batch_invariant=asks_for_invariance(fixed_split_size, disable_split_kv),
            **dense_table(block_tables, self._backend),
        )
        self._batch = self._arrays["seq_lens"].shape[0]

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """The requests share the rows of `q` equally, and each one's attend causally."""
        rows, batch = q.shape[0], self._batch
        queries = q_len_per_req or rows // (batch or 1) or 1
        if batch and rows != batch * queries:
            raise ValueError(f"q has {rows} rows; expected {queries} for each of {batch} requests")
        starts = counting(batch + 1, q.device) * queries if queries > 1 else None
        options = self._options(
            q, q_scale, k_scale, window_left=window_left, starts=starts, sinks=sinks, variant=args
        )
        if queries > 1:
            options.update(cu_seqlens_q=starts, max_seqlen_q=queries, causal=True)
        operands = self._operands(q, paged_kv_cache, options, kv_cache_sf)
        return attend(
            rk.paged_attention, operands, options, out, lse, return_lse, v_scale, self._dtype
        )

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """`run`, with options that replace the plan's."""
        settings = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        self._scores = Scores(*settings)
        return self.run(
            q,
            paged_kv_cache,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            return_lse=return_lse,
        )

    begin_forward = plan


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    *args: Any,
    global_override_indptr_cpu: Tensor | None = None,
    **options: Any,
) -> None:
    """`plan` for a caller that fills a CUDA graph's buffers itself. It keeps the result's dtype."""
    table = indptr, indices, last_page_len
    options.update(
        seq_lens=paged_lengths(indptr, last_page_len, page_size), o_data_type=self._dtype
    )
    if self.is_cuda_graph_enabled:
        buffers = self._buffers
        table = buffers["kv_indptr"], buffers["kv_indices"], buffers["last_page_len"]
    sizes = num_qo_heads, num_kv_heads, head_dim, page_size
    BatchDecodeWithPagedKVCacheWrapper.plan(self, *table, *sizes, *args, **options)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """Its base class in CUDA-graph mode."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


class BatchDecodeMlaWithPagedKVCacheWrapper(_DecodeWrapper):
    """`rk.mla_attention` for unrotated `q_pe` and keys, whose neighbouring channels it rotates."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
    ) -> None:
        buffers = paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer
        super().__init__(float_workspace_buffer, "NHD", use_cuda_graph, use_tensor_cores, *buffers)

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        head_dim_compressed_kv: int,
        page_size: int,
        sm_scale: float,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        data_type: str | torch.dtype = "float16",
        q_data_type: str | torch.dtype | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> None:
        """Keep a step's page table and options, for every layer's `run`."""
        scores = Scores(
            "ROPE_LLAMA", window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        self._keep_pages(scores, indptr, indices, last_page_len, page_size, non_blocking=False)

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        paged_ckv_cache: Tensor,
        paged_kpe_cache: Tensor,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool = False,
    ) -> Any:
        """The caches are `[pages, page_size, width]`."""
        options = self._options(q_pe, q_scale, k_scale)
        options.update(pe_cache=paged_kpe_cache, rope_interleaved=True)
        operands = q_nope, q_pe, paged_ckv_cache, *self._table(paged_ckv_cache.shape[1], options)
        return attend(rk.mla_attention, operands, options, out, lse, return_lse, v_scale)
