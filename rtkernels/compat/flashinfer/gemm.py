"""Matrix products."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._layouts import TILED, block_format, unshuffled, with_plain_scales
from rtkernels.compat.flashinfer._tensors import offsets_of, with_scales
from rtkernels.compat.flashinfer._wrappers import Workspaces


def bmm_fp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
    backend: str = "cublas",
) -> Tensor:
    """`rk.batched_linear` of `[batch, m, k]` and column-major `[batch, k, n]`."""
    out = A.new_empty((*A.shape[:2], B.shape[2]), dtype=dtype) if out is None else out
    x, weight = with_scales(A.transpose(0, 1), A_scale), with_scales(B.mT, B_scale)
    rk.batched_linear(x, weight, out=out.transpose(0, 1))
    return out


def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor,
    out_dtype: torch.dtype,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "cudnn",
) -> Tensor:
    """`alpha * rk.linear` in NVFP4. `b` and its scales come transposed, for "trtllm" shuffled."""
    x_layout = "swizzled_8x4" if use_8x4_sf_layout else TILED
    x = with_plain_scales(a, a_descale, block_format("e2m1", block_size, False, x_layout))
    format = block_format("e2m1", block_size, False, TILED)
    weight = with_plain_scales(b.T, b_descale.T, format, alpha.reshape(()))
    if backend != "trtllm":
        return rk.linear(x, weight, out_dtype=out_dtype, out=out)
    y = unshuffled(rk.linear(x, weight, out_dtype=out_dtype), 32)
    return y if out is None else out.copy_(y)


class SegmentGEMMWrapper(Workspaces):
    """`rk.grouped_linear`."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self.backend = backend

    def run(
        self,
        x: Tensor,
        weights: Tensor,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None = None,
        seg_lens: Tensor | None = None,
        seg_indptr: Tensor | None = None,
        weight_indices: Tensor | None = None,
    ) -> Tensor:
        """Weights are `[matrices, n, k]` if column-major; `[matrices, k, n]` are copied to that."""
        if seg_indptr is None:
            if seg_lens is None:
                raise ValueError("expected seg_lens or seg_indptr")
            seg_indptr = offsets_of(seg_lens)
        weights = weights if weight_column_major else weights.mT.contiguous()
        if weight_indices is None:
            weights = weights[:batch_size]
        else:
            weight_indices = weight_indices[:batch_size].to(x.device)
        offsets = seg_indptr[: batch_size + 1].to(x.device)
        return rk.grouped_linear(x, weights, offsets, weight_indices=weight_indices, out=out)

    forward = run
