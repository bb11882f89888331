"""Experts with int4 weights and FP8 inputs. Their problem sizes have the count of rows second."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import with_scales
from rtkernels.compat.flashinfer._layouts import deinterleaved_scales, fastest
from rtkernels.compat.sgl_kernel._indices import expert_product, write_problem_sizes


def get_cutlass_w4a8_moe_mm_data(
    topk_ids: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    num_experts: int,
    n: int,
    k: int,
) -> None:
    """The offsets and sizes of `prepare_moe_input`. sgl-kernel writes neither permutation."""
    order = rk.moe_sort(topk_ids, num_experts=num_experts)
    expert_offsets.copy_(order.offsets)
    write_problem_sizes(problem_sizes1, 2 * n, order.counts, k)
    write_problem_sizes(problem_sizes2, k, order.counts, n)


def cutlass_w4a8_moe_mm(
    d: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    experts_offsets: Tensor,
    problem_sizes: Tensor,
    a_strides: Tensor,
    b_strides: Tensor,
    d_strides: Tensor,
    s_strides: Tensor,
    chunk_size: int = 128,
    topk: int = 8,
) -> None:
    """`rk.grouped_linear` into `d`. `b_scales` is `[experts, groups / 4, out_features * 4]`."""
    experts, features, _ = b.shape
    scales = deinterleaved_scales(b_scales, features)
    weights = rk.Quantized(
        b.view(torch.uint8), scales, rk.Format("int4", (1, chunk_size), scales.dtype)
    )
    expert_product(
        with_scales(a, a_scales),
        fastest(weights),
        experts_offsets[:experts],
        problem_sizes[:, 1],
        d,
    )
