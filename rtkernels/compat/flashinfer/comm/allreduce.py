"""`rk.comm.Communicator.all_reduce_add_rmsnorm`. It chooses its own strategy."""

import enum
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat import _allreduce
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import to_fp8
from rtkernels.compat.flashinfer._layouts import TILED, block_format
from rtkernels.compat.flashinfer.comm.mnnvl import CommBackend, TorchDistBackend


class AllReduceFusionPattern(enum.IntEnum):
    """What follows the sum. "Out" also writes the norm before it is quantized."""

    kAllReduce = 0
    kARResidualRMSNorm = 1
    kARResidualRMSNormFP8Quant = 2
    kARResidualRMSNormFP4Quant = 3
    kARResidualRMSNormOutFP8Quant = 4
    kARResidualRMSNormOutFP4Quant = 5


class QuantizationSFLayout(enum.IntEnum):
    """How NVFP4's scales are stored."""

    SWIZZLED_128x4 = 0
    SWIZZLED_8x4 = 1
    LINEAR = 2


SCALE_LAYOUTS = TILED, "swizzled_8x4", "plain"
PATTERNS = tuple(AllReduceFusionPattern)
FP8_PATTERNS, FP4_PATTERNS = (2, 4), (3, 5)


class AllReduceFusionWorkspace:
    """Stands for a communicator, which serves any size."""

    def __init__(self, handle: int, backend: str = "trtllm") -> None:
        self.handle, self.backend = handle, backend

    def is_buffer_size_sufficient(self, *sizes: Any, **options: Any) -> bool:
        return True

    def destroy(self) -> None:
        """All ranks call it together."""
        _allreduce.dispose(self.handle)


def create_allreduce_fusion_workspace(
    backend: str = "auto",
    world_size: int | None = None,
    rank: int | None = None,
    max_token_num: int | None = None,
    hidden_dim: int | None = None,
    dtype: torch.dtype | None = None,
    gpus_per_node: int | None = None,
    comm_backend: CommBackend | None = None,
    force_oneshot_support: bool = False,
    group: Any = None,
) -> AllReduceFusionWorkspace:
    """For the ranks of `comm_backend`, or else of a group of `torch.distributed`."""
    communicator = rk.comm.Communicator(comm_backend or TorchDistBackend(group))
    if world_size not in (None, communicator.size):
        communicator.close()
        raise ValueError(f"world_size is {world_size}, but the group has {communicator.size} ranks")
    handle = _allreduce.keep(communicator)
    return AllReduceFusionWorkspace(handle, "trtllm" if backend == "auto" else backend)


def allreduce_fusion(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Tensor | float | None = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    *,
    weight_bias: float = 0.0,
) -> Tensor:
    """Writes the pattern's results for `[tokens, hidden]`, and gives the norm or else the last.

    `scale_factor` divides FP8's values, and multiplies NVFP4's.
    """
    communicator = _allreduce.find(workspace.handle)
    if pattern == AllReduceFusionPattern.kAllReduce:
        return communicator.all_reduce(input, out=output)
    if pattern not in PATTERNS:
        refuse("flashinfer.comm.allreduce_fusion", "patterns above 5", "quantize its norm_out")
    if residual_in is None:
        raise ValueError(f"residual_in is None; pattern {pattern} adds it")
    is_quantized = pattern != AllReduceFusionPattern.kARResidualRMSNorm
    if is_quantized and (quant_out is None or (pattern in FP4_PATTERNS and scale_out is None)):
        raise ValueError(f"pattern {pattern} needs a quant_out, and for FP4 a scale_out")
    residual = residual_in if residual_out is residual_in else residual_in.clone()
    y, _ = communicator.all_reduce_add_rmsnorm(
        input, residual, rms_gamma, eps=rms_eps, weight_offset=weight_bias, out=norm_out
    )
    if residual_out is not None and residual_out is not residual:
        residual_out.copy_(residual)
    if not is_quantized or quant_out is None:
        return y
    factor = 1.0 if scale_factor is None else scale_factor
    if pattern in FP8_PATTERNS:
        to_fp8(y, factor, _start_of(quant_out, y.shape).view(torch.float8_e4m3fn))
    else:
        format = block_format("e2m1", 16, False, SCALE_LAYOUTS[layout_code or 0])
        q = rk.quantize(
            y, format, scale=1 / (factor.reshape(()) if isinstance(factor, Tensor) else factor)
        )
        for result, out in (q.values, quant_out), (q.scales, scale_out):
            _start_of(out, result.shape).copy_(result.view(torch.uint8))
    return quant_out if norm_out is None else norm_out


def _start_of(out: Any, shape: torch.Size) -> Tensor:
    """Callers give buffers of any dtype and size."""
    return out.view(-1).view(torch.uint8)[: shape.numel()].view(shape)
