"""Attention for a batch that mixes prefills and decodes, and FlashInfer's own variants."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._caches import PagedCache
from rtkernels.compat.flashinfer._scores import Scores, attend
from rtkernels.compat.flashinfer._wrappers import Wrapper, refuse_profiler
from rtkernels.compat.flashinfer.jit.core import gen_module
from rtkernels.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

CAUSAL_OR_IN_RANGE = """
    const int distance = query - key;
    if (distance >= 0 && (window < 0 || distance <= window)) return true;
    const bool is_near = range_window <= 0 || distance < range_window;
    return ranges(token, 0) <= key && key <= ranges(token, 1) && is_near;
"""

gen_batch_attention_module = gen_module


class BatchAttention(Wrapper):
    """`rk.paged_attention`, with lengths in tokens and always a log-sum-exp."""

    def __init__(self, kv_layout: str = "NHD", device: str = "cuda") -> None:
        super().__init__(torch.device(device), kv_layout)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        use_profiler: bool = False,
    ) -> None:
        """Keep a step's page table and options, for every layer's `run`."""
        refuse_profiler(use_profiler)
        scores = Scores(logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, causal=causal)
        arrays = dict(qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_indices=kv_indices)
        self._keep(scores, kv_len_arr, page_size=page_size, **arrays)

    def run(
        self,
        q: Tensor,
        kv_cache: PagedCache,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A soft cap that is given here replaces the plan's."""
        options = self._options(q)
        if logits_soft_cap > 0:
            options.update(softcap=logits_soft_cap)
        operands = self._operands(q, kv_cache, options)
        return attend(rk.paged_attention, operands, options, out, lse, True)


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """Its `run` takes the sinks and the scale after the cache."""

    def __init__(
        self,
        *args: Any,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
        **options: Any,
    ) -> None:
        """These keywords choose FlashInfer's module; `plan` says them again."""
        super().__init__(*args, **options)
        self._has_sink_variant = True


class BatchPrefillWithCausalBidirectionalRangesWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """Causal attention, in which a query may also see a range of keys, such as its image's."""

    def __init__(
        self,
        *args: Any,
        pos_encoding_mode: str = "NONE",
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        o_data_type: torch.dtype | None = None,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        **options: Any,
    ) -> None:
        """Of these keywords, which choose FlashInfer's module, only `o_data_type` has an effect."""
        super().__init__(*args, **options)
        self._own_dtype = o_data_type

    def run(  # type: ignore[override]
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        bidirectional_ranges: Tensor,
        causal_window_left: int = -1,
        range_window_left: int = -1,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """The ranges are `[tokens, 2]`: each query's first and last key, or -1 twice.

        `causal_window_left` is a greatest distance, and `range_window_left` a number of keys.
        """
        windows = dict(window=causal_window_left, range_window=range_window_left)
        options = self._options(q, q_scale, k_scale)
        hook = rk.Hook(CAUSAL_OR_IN_RANGE, ranges=bidirectional_ranges, **windows)
        options.update(mask_hook=hook, causal=False)
        operands, dtype = (
            self._operands(q, paged_kv_cache, options, kv_cache_sf),
            self._dtype or self._own_dtype,
        )
        return attend(rk.paged_attention, operands, options, out, lse, return_lse, v_scale, dtype)

    forward = run  # type: ignore[assignment]
