"""Attention over shared prefixes, and merging results whose log-sum-exps are in base 2."""

from collections.abc import Sequence

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._caches import PagedCache
from rtkernels.compat.flashinfer._wrappers import Workspaces
from rtkernels.compat.flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
from rtkernels.compat.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    single_prefill_with_kv_cache_return_lse,
)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """`rk.merge_states` of two parts."""
    return rk.merge_states([v_a, v_b], [s_a.float(), s_b.float()], lse_base=2)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """`merge_state` into `v` and `s`, for the tokens that `mask` marks True."""
    s = s.float()
    rk.merge_states([v, v_other], [s, s_other.float()], lse_base=2, mask=mask, out=(v, s))


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """`rk.merge_states` along the second axis of `[tokens, parts, heads, ...]`."""
    return rk.merge_states(v.transpose(0, 1), s.float().transpose(0, 1), lse_base=2)


class MultiLevelCascadeAttentionWrapper(Workspaces):
    """A `BatchPrefillWithPagedKVCacheWrapper` for each level, the last being the requests' own."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        lists = (
            qo_indptr_buf_arr,
            paged_kv_indptr_buf_arr,
            paged_kv_indices_buf_arr,
            paged_kv_last_page_len_buf_arr,
        )
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(
                float_workspace_buffer, kv_layout, use_cuda_graph, *buffers
            )
            for buffers in zip(*(given or [None] * num_levels for given in lists), strict=True)
        ]
        self.is_cuda_graph_enabled = use_cuda_graph

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]
    ) -> None:
        """Does nothing."""

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> None:
        """`causal` holds in the last level; positions and windows count within each level."""
        lists = qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len
        for level, starts, indptr, indices, last in list(zip(self._levels, *lists, strict=True)):
            level.plan(
                *(starts, indptr, indices, last, num_qo_heads, num_kv_heads, head_dim, page_size),
                causal=causal and level is self._levels[-1],
                pos_encoding_mode=pos_encoding_mode,
                sm_scale=sm_scale,
                window_left=window_left,
                logits_soft_cap=logits_soft_cap,
                rope_scale=rope_scale,
                rope_theta=rope_theta,
            )

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        """Each token's attention over its group's keys in every level."""
        merged = self._levels[-1].run_return_lse(q, paged_kv_cache)
        for level in self._levels[:-1]:
            merge_state_in_place(*merged, *level.run_return_lse(q, paged_kv_cache))
        return merged[0]

    begin_forward = plan
    forward = run


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(Workspaces):
    """Decodes that all attend to one dense prefix, and each to its own pages."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._own = BatchDecodeWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout)
        self._kv_layout = kv_layout

    def begin_forward(
        self,
        unique_kv_indptr: Tensor,
        unique_kv_indices: Tensor,
        unique_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: str | torch.dtype = "float16",
    ) -> None:
        """Keep the page table of the requests' own keys."""
        pages = unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len
        self._own.plan(*pages, num_qo_heads, num_kv_heads, head_dim, page_size)

    def forward(
        self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: PagedCache
    ) -> Tensor:
        """`q` is `[batch, heads, head_dim]`."""
        shared = single_prefill_with_kv_cache_return_lse(
            q, k_shared, v_shared, kv_layout=self._kv_layout
        )
        return merge_state(*shared, *self._own.run_return_lse(q, unique_kv_cache))[0]


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(Workspaces):
    """Packed queries that all attend to one dense prefix, and each to its request's pages."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._own = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout)
        self._kv_layout = kv_layout

    def begin_forward(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> None:
        """Keep the page table of the requests' own keys."""
        arrays = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        self._own.plan(*arrays, num_qo_heads, num_kv_heads, head_dim, page_size)

    def forward(
        self,
        q: Tensor,
        k_shared: Tensor,
        v_shared: Tensor,
        unique_kv_cache: PagedCache,
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """`causal` holds for a request's own keys. As in FlashInfer, nothing is rotated."""
        shared = single_prefill_with_kv_cache_return_lse(
            q, k_shared, v_shared, kv_layout=self._kv_layout, sm_scale=sm_scale
        )
        own = self._own.forward_return_lse(q, unique_kv_cache, causal, sm_scale=sm_scale)
        return merge_state(*shared, *own)[0]
