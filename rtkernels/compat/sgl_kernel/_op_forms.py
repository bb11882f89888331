"""Those of `torch.ops.sgl_kernel` whose arguments are not those of the function of their name."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Generator, Tensor

import rtkernels as rk
from rtkernels.compat import sgl_kernel as sgl
from rtkernels.compat._tensors import counting, split_heads
from rtkernels.compat.sgl_kernel._marlin_layout import integer_weight
from rtkernels.compat.sgl_kernel.scalar_type import ScalarType

Function = TypeVar("Function", bound=Callable[..., Any])

FORMS: dict[str, tuple[Callable[..., Any], str]] = {}


def writes(arguments: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FORMS[function.__name__] = function, arguments
        return function

    return register


@writes("output")
def rmsnorm(output: Tensor, input: Tensor, weight: Tensor, eps: float, pdl: bool | None) -> None:
    sgl.rmsnorm(input, weight, eps, output)


@writes("output")
def gemma_rmsnorm(
    output: Tensor, input: Tensor, weight: Tensor, eps: float, pdl: bool | None
) -> None:
    sgl.gemma_rmsnorm(input, weight, eps, output)


@writes("out")
def silu_and_mul(out: Tensor, input: Tensor) -> None:
    sgl.silu_and_mul(input, out)


@writes("out")
def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    sgl.gelu_and_mul(input, out)


@writes("out")
def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    sgl.gelu_tanh_and_mul(input, out)


@writes("q_rope k_rope k_buffer v_buffer")
def apply_rope_pos_ids_cos_sin_cache(
    q: Tensor,
    k: Tensor,
    q_rope: Tensor,
    k_rope: Tensor,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    interleave: bool,
    enable_pdl: bool,
    cuda_stream: int,
    v: Tensor | None,
    k_buffer: Tensor | None,
    v_buffer: Tensor | None,
    kv_cache_loc: Tensor | None,
) -> None:
    options: Any = dict(cos_sin=cos_sin_cache, interleaved=interleave, out=(q_rope, k_rope))
    if v is None:
        rk.rope(q, k, pos_ids, **options)
    else:
        k_cache, v_cache = (split_heads(x, q.shape[-1])[:, None] for x in (k_buffer, v_buffer))
        rk.qk_norm_rope((q, k, v), pos_ids, k_cache, v_cache, kv_cache_loc, **options)


@writes("out")
def cutlass_mla_decode(
    out: Tensor,
    q_nope: Tensor,
    q_pe: Tensor,
    cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    workspace: Tensor,
    sm_scale: float,
    num_kv_splits: int,
) -> None:
    rk.mla_attention(q_nope, q_pe, cache, page_table, seq_lens, scale=sm_scale, out=out)


@writes("k_cache v_cache")
def store_kv_cache(k_cache: Tensor, v_cache: Tensor, out_loc: Tensor, k: Tensor, v: Tensor) -> None:
    sgl.set_kv_buffer_kernel(k_cache, v_cache, out_loc, k, v)


@writes("output")
def shuffle_rows(input: Tensor, dst2src_map: Tensor, output: Tensor) -> None:
    rk.gather_rows(input, dst2src_map[: output.shape[0]], out=output)


@writes("output")
def dsv3_fused_a_gemm(output: Tensor, mat_a: Tensor, mat_b: Tensor) -> None:
    rk.linear(mat_a, mat_b.T, out=output)


@writes("output")
def dsv3_router_gemm(output: Tensor, mat_a: Tensor, mat_b: Tensor) -> None:
    rk.linear(mat_a, mat_b, out=output)


@writes("D")
def bmm_fp8(
    A: Tensor,
    B: Tensor,
    D: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    workspace: Tensor,
    cublas_handle: int = 0,
    cuda_stream: int = 0,
) -> None:
    sgl.bmm_fp8(A, B, A_scale, B_scale, D.dtype, D)


@writes("out")
def cutlass_scaled_fp4_mm(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor
) -> None:
    out.copy_(sgl.cutlass_scaled_fp4_mm(a, b, a_scales, b_scales, alpha, out.dtype))


@writes("out")
def cutlass_fp4_group_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    alphas: Tensor,
    ab_strides: Tensor,
    c_strides: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    scale_offsets: Tensor,
) -> None:
    params = dict(problem_sizes=sizes, expert_offsets=offsets, blockscale_offsets=scale_offsets)
    out.copy_(sgl.cutlass_fp4_group_mm(a, b, a_scales, b_scales, alphas, out.dtype, "", params))


@writes("codes scales")
def scaled_fp4_quant(codes: Tensor, input: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    _fill([codes, scales], sgl.scaled_fp4_quant(input, global_scale))


@writes("codes scales")
def scaled_fp4_experts_quant(
    codes: Tensor,
    scales: Tensor,
    input: Tensor,
    global_scale: Tensor,
    offsets: Tensor,
    starts: Tensor,
) -> None:
    _fill([codes, scales], sgl.scaled_fp4_experts_quant(input, global_scale, offsets, starts, 0))


@writes("codes scales")
def silu_and_mul_scaled_fp4_experts_quant(
    codes: Tensor,
    scales: Tensor,
    input: Tensor,
    global_scale: Tensor,
    mask: Tensor,
    use_silu_and_mul: bool,
) -> None:
    with_gate, without = sgl.silu_and_mul_scaled_fp4_grouped_quant, sgl.scaled_fp4_grouped_quant
    x = input.unflatten(0, (mask.shape[0], -1))
    new_codes, new_scales = (with_gate if use_silu_and_mul else without)(x, global_scale, mask)
    _fill([codes, scales], [new_codes.permute(2, 0, 1), new_scales.permute(5, 2, 4, 0, 1, 3)])


def _fill(buffers: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """The start of each buffer, whatever its dtype."""
    for buffer, result in zip(buffers, results, strict=True):
        target, source = buffer.view(-1).view(result.dtype), result.flatten()
        target[: source.shape[0]] = source[: target.shape[0]]


@writes("c")
def gptq_marlin_gemm(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor,
    b_q_type_id: int,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool,
    use_atomic_add: bool,
    use_fp32_reduce: bool,
    is_zp_float: bool,
) -> Tensor:
    weight = b_q_weight, b_scales, global_scale, b_zeros, g_idx, perm, workspace
    sizes = ScalarType.from_id(b_q_type_id), size_m, size_n, size_k
    y = sgl.gptq_marlin_gemm(a, c, *weight, *sizes, is_zp_float=is_zp_float)
    return y if c is None else y.clone()  # an op's result may not be one of its arguments


@writes("c")
def moe_wna16_marlin_gemm(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    topk_weights: Tensor,
    moe_block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    is_ep: bool,
    b_q_type_id: int,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool,
    use_atomic_add: bool,
    use_fp32_reduce: bool,
    is_zp_float: bool,
) -> Tensor:
    """One product of `fused_marlin_moe`, over `moe_align_block_size`'s blocks: a row per choice."""
    bits, count = ScalarType.from_id(b_q_type_id).size_bits, size_m * top_k
    blocks = min(expert_ids.shape[0], sorted_token_ids.shape[0] // moe_block_size)
    offsets = (counting(blocks + 1, a.device) * moe_block_size).minimum(num_tokens_past_padded)
    rows = counting(blocks * moe_block_size, a.device)
    is_used = (rows < num_tokens_past_padded) & (expert_ids[rows // moe_block_size] >= 0)
    choices = sorted_token_ids[: rows.shape[0]].where(is_used, count)
    x = rk.gather_rows(a, choices // top_k)
    stack = integer_weight(b_q_weight, bits, b_scales, b_zeros, g_idx, perm)
    y = rk.grouped_linear(x, stack, offsets, weight_indices=expert_ids[:blocks])
    if mul_topk_weights:
        y = rk.moe_combine(y, rk.gather_rows(topk_weights.view(-1, 1), choices), rows[:, None])
    out = a.new_zeros(count, size_n) if c is None else c.view(count, size_n)
    rk.scatter_rows(y, choices, out)
    return out if c is None else out.clone()


@writes("offsets blockscale_offsets sizes1 sizes2 tokens rows")
def prepare_moe_input(
    topk_ids: Tensor,
    offsets: Tensor,
    blockscale_offsets: Tensor | None,
    sizes1: Tensor,
    sizes2: Tensor,
    tokens: Tensor,
    rows: Tensor,
    num_experts: int,
    n: int,
    k: int,
) -> None:
    results = offsets, sizes1, sizes2, tokens, rows
    sgl.prepare_moe_input(topk_ids, *results, num_experts, n, k, blockscale_offsets)


@writes("logits")
def apply_token_bitmask_inplace_cuda(
    logits: Tensor, bitmask: Tensor, indices: Tensor | None = None
) -> None:
    sgl.apply_token_bitmask_inplace_cuda(logits, bitmask, indices)


# A filter comes as an array with a value for each row, or else as the number after it.


@writes("out")
def top_k_renorm_probs(probs: Tensor, out: Tensor, ks: Tensor | None, k: int) -> None:
    out.copy_(sgl.top_k_renorm_prob(probs, k if ks is None else ks))


@writes("out")
def top_p_renorm_probs(probs: Tensor, out: Tensor, ps: Tensor | None, p: float) -> None:
    out.copy_(sgl.top_p_renorm_prob(probs, p if ps is None else ps))


@writes("out")
def top_k_mask_logits(logits: Tensor, out: Tensor, ks: Tensor | None, k: int) -> None:
    out.copy_(sgl.top_k_mask_logits(logits, k if ks is None else ks))


@writes("out")
def min_p_sampling_from_probs(
    probs: Tensor,
    out: Tensor,
    rows: Tensor | None,
    ps: Tensor | None,
    p: float,
    deterministic: bool,
    gen: Generator | None,
) -> None:
    out.copy_(sgl.min_p_sampling_from_probs(probs, p if ps is None else ps, rows, generator=gen))


@writes("out")
def top_p_sampling_from_probs(
    probs: Tensor,
    out: Tensor,
    rows: Tensor | None,
    ps: Tensor | None,
    p: float,
    deterministic: bool,
    gen: Generator | None,
) -> None:
    out.copy_(sgl.top_p_sampling_from_probs(probs, p if ps is None else ps, rows, generator=gen))


@writes("out")
def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    out: Tensor,
    rows: Tensor | None,
    ks: Tensor | None,
    k: float,
    ps: Tensor | None,
    p: float,
    deterministic: bool,
    gen: Generator | None,
) -> None:
    filters = int(k) if ks is None else ks, p if ps is None else ps
    out.copy_(sgl.top_k_top_p_sampling_from_probs(probs, *filters, rows, "joint", generator=gen))
