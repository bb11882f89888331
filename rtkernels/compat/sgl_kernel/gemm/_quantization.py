"""`rk.quantize`. A global scale here multiplies, so it is the reciprocal of `rk.Quantized`'s."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.flashinfer._layouts import (
    TILE_ROWS,
    TILED,
    WORD_SCALES,
    block_format,
    relocated,
    scale_words,
)

TILED_NVFP4 = block_format("e2m1", 16, False, TILED)
SCALE_ROWS_PER_CHOICE = 65536  # the size of sgl-kernel's buffer, which offsets may count on


def sgl_per_tensor_quant_fp8(
    input: Tensor, output_q: Tensor, output_s: Tensor, is_static: bool
) -> None:
    """The one scale in `output_s` is read if `is_static`, and otherwise written."""
    scale = output_s.view(())
    out = rk.Quantized(output_q, torch.empty_like(scale) if is_static else scale, rk.FP8_TENSOR)
    rk.quantize(input, rk.FP8_TENSOR, scale=scale if is_static else None, out=out)


def sgl_per_token_quant_fp8(input: Tensor, output_q: Tensor, output_s: Tensor) -> None:
    """To `FP8_ROW`."""
    rk.quantize(input, rk.FP8_ROW, out=rk.Quantized(output_q, output_s, rk.FP8_ROW))


def sgl_per_token_group_quant_fp8(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool,
) -> None:
    """`output_s` may have any strides. With `scale_ue8m0`, it has four exponents to an int32."""
    _check_range(fp8_min, fp8_max, 448)
    if not scale_ue8m0:
        _quantize_groups(input, output_q, output_s, rk.Format("e4m3", (1, group_size)), eps)
        return
    *leading, rows, row_words = output_s.shape
    words = output_s.new_empty((*leading, row_words, rows + -rows % 4, 1))
    format = block_format("e4m3", group_size, True, "transposed_x4")
    _quantize_groups(input, output_q, words.view(torch.uint8), format, eps)
    output_s.copy_(words[..., :rows, 0].mT)


def sgl_per_token_group_quant_int8(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    int8_min: float,
    int8_max: float,
) -> None:
    """`sgl_per_token_group_quant_fp8` for int8."""
    _check_range(int8_min, int8_max, 127)
    _quantize_groups(input, output_q, output_s, rk.Format("int8", (1, group_size)), eps)


def sgl_per_token_group_quant_8bit(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    enable_v2: bool | None = None,
) -> None:
    """Either, by the dtype of `output_q`. Of `[experts, rows, width]`, `masked_m` rows are real.

    What the others' codes and scales hold is undefined.
    """
    x = rk.gated_activation(input, valid_tokens=masked_m) if fuse_silu_and_mul else input
    arguments = x, output_q, output_s, group_size, eps, fp8_min, fp8_max
    if output_q.dtype == torch.int8:
        sgl_per_token_group_quant_int8(*arguments)
    else:
        sgl_per_token_group_quant_fp8(*arguments, scale_ue8m0)


def _check_range(least: float, greatest: float, largest_code: int) -> None:
    if least > -largest_code or greatest != largest_code:
        refuse(
            "sgl_kernel.sgl_per_token_group_quant_*",
            "a minimum and maximum other than the dtype's",
            "give rk.quantize the scales",
        )


def _quantize_groups(
    x: Tensor, codes: Tensor, scales: Tensor, format: rk.Format, eps: float
) -> None:
    rk.quantize(x, format, min_abs=eps or None, out=rk.Quantized(codes, scales, format))


def scaled_fp4_quant(input: Tensor, input_global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """NVFP4 codes `[rows, width / 2]`, and e4m3 scales in tiles of 128 x 4."""
    scale = input_global_scale.reshape(()).reciprocal()
    q = rk.quantize(input.reshape(-1, input.shape[-1]), TILED_NVFP4, scale=scale)
    return q.values, q.scales


def scaled_fp4_grouped_quant(
    input_tensor: Tensor, input_global_scale: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """`scaled_fp4_quant` of the first `mask[e]` rows of each of `[experts, rows, width]`.

    The results are views with the experts last: `[rows, width / 2, experts]`, and for the scales
    `[32, 4, tiles down, 4, tiles across, experts]`.
    """
    scale = input_global_scale.reciprocal()
    return _experts_last(rk.quantize(input_tensor, TILED_NVFP4, scale=scale, valid_tokens=mask))


def silu_and_mul_scaled_fp4_grouped_quant(
    input_tensor: Tensor, input_global_scale: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """`silu_and_mul` and then `scaled_fp4_grouped_quant`, in one pass."""
    scale = input_global_scale.reciprocal()
    return _experts_last(
        rk.gated_activation(input_tensor, quant=TILED_NVFP4, quant_scale=scale, valid_tokens=mask)
    )


def _experts_last(q: rk.Quantized) -> tuple[Tensor, Tensor]:
    experts, rows, columns = q.scales.shape
    tiles = q.scales.view(experts, rows // TILE_ROWS, columns // WORD_SCALES, 32, 4, WORD_SCALES)
    return q.values.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)


def scaled_fp4_experts_quant(
    input_tensor: Tensor,
    input_global_scale: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
    topk: int,
    expert_map: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`scaled_fp4_quant` of rows sorted by expert, or of those that `expert_map` lists.

    Each expert has its own global scale, and its block scales start at its `blockscale_offsets`.
    """
    scale = input_global_scale.reciprocal()
    q = rk.quantize(input_tensor, rk.NVFP4, scale=scale, offsets=expert_offsets, rows=expert_map)
    (rows, groups), experts = q.scales.shape, len(expert_offsets) - 1
    padded = torch.nn.functional.pad(q.scales.view(torch.uint8), (0, -groups % WORD_SCALES))
    words = padded.view(torch.int32)
    places = relocated(rows, expert_offsets[:-1], expert_offsets[1:], blockscale_offsets[:experts])
    capacity = max(SCALE_ROWS_PER_CHOICE * topk, (rows // TILE_ROWS + experts) * TILE_ROWS)
    tiles = words.new_empty((capacity, words.shape[1]))
    rk.scatter_rows(words.view(-1, 1), scale_words(places, words.shape[1]), tiles.view(-1, 1))
    return q.values, tiles.view(torch.float8_e4m3fn)


def shuffle_rows(
    input_tensor: Tensor, dst2src_map: Tensor, output_tensor_shape: tuple[int, ...]
) -> Tensor:
    """`rk.gather_rows`."""
    out = input_tensor.new_empty(output_tensor_shape)
    return rk.gather_rows(input_tensor, dst2src_map[: len(out)], out=out)
