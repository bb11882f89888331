"""Putting experts' weights into the orders that the `trtllm_*` calls take."""

from typing import Any

import torch
from torch import Tensor

from rtkernels.compat.flashinfer._layouts import reordered_rows
from rtkernels.compat.flashinfer.tllm_enums import ActivationType
from rtkernels.compat.flashinfer.utils import get_shuffle_matrix_a_row_indices

__all__ = [
    "ActivationType",
    "convert_to_block_layout",
    "get_reorder_rows_for_gated_act_gemm_row_indices",
    "get_w2_permute_indices_with_cache",
    "reorder_rows_for_gated_act_gemm",
]


def get_reorder_rows_for_gated_act_gemm_row_indices(x: Tensor) -> Tensor:
    """The rows of a matrix's two halves, in turn."""
    return torch.arange(x.shape[0]).view(2, -1).T.flatten()


def reorder_rows_for_gated_act_gemm(x: Tensor) -> Tensor:
    """A matrix whose rows alternate between those of its two halves."""
    return reordered_rows(x, get_reorder_rows_for_gated_act_gemm_row_indices(x))


def convert_to_block_layout(input_tensor: Tensor, blockK: int) -> Tensor:
    """A matrix as `[blocks along k, rows, blockK]`."""
    return input_tensor.unflatten(1, (-1, blockK)).transpose(0, 1).contiguous()


def get_w2_permute_indices_with_cache(
    cache: Any, weight: Tensor, epilogue_tile_m: int, num_elts_per_sf: int | None = None
) -> Tensor:
    """The order of `shuffle_matrix_a`, on the weight's device. It is quick, and needs no cache."""
    return get_shuffle_matrix_a_row_indices(weight, epilogue_tile_m).to(weight.device)


def _maybe_get_cached_w3_w1_permute_indices(
    cache: Any, weight: Tensor, epilogue_tile_m: int, num_elts_per_sf: int | None = None
) -> Tensor:
    """The same after `reorder_rows_for_gated_act_gemm`. Engines import it."""
    order = get_reorder_rows_for_gated_act_gemm_row_indices(weight).to(weight.device)
    return order[get_w2_permute_indices_with_cache(cache, weight, epilogue_tile_m)]


_maybe_get_cached_w2_permute_indices = get_w2_permute_indices_with_cache
