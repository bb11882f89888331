"""GGUF's blocks: a weight is uint8, `[..., out_features, the bytes of a row]`.

The inputs of the `_a8` products stay in 16 bits, where sgl-kernel rounds them to 8.
"""

from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.checkpoints.gguf_blocks import TYPES, read_blocks
from rtkernels.compat._kept import kept
from rtkernels.compat._library import opaque
from rtkernels.compat._refusals import refuse
from rtkernels.compat._tensors import counting

TYPE_NAMES = {2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0"}
TYPE_NAMES |= {10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K"}
BLOCK_ROWS = 4  # that share an entry of `expert_ids`


def ggml_dequantize(weight: Tensor, quant_type: int, M: int, N: int, dtype: torch.dtype) -> Tensor:
    """`[M, N]`, of the blocks in their order."""
    name = _type_name(weight, quant_type)
    return rk.dequantize(read_blocks(weight, name), dtype=dtype).view(M, N)


@opaque
def ggml_mul_mat_a8(weight: Tensor, x: Tensor, quant_type: int, row: int) -> Tensor:
    """`rk.linear`, with `row` output features."""
    return rk.linear(x, _weight(weight, quant_type, row))


ggml_mul_mat_vec_a8 = ggml_mul_mat_a8


@opaque
def ggml_moe_a8_vec(
    input: Tensor, weight: Tensor, topk_ids: Tensor, top_k: int, type: int, row: int, tokens: int
) -> Tensor:
    """`[tokens * top_k, row]`: a product for each choice, or zeros where it names no expert."""
    experts = _weight(weight, type, row)
    order = rk.moe_sort(topk_ids.reshape(tokens, top_k), num_experts=weight.shape[0])
    y = rk.grouped_linear(rk.gather_rows(input, order.tokens), experts, order.offsets)
    return rk.gather_rows(y, order.rows.flatten())


def ggml_moe_a8(
    input: Tensor,
    weight: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_token_post_padded: Tensor,
    type: int,
    row: int,
    topk: int,
    tokens: int,
) -> Tensor:
    """`ggml_moe_a8_vec`, for choices as `moe_align_block_size` lists them."""
    count = min(sorted_token_ids.shape[0], BLOCK_ROWS * expert_ids.shape[0])
    places = counting(count, input.device)
    choices = sorted_token_ids[:count].where(places < num_token_post_padded, -1)
    experts = rk.gather_rows(expert_ids[:, None], places // BLOCK_ROWS)
    ids = rk.scatter_rows(experts, choices, experts.new_full((tokens * topk, 1), -1))
    return ggml_moe_a8_vec(input, weight, ids, topk, type, row, tokens)


def ggml_moe_get_block_size(type: int) -> int:
    """The `block_size` for `moe_align_block_size`, or 0 for a type that is not read."""
    return BLOCK_ROWS if type in TYPE_NAMES else 0


def _type_name(blocks: Tensor, quant_type: int) -> str:
    if quant_type not in TYPE_NAMES:
        refuse("sgl_kernel.ggml_*", "types other than Q4_0 to Q8_0 and Q2_K to Q6_K", "requantize")
    name = TYPE_NAMES[quant_type]
    if blocks.dtype != torch.uint8 or blocks.shape[-1] % TYPES[name][0]:
        raise ValueError(
            f"weight has rows of {blocks.shape[-1]} {blocks.dtype}; expected uint8, in"
            f" {name}'s blocks of {TYPES[name][0]}"
        )
    return name


@kept
def _weight(blocks: Tensor, quant_type: int, features: int) -> Any:
    if blocks.shape[-2] != features:
        raise ValueError(f"row is {features}; weight has {blocks.shape[-2]} rows")
    return rk.prepare_weight(read_blocks(blocks, _type_name(blocks, quant_type)))
