"""Attention with many queries for each request."""

import functools
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.flashinfer._scores import Scores, attend, packed_mask, zero
from rtkernels.compat.flashinfer._tensors import PagedCache, tokens_first, with_scales
from rtkernels.compat.flashinfer._wrappers import Wrapper, dense_table, planned_mask
from rtkernels.compat.flashinfer.page import get_seq_lens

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
        lengths = torch.full((1,), len(k), dtype=torch.int32, device=q.device)
        options |= packed_mask(packed_custom_mask, zero(q.device), zero(q.device), lengths)
    elif custom_mask is not None:
        options.update(mask=custom_mask.bool().contiguous().view(len(q), len(k)), causal=False)
    operands = map(with_scales, (q, k, v), (scale_q, scale_k, scale_v))
    return attend(rk.attention, *operands, dtype=o_dtype, return_lse=return_lse, **options)


single_prefill_with_kv_cache_return_lse = functools.partial(
    single_prefill_with_kv_cache, return_lse=True
)


class _PrefillWrapper(Wrapper):
    _items: tuple[Any, Any, int] = None, None, 0
    """`ITEM_MASK`'s arguments, if the plan scores several items."""

    def _options(self, q: Tensor, *factors: float | None, **given: Any) -> dict[str, Any]:
        options = super()._options(q, *factors, **given)
        prefix_lens, places, stride = self._items
        if prefix_lens is not None:
            arrays = dict(prefix_lens=prefix_lens.int(), places=places.int())
            options.update(mask_hook=rk.Hook(ITEM_MASK, **arrays, stride=stride), causal=True)
        return options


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
        if backend == "cudnn":
            refuse(
                "flashinfer.BatchPrefillWithPagedKVCacheWrapper",
                "backend='cudnn'",
                "use another, whose qo_indptr counts tokens",
            )
        buffers = dict(
            qo_indptr=qo_indptr_buf,
            kv_indptr=paged_kv_indptr_buf,
            kv_indices=paged_kv_indices_buf,
            last_page_len=paged_kv_last_page_len_buf,
            mask=custom_mask_buf,
            mask_indptr=mask_indptr_buf,
        )
        super().__init__(
            float_workspace_buffer.device, kv_layout, use_cuda_graph, jit_args, **buffers
        )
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
    ) -> None:
        """Keep a step's page table, masks and options, for every layer's `run`."""
        settings = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        if seq_lens is None:
            seq_lens = get_seq_lens(paged_kv_indptr.cpu(), paged_kv_last_page_len.cpu(), page_size)
        self._keep(
            Scores(*settings, causal),
            seq_lens,
            page_size=page_size,
            non_blocking=non_blocking,
            qo_indptr=qo_indptr,
            kv_indptr=paged_kv_indptr,
            kv_indices=paged_kv_indices,
            last_page_len=paged_kv_last_page_len,
            **dense_table(block_tables, self._backend),
            **planned_mask(custom_mask, packed_custom_mask, qo_indptr, seq_lens, self.device),
        )
        self._items = prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len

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
    ) -> Any:
        """The cache already holds the queries' own keys."""
        options = self._options(q, q_scale, k_scale, window_left=window_left)
        options.update(v_scale=v_scale, sinks=sinks, out=out, lse=lse, return_lse=return_lse)
        return self._run_on_cache(q, paged_kv_cache, **options)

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
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward_return_lse = functools.partialmethod(forward, return_lse=True)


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
    ) -> None:
        """Keep a step's offsets, masks and options, for every layer's `run`."""
        settings = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        seq_lens = kv_indptr.cpu().diff()
        self._keep(
            Scores(*settings, causal),
            seq_lens,
            non_blocking=non_blocking,
            qo_indptr=qo_indptr,
            kv_indptr=kv_indptr,
            **planned_mask(custom_mask, packed_custom_mask, qo_indptr, seq_lens, self.device),
        )
        self._items = prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """The values' heads may have another size than the keys'."""
        options = dict(self._options(q), cu_seqlens_k=self._plan["kv_indptr"])
        k, v = tokens_first(k, self._kv_layout), tokens_first(v, self._kv_layout)
        operands = map(with_scales, (q, k, v))
        return attend(rk.attention, *operands, out=out, lse=lse, return_lse=return_lse, **options)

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
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward_return_lse = functools.partialmethod(forward, return_lse=True)
