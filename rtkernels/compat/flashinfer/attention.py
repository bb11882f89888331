"""Attention for a batch that mixes prefills and decodes."""

import torch
from torch import Tensor

from rtkernels.compat.flashinfer._scores import Scores
from rtkernels.compat.flashinfer._tensors import PagedCache
from rtkernels.compat.flashinfer._wrappers import Wrapper, refuse_profiler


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
        options = dict(self._options(q), out=out, lse=lse, return_lse=True)
        if logits_soft_cap > 0:
            options.update(softcap=logits_soft_cap)
        return self._run_on_cache(q, kv_cache, **options)
