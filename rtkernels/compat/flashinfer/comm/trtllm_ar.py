"""`allreduce_fusion` for flat arrays, with a tensor for a workspace."""

from typing import Any

import torch
from torch import Tensor

from rtkernels.compat import _allreduce
from rtkernels.compat.flashinfer.comm.allreduce import (
    AllReduceFusionWorkspace,
    allreduce_fusion,
    create_allreduce_fusion_workspace,
)
from rtkernels.compat.flashinfer.utils import round_up


def trtllm_create_ipc_workspace_for_all_reduce_fusion(
    tp_rank: int,
    tp_size: int,
    max_token_num: int,
    hidden_dim: int,
    use_fp32_lamport: bool = False,
    group: Any = None,
) -> tuple[list[list[int]], Tensor]:
    """What destroys a workspace, and what names it: by its length, which a tracer can read."""
    handle = create_allreduce_fusion_workspace(world_size=tp_size, group=group).handle
    return [[handle]], torch.zeros(handle, dtype=torch.int64)


def trtllm_destroy_ipc_workspace_for_all_reduce_fusion(
    workspace: list[list[int]], group: Any = None
) -> None:
    """All ranks call it together."""
    _allreduce.dispose(workspace[0][0])


trtllm_destroy_ipc_workspace_for_all_reduce = trtllm_destroy_ipc_workspace_for_all_reduce_fusion


def compute_fp4_swizzled_layout_sf_size(total_row: int, total_column: int) -> int:
    """The bytes of so many scales in tiles of 128 x 4."""
    return round_up(total_row, 128) * round_up(total_column, 4)


def trtllm_allreduce_fusion(
    allreduce_in: Tensor,
    world_size: int,
    world_rank: int,
    token_num: int,
    hidden_dim: int,
    workspace_ptrs: Tensor,
    launch_with_pdl: bool,
    trigger_completion_at_end: bool,
    fp32_acc: bool,
    pattern_code: int,
    use_oneshot: bool | None,
    allreduce_out: Tensor | None,
    residual_in: Tensor | None,
    residual_out: Tensor | None,
    norm_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    rms_gamma: Tensor | None,
    rms_eps: float | None,
    scale_factor: Tensor | float | None,
    layout_code: int | None,
) -> None:
    """Writes those of the results that the pattern has."""

    def rows(x: Tensor | None) -> Any:
        return None if x is None else x.view(-1, hidden_dim)[:token_num]

    residual = rows(residual_in)
    allreduce_fusion(
        *(rows(allreduce_in), AllReduceFusionWorkspace(workspace_ptrs.shape[0]), pattern_code),
        output=rows(allreduce_out),
        residual_out=residual if residual_out is residual_in else rows(residual_out),
        norm_out=rows(norm_out),
        quant_out=quant_out,
        scale_out=scale_out,
        residual_in=residual,
        rms_gamma=rms_gamma,
        rms_eps=1e-6 if rms_eps is None else rms_eps,
        scale_factor=scale_factor,
        layout_code=layout_code,
    )
