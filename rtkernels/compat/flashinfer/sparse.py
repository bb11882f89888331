"""Attention over some blocks of one sequence's scores."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import multiply, offsets_of, with_scales
from rtkernels.compat.flashinfer._scores import LOG2_E, Scores, attend
from rtkernels.compat.flashinfer._wrappers import Wrapper, planned_mask

BLOCK_MASK = """
    const int rows = mask.size(1), columns = mask.size(2);
    return mask(first_blocks(request) + key / columns, token - request * rows, key % columns);
"""


class _SparseWrapper(Wrapper):
    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        super().__init__(float_workspace_buffer.device)

    def reset_workspace_buffer(
        self,
        float_workspace_buffer: Tensor,
        int_workspace_buffer: Tensor,
        vector_sparse_indices_buffer: Tensor | None = None,
        vector_sparse_indptr_buffer: Tensor | None = None,
    ) -> None:
        """Does nothing."""


class BlockSparseAttentionWrapper(_SparseWrapper):
    """`rk.paged_attention` in which a row of blocks is a request, and its blocks are pages.

    Positions, and with them `causal`, count along the keys that a row keeps.
    """

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype = "float16",
        non_blocking: bool = True,
    ) -> None:
        """Keep a BSR pattern of `R` x `C` blocks; `mask`, `[blocks, R, C]`, refines them."""
        if len(indices) and (int(indices.max()) + 1) * C > N:
            raise ValueError(f"indices has {int(indices.max())}; N holds {N // C} blocks")
        qo_indptr = (torch.arange(len(indptr), dtype=torch.int32) * R).clamp(max=M)
        seq_lens = indptr.cpu().diff() * C
        masks = planned_mask(None, packed_mask, qo_indptr, seq_lens, self.device)
        if mask is not None and packed_mask is None and len(indices):
            if mask.shape != (len(indices), R, C):
                raise ValueError(
                    f"mask has shape {list(mask.shape)}; expected {[len(indices), R, C]}"
                )
            masks = dict(block_mask=mask.bool())
        scores = Scores(
            pos_encoding_mode, -1, logits_soft_cap, sm_scale, rope_scale, rope_theta, causal
        )
        arrays = dict(masks, qo_indptr=qo_indptr, kv_indptr=indptr, kv_indices=indices)
        self._keep(
            scores, seq_lens, page_size=C, non_blocking=non_blocking, dtype=o_data_type, **arrays
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """Each is `[tokens, heads, head_dim]`. The scales, one per head, are those of FP8."""
        plan, options, size = self._plan, self._options(q), self._page_size
        if "block_mask" in plan:
            hook = rk.Hook(BLOCK_MASK, mask=plan["block_mask"], first_blocks=plan["kv_indptr"])
            options.update(mask_hook=hook, causal=False)
        k, v = k.unflatten(0, (-1, size)), v.unflatten(0, (-1, size))
        qkv = with_scales(q, scale_q), with_scales(k, scale_k), with_scales(v, scale_v)
        operands = *qkv, *self._table(size, options)
        return attend(
            rk.paged_attention, operands, options, out, lse, return_lse, None, self._dtype
        )

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """`run`, with options that replace the plan's."""
        settings = pos_encoding_mode, -1, logits_soft_cap, sm_scale, rope_scale, rope_theta
        self._scores = Scores(*settings, self._scores.causal)
        return self.run(q, k, v, scale_q, scale_k, scale_v)

    begin_forward = plan


class VariableBlockSparseAttentionWrapper(_SparseWrapper):
    """`rk.sparse_attention` with blocks of any sizes, and a pattern for each KV head."""

    def plan(
        self,
        block_mask_map: Tensor,
        block_row_sz: Tensor,
        block_col_sz: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
    ) -> None:
        """Keep the `[kv_heads, rows, columns]` blocks that are True, and their sizes."""
        self._set_scores(causal, pos_encoding_mode, logits_soft_cap, sm_scale)
        self._arrays = dict(
            block_mask=block_mask_map.to(self.device, torch.bool),
            rows=offsets_of(block_row_sz.to(self.device)),
            columns=offsets_of(block_col_sz.to(self.device)),
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """Each is head-major, `[heads, tokens, head_dim]`, and so are the results."""
        plan, options = self._plan, self._scores.options(q)
        out = q.new_empty(*q.shape[:-1], v.shape[-1]) if out is None else out
        _, natural_lse = rk.sparse_attention(
            q.transpose(0, 1),
            k.transpose(0, 1),
            v.transpose(0, 1),
            plan["block_mask"],
            block_offsets=(plan["rows"], plan["columns"]),
            scale=options["scale"],
            softcap=options["softcap"],
            return_lse=True,
            out=out.transpose(0, 1),
        )
        if return_lse or lse is not None:
            lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if lse is None else lse
            multiply(natural_lse.T[..., None], LOG2_E, out=lse[..., None])
        return (out, lse) if return_lse else out

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """`run`, with options that replace the plan's."""
        self._set_scores(False, pos_encoding_mode, logits_soft_cap, sm_scale)
        return self.run(q, k, v)

    def _set_scores(
        self, causal: bool, pos_encoding_mode: str, cap: float | None, scale: float | None
    ) -> None:
        if causal or pos_encoding_mode != "NONE":
            refuse(
                "flashinfer.VariableBlockSparseAttentionWrapper",
                "causal or pos_encoding_mode",
                "use rk.rope and rk.sparse_attention, whose positions also count the dropped keys",
            )
        self._scores = Scores(logits_soft_cap=cap, sm_scale=scale)
