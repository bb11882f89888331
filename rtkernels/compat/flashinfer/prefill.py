"""Attention with many queries for each request."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import offsets_of, with_scales
from rtkernels.compat.flashinfer._caches import PagedCache, tokens_first
from rtkernels.compat.flashinfer._direct import (
    trtllm_batch_context_with_kv_cache,
    trtllm_ragged_attention_deepseek,
)
from rtkernels.compat.flashinfer._scores import Scores, attend, packed_mask, zero
from rtkernels.compat.flashinfer._wrappers import (
    Wrapper,
    asks_for_invariance,
    dense_table,
    paged_lengths,
    planned_mask,
)
from rtkernels.compat.flashinfer.cudnn import cudnn_batch_prefill_with_kv_cache
from rtkernels.compat.flashinfer.jit.core import gen_module

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "cudnn_batch_prefill_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_batch_context_with_kv_cache",
    "trtllm_ragged_attention_deepseek",
]

gen_single_prefill_module = gen_batch_prefill_module = gen_module

# After a prefix that all see, a token sees only its own item. `places` counts from its delimiter.
ITEM_MASK = """
    const int prefix = prefix_lens(request);
    if (query < prefix || key < prefix) return true;
    return query - key < places(request * stride + query - prefix);
"""


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
) -> Any:
    """`rk.attention` for one request. The scales, one per head, are those of FP8 tensors."""
    settings = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    options = Scores(*settings, causal).options(q)
    k, v = tokens_first(k, kv_layout), tokens_first(v, kv_layout)
    if packed_custom_mask is not None:
        lengths = torch.full((1,), k.shape[0], dtype=torch.int32, device=q.device)
        options |= packed_mask(packed_custom_mask, zero(q.device), zero(q.device), lengths)
    elif custom_mask is not None:
        options.update(
            mask=custom_mask.bool().contiguous().view(q.shape[0], k.shape[0]), causal=False
        )
    operands = with_scales(q, scale_q), with_scales(k, scale_k), with_scales(v, scale_v)
    return attend(rk.attention, operands, options, return_lse=return_lse, dtype=o_dtype)


def single_prefill_with_kv_cache_return_lse(*args: Any, **options: Any) -> Any:
    """`single_prefill_with_kv_cache`, which also gives the log-sum-exps."""
    options["return_lse"] = True
    return single_prefill_with_kv_cache(*args, **options)


class _PrefillWrapper(Wrapper):
    def _keep_items(self, prefix_lens: Tensor | None, places: Any, stride: int | Tensor) -> None:
        """Add `ITEM_MASK` to the plan, if it scores several items."""
        if prefix_lens is not None:
            arrays = dict(prefix_lens=prefix_lens, places=places)
            arrays = {name: x.flatten().to(self.device, torch.int32) for name, x in arrays.items()}
            hook = rk.Hook(ITEM_MASK, **arrays, stride=int(stride))
            self._planned_options.update(mask_hook=hook, causal=True)


class BatchPrefillWithPagedKVCacheWrapper(_PrefillWrapper):
    """`rk.paged_attention` for packed queries, `[tokens, heads, head_dim]`."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
    ) -> None:
        buffers = dict(
            qo_indptr=qo_indptr_buf,
            kv_indptr=paged_kv_indptr_buf,
            kv_indices=paged_kv_indices_buf,
            last_page_len=paged_kv_last_page_len_buf,
            mask=custom_mask_buf,
            mask_indptr=mask_indptr_buf,
        )
        layout = "HND" if backend == "cudnn" else kv_layout  # whatever it is told
        super().__init__(float_workspace_buffer.device, layout, use_cuda_graph, jit_args, **buffers)
        self._backend = backend

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        *,
        o_data_type: str | torch.dtype | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
    ) -> None:
        """Keep a step's page table, masks and options, for every layer's `run`."""
        settings = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        if seq_lens is None:
            seq_lens = paged_lengths(paged_kv_indptr, paged_kv_last_page_len, page_size)
        if self._backend == "cudnn":  # whose qo_indptr may count elements
            in_tokens = qo_indptr // (num_qo_heads * head_dim_qk)
            qo_indptr = in_tokens if seq_lens_q is None else offsets_of(seq_lens_q.flatten()).int()
        self._keep(
            Scores(*settings, causal),
            seq_lens,
            page_size=page_size,
            non_blocking=non_blocking,
            dtype=o_data_type,
            batch_invariant=asks_for_invariance(fixed_split_size, disable_split_kv),
            qo_indptr=qo_indptr,
            kv_indptr=paged_kv_indptr,
            kv_indices=paged_kv_indices,
            last_page_len=paged_kv_last_page_len,
            **dense_table(block_tables, self._backend),
            **planned_mask(custom_mask, packed_custom_mask, qo_indptr, seq_lens, self.device),
        )
        self._keep_items(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len)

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
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """The cache already holds the queries' own keys."""
        options = self._options(
            q, q_scale, k_scale, window_left=window_left, sinks=sinks, variant=args
        )
        operands = self._operands(q, paged_kv_cache, options, kv_cache_sf)
        return attend(
            rk.paged_attention, operands, options, out, lse, return_lse, v_scale, self._dtype
        )

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        self._scores = Scores(*settings, causal)
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan


class BatchPrefillWithRaggedKVCacheWrapper(_PrefillWrapper):
    """`rk.attention` for packed queries and keys."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
    ) -> None:
        buffers = dict(qo_indptr=qo_indptr_buf, kv_indptr=kv_indptr_buf)
        buffers.update(mask=custom_mask_buf, mask_indptr=mask_indptr_buf)
        super().__init__(
            float_workspace_buffer.device, kv_layout, use_cuda_graph, jit_args, **buffers
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        *,
        o_data_type: str | torch.dtype | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        """Keep a step's offsets, masks and options, for every layer's `run`."""
        settings = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        seq_lens = kv_indptr.cpu().diff()
        self._keep(
            Scores(*settings, causal),
            seq_lens,
            non_blocking=non_blocking,
            dtype=o_data_type,
            batch_invariant=asks_for_invariance(fixed_split_size, disable_split_kv),
            qo_indptr=qo_indptr,
            kv_indptr=kv_indptr,
            **planned_mask(custom_mask, packed_custom_mask, qo_indptr, seq_lens, self.device),
        )
        self._keep_items(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len)

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """The values' heads may have another size than the keys'."""
        options = self._options(q, q_scale, k_scale, variant=args)
        options["cu_seqlens_k"] = self._plan["kv_indptr"]
        k, v = tokens_first(k, self._kv_layout), tokens_first(v, self._kv_layout)
        operands = with_scales(q), with_scales(k), with_scales(v)
        return attend(rk.attention, operands, options, out, lse, return_lse, v_scale, self._dtype)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        self._scores = Scores(*settings, causal)
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
