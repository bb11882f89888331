"""Latent attention in its absorbed form."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._direct import trtllm_batch_decode_with_kv_cache_mla
from rtkernels.compat.flashinfer._scores import Scores, attend
from rtkernels.compat.flashinfer._wrappers import Wrapper, refuse_profiler

__all__ = ["BatchMLAPagedAttentionWrapper", "trtllm_batch_decode_with_kv_cache_mla"]

CUTLASS_SCALE = (128 + 64) ** -0.5  # that backend has no plan, and assumes DeepSeek's heads


class BatchMLAPagedAttentionWrapper(Wrapper):
    """`rk.mla_attention` for packed queries, over caches of `[pages, page_size, width]`."""

    # Before a replay, SGLang plans through these private names.
    _causal: Any = False
    _sm_scale: Any = None
    _float_workspace_buffer = _int_workspace_buffer = _pin_memory_int_workspace_buffer = None
    _qo_indptr_buf = property(lambda self: self._buffers["qo_indptr"])
    _kv_indptr_buf = property(lambda self: self._buffers["kv_indptr"])
    _kv_indices_buf = property(lambda self: self._buffers["kv_indices"])
    _kv_len_arr_buf = property(lambda self: self._buffers["seq_lens"])
    _cached_module = property(lambda self: SimpleNamespace(plan=self._plan_from_host))

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        buffers = dict(
            qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_indices=kv_indices, seq_lens=kv_len_arr
        )
        super().__init__(float_workspace_buffer.device, "NHD", use_cuda_graph, **buffers)
        self._backend = backend

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        use_profiler: bool = False,
    ) -> None:
        """Keep a step's page table and options, for every layer's `run`."""
        refuse_profiler(use_profiler)
        arrays = dict(qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_indices=kv_indices)
        self._keep(
            Scores(sm_scale=sm_scale, causal=causal), kv_len_arr, page_size=page_size, **arrays
        )

    def _plan_from_host(self, *arguments: Any) -> None:
        """After three workspaces come the offsets and lengths. The pages are in their buffer."""
        # Copies, since the caller may rewrite pinned arrays before the GPU has fetched them.
        qo_indptr, kv_indptr, lengths = (x.clone() for x in arguments[3:6])
        arrays = dict(qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_indices=self._kv_indices_buf)
        scores = Scores(sm_scale=self._sm_scale, causal=self._causal)
        self._keep(scores, lengths, page_size=self._page_size, **arrays)

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
    ) -> Any:
        """The "cutlass" backend decodes by `kv_len` and a dense `page_table`, without a plan."""
        options: dict[str, Any] = dict(scale=CUTLASS_SCALE)
        table: Any = page_table, kv_len
        if self._backend != "cutlass":
            options = self._options(q_pe)
            table = self._table(ckv_cache.shape[1], options)
        operands, options["pe_cache"] = (q_nope, q_pe, ckv_cache, *table), kpe_cache
        if return_lse_base_on_e and return_lse:
            out, natural_lse = rk.mla_attention(*operands, out=out, return_lse=True, **options)
            return out, natural_lse if lse is None else lse.copy_(natural_lse)
        return attend(rk.mla_attention, operands, options, out, lse, return_lse)
