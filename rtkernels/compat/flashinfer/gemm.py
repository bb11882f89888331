"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept_if_room
from rtkernels.compat._library import opaque
from rtkernels.compat._tensors import FP8_FORMATS, counting, offsets_of, with_scales
from rtkernels.compat.flashinfer import _layouts
from rtkernels.compat.flashinfer._layouts import TILE_ROWS, TILED, block_format, block_scaled_weight
from rtkernels.compat.flashinfer._wrappers import Workspaces
from rtkernels.compat.flashinfer.jit.core import gen_module

gen_gemm_module = gen_gemm_sm90_module = gen_module


def mm_bf16(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    pdl: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str = "cudnn",
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """`rk.linear` of `[m, k]` and column-major `[k, n]`."""
    return rk.linear(a, b.T, bias=bias, batch_invariant=batch_invariant, **_result(out, out_dtype))


def tinygemm_bf16(
    input: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None, use_pdl: bool = False
) -> None:
    """`rk.linear` into `out`."""
    rk.linear(input, weight, bias=bias, out=out)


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


@opaque
def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "cudnn",
    use_nvfp4: bool = True,
) -> Tensor:
    """`alpha * rk.linear` in NVFP4 or MXFP4. `b` and its scales come transposed.

    For "trtllm" they are shuffled too.
    """
    x_format = block_format(
        "e2m1", block_size, not use_nvfp4, "swizzled_8x4" if use_8x4_sf_layout else TILED
    )
    x = _layouts.with_plain_scales(a, a_descale, x_format)
    format = block_format("e2m1", block_size, not use_nvfp4, TILED)
    weight = block_scaled_weight(
        b.T, b_descale.t(), format, None if alpha is None else alpha.reshape(())
    )
    y = rk.linear(
        x, _layouts.fastest(weight), out_dtype=out_dtype, out=None if backend == "trtllm" else out
    )
    if backend != "trtllm":
        return y
    return _layouts.unshuffled(y, 32) if out is None else out.copy_(_layouts.unshuffled(y, 32))


def gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_major_mode: str | None = None,
    mma_sm: int = 1,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "cutlass",
) -> Tensor:
    """`rk.linear` in FP8 with scales in blocks, which have `k` first unless the mode is "K".

    For "trtllm" only their memory counts: that of `a`'s has `k` first, and that of `b`'s last.
    """
    if backend == "trtllm":
        a_scale, b_scale = (
            _in_memory_order(a_scale).reshape(-1, a.shape[0]),
            _in_memory_order(b_scale).T,
        )
        scale_major_mode = "MN"
    if scale_major_mode not in ("K", "MN"):
        raise ValueError(f"scale_major_mode is {scale_major_mode!r}; expected 'K' or 'MN'")
    operands = _in_blocks(a, b, a_scale, b_scale, scale_granularity_mnk, scale_major_mode)
    return rk.linear(*operands, **_result(out, out_dtype))


def fp8_blockscale_gemm_sm90(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`rk.linear`. FP8 has scales for groups of 128, which a weight's rows may share by 128."""
    x, w = _in_groups("input", input, input_scale), _in_groups("weight", weight, weight_scale)
    if input_scale is None and weight_scale is not None:
        x = rk.quantize(input, rk.FP8_GROUP)
    return rk.linear(x, w, **_result(out, out_dtype or torch.bfloat16))


def _in_groups(name: str, x: Tensor, scales: Tensor | None) -> Any:
    if (scales is None) == (x.dtype == torch.float8_e4m3fn):
        raise ValueError(f"{name} has dtype {x.dtype}; expected {name}_scale for e4m3, and only so")
    if scales is None:
        return x
    return rk.Quantized(x, scales, rk.FP8_GROUP if scales.shape[0] == x.shape[0] else rk.FP8_BLOCK)


def gemm_fp8_nt_blockscaled(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_major_mode: str = "MN",
    mma_sm: int = 1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm_fp8_nt_groupwise` with blocks of 128 x 128 in both."""
    options = scale_major_mode, mma_sm, (128, 128, 128), out, out_dtype
    return gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, *options)


def group_gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    scale_major_mode: str = "MN",
    mma_sm: int = 1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm_fp8_nt_groupwise` with a matrix for each segment of rows."""
    operands = _in_blocks(a, b, a_scale, b_scale, scale_granularity_mnk, scale_major_mode)
    return rk.grouped_linear(*operands, m_indptr, **_result(out, out_dtype))


def group_deepgemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indices: Tensor,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As in DeepGEMM, each 128 rows take the matrix that `m_indices` has for their first."""
    operands = _in_blocks(a, b, a_scale, b_scale, scale_granularity_mnk, "K")
    matrices = m_indices[::TILE_ROWS].contiguous()
    offsets = (counting(matrices.shape[0] + 1, a.device) * TILE_ROWS).clamp_(max=a.shape[0])
    return rk.grouped_linear(*operands, offsets, weight_indices=matrices, **_result(out, out_dtype))


def batch_deepgemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    masked_m: Tensor,
    expected_m: int,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """For the first `masked_m` rows of each of `[groups, rows, k]`."""
    operands = _in_blocks(a, b, a_scale, b_scale, scale_granularity_mnk, "K")
    return rk.grouped_linear(*operands, valid_tokens=masked_m, **_result(out, out_dtype))


@opaque
def group_gemm_mxfp8_mxfp4_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    mma_sm: int = 1,
    tile_m: int = 128,
    tile_n: int = 128,
    tile_k: int = 128,
    swap_ab: bool = True,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`rk.grouped_linear` of MXFP8 by MXFP4, with swizzled scales.

    Those of segment i start at row `m_indptr[i] + 127 * i`, rounded down to a tile.
    """
    starts = m_indptr[:-1]
    firsts = (
        (starts + counting(starts.shape[0], a.device) * (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS
    )
    rows = _layouts.relocated(a.shape[0], starts, m_indptr[1:], firsts)
    scales = _layouts.gathered_scales(a_scale, rows, a.shape[1] // 32)
    x = rk.Quantized(a, scales, block_format(FP8_FORMATS[a.dtype].element, 32, True))
    weights = block_scaled_weight(b, b_scale, block_format("e2m1", 32, True, TILED))
    return rk.grouped_linear(x, _layouts.fastest(weights), m_indptr, **_result(out, out_dtype))


group_gemm_mxfp4_nt_groupwise = group_gemm_mxfp8_mxfp4_nt_groupwise


def _in_blocks(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, block: tuple[int, int, int], mode: str
) -> tuple[rk.Quantized, rk.Quantized]:
    m, n, k = block
    if mode != "K":
        a_scale, b_scale = a_scale.mT, b_scale.mT
    if m > 1:
        a_scale = a_scale.repeat_interleave(m, -2)[..., : a.shape[-2], :]
    return (
        rk.Quantized(a, a_scale, rk.Format(FP8_FORMATS[a.dtype].element, (1, k))),
        rk.Quantized(b, b_scale, rk.Format(FP8_FORMATS[b.dtype].element, (n, k))),
    )


def _in_memory_order(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_contiguous() else matrix.T


def _result(out: Tensor | None, dtype: torch.dtype | None) -> dict[str, Any]:
    return dict(out_dtype=dtype) if out is None else dict(out=out)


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
        """Weights are `[matrices, n, k]` if column-major, and else `[matrices, k, n]`."""
        if seg_indptr is None:
            if seg_lens is None:
                raise ValueError("expected seg_lens or seg_indptr")
            seg_indptr = offsets_of(seg_lens)
        if weight_indices is None:
            weights = weights[:batch_size]
        else:
            weight_indices = weight_indices[:batch_size].to(x.device)
        offsets = seg_indptr[: batch_size + 1].to(x.device)
        if not weight_column_major:
            return _row_major_segments(x, weights, offsets, weight_indices, out)
        return rk.grouped_linear(x, weights, offsets, weight_indices=weight_indices, out=out)

    forward = run


@opaque
def _row_major_segments(
    x: Tensor, weights: Tensor, offsets: Tensor, indices: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """The products need `k` last. Of a bank too large to keep so, only what is used is copied."""
    matrices = weights.mT if weights.stride(1) == 1 else _transposed(weights)
    if matrices is None and indices is not None and indices.shape[0] < weights.shape[0]:
        is_matrix = (indices >= 0) & (indices < weights.shape[0])
        matrices = weights.mT.index_select(0, indices * is_matrix).contiguous()
        indices = counting(indices.shape[0], x.device).where(is_matrix, -1)
    matrices = weights.mT.contiguous() if matrices is None else matrices
    return rk.grouped_linear(x, matrices, offsets, weight_indices=indices, out=out)


@kept_if_room
def _transposed(weights: Tensor) -> Tensor:
    return weights.mT.contiguous()
