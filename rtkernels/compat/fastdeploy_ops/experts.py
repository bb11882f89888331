"""The experts' products. A first layer's features are `[gate | up]`."""

import os
from typing import Any

from paddle import Tensor

import rtkernels as rk
from rtkernels.compat._refusals import refuse
from rtkernels.compat.fastdeploy_ops import _weights
from rtkernels.compat.fastdeploy_ops._kernels import blocks_for, launch
from rtkernels.compat.fastdeploy_ops._tensors import as_matrix, copy_integers, indices
from rtkernels.compat.fastdeploy_ops.routing import route, route_within_groups

# The size of the transform before the second product of W4A8.
HADAMARD_VARIABLE, HADAMARD_SIZE = "FLAGS_hardamard_moe_block_size", 512


def fused_moe(
    input: Tensor,
    gate_weight: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_bias: Tensor | None,
    down_proj_scale: Tensor | None,
    quant_method: str,
    moe_topk: int,
    norm_topk_prob: bool,
    group_moe: bool,
) -> Tensor:
    """A whole layer, with its float32 router of `[hidden, experts]`."""
    if quant_method == "w4a8":
        refuse("fused_moe", 'quant_method="w4a8"', "use moe_expert_ffn, as FastDeploy does")
    gate_up = _weights.expert_weights(up_gate_proj_weight, up_gate_proj_scale, quant_method)
    down = _weights.expert_weights(down_proj_weight, down_proj_scale, quant_method)
    x = as_matrix(input)
    logits = rk.router_logits(x, _weights.router(gate_weight))
    if group_moe:
        choices = route_within_groups(logits, moe_topk, norm_topk_prob)
    else:
        choices = route(logits, None, moe_topk, norm_topk_prob)
    first, second = _bias(up_gate_proj_bias), _bias(down_proj_bias)
    y = rk.fused_moe(x, gate_up, down, *choices, gate_up_bias=first, down_bias=second)
    return y.reshape(input.shape)


fused_expert_moe = fused_moe


def moe_expert_ffn(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_scale: Tensor | None,
    down_proj_in_scale: Tensor | None,
    expert_idx_per_token: Tensor | None,
    quant_method: str,
    used_in_ep_low_latency: bool,
) -> Tensor:
    """Of sorted rows and where each expert's end; for low latency, of slabs and their counts."""
    gate_up = _weights.expert_weights(up_gate_proj_weight, up_gate_proj_scale, quant_method)
    down = _weights.expert_weights(down_proj_weight, down_proj_scale, quant_method)
    groups = _groups(tokens_expert_prefix_sum, used_in_ep_low_latency)
    if quant_method != "w4a8":
        return _ffn(permute_input, gate_up, down, up_gate_proj_bias, groups)
    if down_proj_in_scale is None:
        raise ValueError('quant_method is "w4a8", which needs down_proj_in_scale')

    # The weights' scales include those of their inputs, so the codes are taken as they are.
    options = dict(groups, out_dtype=gate_up.scales.dtype)
    inner = _gated_product(_unscaled(permute_input), gate_up, up_gate_proj_bias, options)
    size = int(os.environ.get(HADAMARD_VARIABLE, HADAMARD_SIZE))
    rk.hadamard_transform(inner, size=size, scale=1.0, out=inner)
    by_expert = rk.Format("int8", (-1, -1)) if used_in_ep_low_latency else rk.INT8_ROW
    scale = _weights.in_float32(down_proj_in_scale, 1 / 127)
    codes = rk.quantize(inner, by_expert, scale=scale, **groups).values
    return rk.grouped_linear(_unscaled(codes), down, **options)


def moe_expert_ffn_wint2(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_scale: Tensor | None,
    up_gate_proj_local_scale: Tensor | None,
    up_gate_proj_code_scale: Tensor | None,
    up_gate_proj_code_zp: Tensor | None,
    down_proj_local_scale: Tensor | None,
    down_proj_code_scale: Tensor | None,
    down_proj_code_zp: Tensor | None,
    used_in_ep_low_latency: bool,
) -> Tensor:
    """`moe_expert_ffn` with the tensors of a WINT2 checkpoint."""
    first = up_gate_proj_local_scale, up_gate_proj_code_scale, up_gate_proj_code_zp
    second = down_proj_local_scale, down_proj_code_scale, down_proj_code_zp
    gate_up = _weights.wint2_weights(up_gate_proj_weight, up_gate_proj_scale, *first)
    down = _weights.wint2_weights(down_proj_weight, down_proj_scale, *second)
    groups = _groups(tokens_expert_prefix_sum, used_in_ep_low_latency)
    return _ffn(permute_input, gate_up, down, up_gate_proj_bias, groups)


def group_swiglu_with_masked(fc1_out_tensor: Tensor, token_nums_per_expert: Tensor) -> Tensor:
    return rk.gated_activation(fc1_out_tensor, valid_tokens=token_nums_per_expert)


def MoeWna16MarlinGemmApi(  # noqa: N802
    a: Tensor,
    c_or_none: Tensor | None,
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale_or_none: Tensor | None,
    b_zeros_or_none: Tensor | None,
    g_idx_or_none: Tensor | None,
    perm_or_none: Tensor | None,
    workspace: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    topk_weights: Tensor,
    moe_block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    is_ep: bool,
    b_q_type_str: str,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool,
    use_atomic_add: bool,
    use_fp32_reduce: bool,
    is_zp_float: bool,
) -> list[Tensor]:
    """Row `i` is row `i // top_k` of `a` times the weight of the expert that choice `i` has."""
    optional = global_scale_or_none, b_zeros_or_none, g_idx_or_none, perm_or_none
    global_scale, zeros, *order = (None if x is None or 0 in x.shape else x for x in optional)
    if is_zp_float or any(x is not None for x in (global_scale, *order)):
        refuse(
            "MoeWna16MarlinGemmApi",
            "global_scale, g_idx, perm or is_zp_float",
            "load the checkpoint with rk.import_weight",
        )
    if b_q_type_str != ("uint4b8" if zeros is None else "uint4"):
        raise ValueError(
            f'b_q_type_str is {b_q_type_str!r}; expected "uint4b8", or "uint4" and zeros'
        )
    weights = _weights.marlin_weights(b_q_weight, b_scales, zeros)
    if (size_m, size_n, size_k) != (len(a), *weights.shape[1:]):
        raise ValueError("size_m, size_n and size_k are not those of a and b_q_weight")

    ids = indices(a, size_m * top_k, fill=-1)
    launch("unsort_choices", locals(), blocks_for(len(sorted_token_ids)))
    by_expert = rk.moe_sort(ids.reshape([size_m, top_k]), num_experts=len(b_q_weight))
    y = rk.grouped_linear(rk.gather_rows(a, by_expert.tokens), weights, by_expert.offsets)
    factors = topk_weights.reshape([len(ids), 1]) if mul_topk_weights else None
    return [rk.moe_combine(y, factors, by_expert.rows.reshape([len(ids), 1]), out=c_or_none)]


def _bias(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else as_matrix(bias)


def _groups(prefix_sum: Tensor, has_slabs: bool) -> dict[str, Any]:
    if has_slabs:
        return dict(valid_tokens=prefix_sum)
    offsets = indices(prefix_sum, len(prefix_sum) + 1, fill=0)
    copy_integers(prefix_sum, offsets[1:])
    return dict(offsets=offsets)


def _ffn(x: Tensor, gate_up: Any, down: Any, bias: Tensor | None, groups: dict[str, Any]) -> Tensor:
    return rk.grouped_linear(_gated_product(x, gate_up, bias, groups), down, **groups)


def _gated_product(x: Any, gate_up: Any, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
    return rk.grouped_linear(x, gate_up, bias=_bias(bias), activation="silu", gated=True, **options)


def _unscaled(codes: Tensor) -> rk.Quantized:
    return rk.Quantized(codes, codes.new_ones([], dtype="float32"), rk.Format("int8", -1))
