"""The kernels of FastDeploy and xLLM that take several calls, to copy. See docs/migrating.md.

`xp` only works on indices, scales and routing weights.
"""

from typing import Any, NamedTuple

import rtkernels as rk
from examples.llm.arrays import xp

Array = Any  # or a `Quantized`, where the ops take one


class Step(NamedTuple):
    block_table: Array
    seq_lens: Array
    cu_seqlens_q: Array
    requests: Array
    positions: Array
    slots: Array


# A step's tokens


def running_sum(counts: Array) -> Array:
    return xp.concatenate([xp.zeros(1, "int32"), xp.cumsum(counts, dtype="int32")])


def place_tokens(
    seq_lens_decoder: Array,
    seq_lens_this_time: Array,
    block_table: Array,
    block_size: int,
    num_tokens: int,
) -> Step:
    """Once a step, for all layers. `num_tokens` may include padding."""
    seq_lens = (seq_lens_decoder + seq_lens_this_time) * (seq_lens_this_time > 0)
    starts = running_sum(seq_lens_this_time)
    requests, positions = rk.token_positions(seq_lens, cu_seqlens_q=starts, num_tokens=num_tokens)
    return Step(
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=starts,
        requests=requests,
        positions=positions,
        slots=rk.kv_slots(block_table, requests, positions, page_size=block_size),
    )


def positions_and_prefill_mask(step: Step, seq_lens_encoder: Array) -> tuple[Array, ...]:
    is_prefill = (seq_lens_encoder > 0).astype("int32")
    return step.positions, rk.gather_rows(is_prefill[:, None], step.requests)[:, 0]


# Attention. `qkv` is `[tokens, heads + 2 * kv_heads, head_dim]`, and caches are `[blocks, kv_heads,
# block_size, head_dim]`.


def rope_table(rotary_embs: Array, head_dim: int) -> Array:
    """Once, from FastDeploy's `[2, 1, max_len, 1, width]`."""
    return xp.concatenate(list(rotary_embs[:, 0, :, 0, : head_dim // 2]), axis=-1)


def rotate_and_write(
    qkv: Array, k_cache: Array, v_cache: Array, step: Step, cos_sin: Array, neox: bool
) -> tuple[Array, ...]:
    where = step.positions, k_cache, v_cache, step.slots
    return rk.qk_norm_rope(qkv, *where, cos_sin=cos_sin, interleaved=not neox, layout="HND")


def append_attention(
    qkv: Array, k_cache: Array, v_cache: Array, step: Step, cos_sin: Array, neox: bool = False
) -> Array:
    q, *caches = rotate_and_write(qkv, k_cache, v_cache, step, cos_sin, neox)
    pages = *caches, step.block_table, step.seq_lens
    return rk.paged_attention(q, *pages, cu_seqlens_q=step.cu_seqlens_q, layout="HND")


def unpack_qkv(sums: Array, scales: Array, bias: Array) -> Array:
    """From the int32 `[tokens, width]` of an int8 product."""
    qkv = rk.dequantize(rk.Quantized(sums, scales, rk.Format("int32", (-1, 1))), dtype=bias.dtype)
    return rk.scaled_add(qkv, xp.broadcast_to(bias, qkv.shape))


def smooth_attention(out: Array, shifts: Array, smooths: Array) -> Array:
    """`(out + shifts) * smooths`, for `out` of `[tokens, width]`."""
    smooths = smooths.astype("float32")
    return rk.scaled_add(out, xp.broadcast_to(shifts, out.shape), x_scale=smooths, y_scale=smooths)


def quantize_attention(out: Array, shifts: Array, smooths: Array, in_scale: Array) -> Array:
    """`round(127 * in_scale * (out + shifts) * smooths)`."""
    out = rk.scaled_add(out, xp.broadcast_to(shifts, out.shape))
    return rk.quantize(out, rk.Format("int8", -1), scale=1 / (127 * in_scale), smoothing=smooths)


def read_requests(
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    lengths: Array,
    total: int,
    skip: Array | int = 0,
    dtype: str | None = None,
) -> tuple[Array, ...]:
    """`lengths` keys and values of each request, from position `skip` on, packed."""
    tokens = rk.token_positions(lengths + skip, cu_seqlens_q=running_sum(lengths), num_tokens=total)
    slots = rk.kv_slots(block_table, *tokens, page_size=k_cache.shape[2])
    return rk.gather_kv_cache(k_cache, v_cache, slots, layout="HND", dtype=dtype)


def gqa_rope_write_cache(
    qkv: Array,
    k_cache: Array,
    v_cache: Array,
    step: Step,
    cos_sin: Array,
    kv_token_num: int,
    neox: bool = False,
) -> tuple[Array, ...]:
    """The q, k, v and `cu_seqlens_k` of `rk.attention`. New keys too come through the cache."""
    q, *caches = rotate_and_write(qkv, k_cache, v_cache, step, cos_sin, neox)
    k, v = read_requests(*caches, step.block_table, step.seq_lens, kv_token_num, dtype=q.dtype)
    return q, k, v, running_sum(step.seq_lens)


def split_qkv_rmsnorm_mrope(
    x: Array,
    heads: int,
    kv_heads: int,
    q_weight: Array,
    k_weight: Array,
    cos_sin: Array,
    sections: tuple[int, ...],
    **options: Any,
) -> tuple[Array, ...]:
    """`x` is `[tokens, q | gate | k | v, head_dim]`, and `cos_sin` is `[tokens, 3 * rope_dim]`."""
    q, gate, k, v = xp.split(x, [heads, 2 * heads, 2 * heads + kv_heads], axis=1)
    rows = xp.arange(3)[:, None] + 3 * xp.arange(len(x))
    angles = dict(cos_sin=cos_sin.reshape(-1, cos_sin.shape[1] // 3), sections=sections)
    norms = dict(q_weight=q_weight, k_weight=k_weight)
    return *rk.qk_norm_rope((q, k, v), rows, **angles, **norms, **options), gate


# Latent attention and the indexer. Tokens are packed, with a position each.


def latent_attention(
    query: Array, cache: Array, step: Step, seq_lens_encoder: Array, nope_size: int, scale: float
) -> Array:
    """`query` is `[tokens, heads, width]`. Requests in prefill see no key, and so give zeros."""
    q = query[..., :nope_size], query[..., nope_size:]
    pages = cache[:, 0], step.block_table, step.seq_lens * (seq_lens_encoder == 0)
    return rk.mla_attention(*q, *pages, scale=scale, cu_seqlens_q=step.cu_seqlens_q)


def fused_mla_q(
    q: Array,
    gamma: Array,
    weight_b: Array,
    weight_c: Array,
    positions: Array,
    cos_sin: Array,
    q_quant: rk.Format | None = None,
    out_quant: rk.Format | None = None,
) -> Array:
    """`q_quant` goes with a quantized `weight_b`. `weight_c` is `[heads, kv_rank, nope]`."""
    heads, _, nope = weight_c.shape
    q = rk.linear(rk.rmsnorm(q, gamma, quant=q_quant), weight_b, out_dtype=q.dtype)
    q = q.reshape(len(q), heads, q.shape[1] // heads)
    pe, _ = rk.rope(q[..., nope:], None, positions, cos_sin=cos_sin, interleaved=True)
    q = rk.concat_heads(rk.batched_linear(q[..., :nope], weight_c), pe)
    return q if out_quant is None else rk.quantize(q, out_quant)


def fused_mla_kv(
    kv: Array, gamma: Array, positions: Array, cos_sin: Array, cache: Array, slots: Array
) -> Array:
    latent = rk.rmsnorm(kv[:, : len(gamma)], gamma)
    pe, _ = rk.rope(kv[:, None, len(gamma) :], None, positions, cos_sin=cos_sin, interleaved=True)
    return rk.write_mla_cache(latent, pe[:, 0], cache, slots)


def fused_indexer_q(
    x: Array,
    w_q: Array,
    positions: Array,
    cos_sin: Array,
    interleaved: bool = True,
    rope_at_front: bool = True,
    quant: rk.Format | None = None,
) -> Array:
    heads, head_size, width = w_q.shape
    q = rk.linear(x, w_q.reshape(-1, width)).reshape(len(x), heads, head_size)
    part = q if rope_at_front else q[..., -cos_sin.shape[1] :]
    rk.rope(part, None, positions, cos_sin=cos_sin, interleaved=interleaved, out=(part, None))
    return rk.hadamard_transform(q, quant=quant)


def fused_indexer_k(
    x: Array,
    wk: Array,
    wproj: Array,
    gamma: Array,
    beta: Array,
    positions: Array,
    cos_sin: Array,
    cache: Array,
    slots: Array,
    interleaved: bool = True,
) -> tuple[Array, ...]:
    """Gives the cache and the weights of the heads."""
    k = rk.layernorm(rk.linear(x, wk), gamma, beta)
    k, _ = rk.rope(k[:, None], None, positions, cos_sin=cos_sin, interleaved=interleaved)
    cache = rk.write_mla_cache(rk.hadamard_transform(k[:, 0]), None, cache, slots)
    return cache, rk.linear(x, wproj)


# Experts


def route_within_groups(logits: Array, top_k: int, renormalize: bool) -> tuple[Array, ...]:
    """The best of each of `top_k` groups, weighted by a softmax within its group."""
    size = logits.shape[1] // top_k
    weights, ids = rk.moe_route(logits.reshape(-1, size), top_k=1, renormalize=False)
    weights, ids = weights.reshape(-1, top_k), ids.reshape(-1, top_k) + size * xp.arange(top_k)
    return weights / weights.sum(1, keepdims=True) if renormalize else weights, ids


def fused_moe(
    x: Array,
    gate_weight: Array,
    gate_up: Array,
    down: Array,
    top_k: int,
    norm_topk_prob: bool = True,
    group_moe: bool = False,
    **biases: Any,
) -> Array:
    logits = rk.linear(x, gate_weight, out_dtype="float32")
    route = route_within_groups if group_moe else rk.moe_route
    weights, ids = route(logits, top_k=top_k, renormalize=norm_topk_prob)
    return rk.fused_moe(x, gate_up, down, weights, ids, **biases)


def quantize_by_expert(
    x: Array, in_scale: Array, offsets: Array, rows: Array | None = None
) -> Array:
    """`round(127 * in_scale[expert] * x)`."""
    return rk.quantize(x, rk.INT8_ROW, scale=1 / (127 * in_scale), offsets=offsets, rows=rows)


def moe_dispatch(
    x: Array,
    ids: Array,
    num_experts: int,
    in_scale: Array | None = None,
    expert_offset: int = 0,
    capacity: int | None = None,
) -> tuple[Array, ...]:
    order = rk.moe_sort(
        ids, num_experts=num_experts, expert_offset=expert_offset, capacity=capacity
    )
    if in_scale is None:
        return rk.gather_rows(x, order.tokens), order
    return quantize_by_expert(x, in_scale, order.offsets, order.tokens), order


def moe_dispatch_fp8(x: Array, ids: Array, num_experts: int) -> tuple[Array, ...]:
    """Of a `Quantized` x. Gives the sorted rows, `order` and `m_indices`."""
    order = rk.moe_sort(ids, num_experts=num_experts, block_size=128)
    codes, scales = rk.gather_rows(x.values, order.tokens), rk.gather_rows(x.scales, order.tokens)
    m_indices = xp.where(order.tokens < 0, -1, xp.repeat(order.block_experts, 128))
    return rk.Quantized(codes, scales, x.format), order, m_indices


def moe_ffn(
    rows: Array, gate_up: Array, down: Array, bias: Array | None = None, **groups: Any
) -> Array:
    inner = rk.grouped_linear(rows, gate_up, bias=bias, activation="silu", gated=True, **groups)
    return rk.grouped_linear(inner, down, **groups)


def moe_ffn_w4a8(
    rows: Array,
    gate_up: Array,
    down: Array,
    offsets: Array,
    down_in_scale: Array,
    hadamard_size: int,
    hadamard_scale: float,
) -> Array:
    """`rows` are int8. The weights' scales leave out those of their inputs."""
    inner = rk.grouped_linear(rows, gate_up, offsets, activation="silu", gated=True)
    inner = rk.hadamard_transform(inner, size=hadamard_size, scale=hadamard_scale)
    return rk.grouped_linear(quantize_by_expert(inner, down_in_scale, offsets), down, offsets)


def moe_reduce(
    y: Array,
    weights: Array,
    ids: Array,
    order: Any,
    bias: Array | None = None,
    weighs_bias: bool = True,
) -> Array:
    biases = None if bias is None else rk.moe_combine(bias, weights if weighs_bias else None, ids)
    return rk.moe_combine(y, weights, order.rows, residual=biases)


def linear_by_choice(
    x: Array, weight: Array, ids: Array, topk_weights: Array | None = None
) -> Array:
    """`[tokens * top_k, out_features]`. If `x` has a row per choice, pass `ids` as one column."""
    rows, order = moe_dispatch(x, ids, weight.shape[0])
    factors = None if topk_weights is None else topk_weights.reshape(-1, 1)
    y = rk.grouped_linear(rows, weight, order.offsets)
    return rk.moe_combine(y, factors, order.rows.reshape(-1, 1))


def gather_split(
    x: Array, gather_index: Array, valid_token_num: Array, head_width: int
) -> tuple[Array, ...]:
    rows = xp.where(xp.arange(len(gather_index)) < valid_token_num, gather_index, -1)
    return rk.gather_rows(x[:, :head_width], rows), rk.gather_rows(x[:, head_width:], rows)


# Quantizers and products


def hadamard_quant_fp8(x: Array, scale: float) -> Array:
    return rk.hadamard_transform(x, size=32, scale=1.0, quant=rk.FP8_TENSOR, quant_scale=scale)


def moe_hadamard_quant_fp8(x: Array, expert_scales: Array, topk_ids: Array, tiled: bool) -> Array:
    if not tiled:
        x = rk.gather_rows(x, xp.arange(topk_ids.size) // topk_ids.shape[1])
    scales = rk.gather_rows(expert_scales[:, None], topk_ids.reshape(-1))
    return rk.hadamard_transform(x, size=32, scale=1.0, quant=rk.FP8_ROW, quant_scale=scales)


def scaled_quantize(
    x: Array,
    smooth: Array,
    format: rk.Format,
    token_count: Array | None = None,
    gather_index: Array | None = None,
    gate: str | None = None,
) -> Array:
    x = x if gate is None else rk.gated_activation(x, activation=gate)
    offsets = None if token_count is None else running_sum(token_count)
    return rk.quantize(x, format, smoothing=smooth, offsets=offsets, rows=gather_index)


def scaled_mm(
    a: Array,
    b: Array,
    a_scales: Array,
    b_scales: Array,
    element: str,
    azp: Array | None = None,
    **epilogue: Any,
) -> Array:
    def operand(codes: Array, scales: Array, zeros: Array | None = None) -> Array:
        format = rk.Format(element, -1 if scales.size == 1 else (1, -1))
        return rk.Quantized(codes, scales, format, zeros=zeros)

    return rk.linear(operand(a, a_scales, azp), operand(b, b_scales), **epilogue)


# States and drafts


def conv_with_cached_prefix(
    x: Array,
    weight: Array,
    states: Array,
    blocks: Array,
    initial_state_idx: Array,
    last_idx: Array,
    **options: Any,
) -> tuple[Array, ...]:
    """`blocks` has each request's slots. It starts from one of them, and ends in another."""
    requests = xp.arange(len(blocks))
    first, last = blocks[requests, initial_state_idx], blocks[requests, last_idx]
    return rk.causal_conv1d(x, weight, states, last, initial_state_indices=first, **options)


def rejection_sample(
    drafts: Array,
    counts: Array,
    draft_probs: Array,
    target_probs: Array,
    bonus: Array,
    uniforms: Array,
    noise: Array,
    max_drafts: int,
) -> Array:
    """Arrays have a row per draft, but `counts` and `bonus`. `draft_probs` may be None."""
    places, last = xp.arange(max_drafts + 1), counts[:, None]
    rows = running_sum(counts)[:-1, None] + places

    def by_request(x: Array) -> Array:
        own = xp.where(places < last, rows, -1)
        return rk.gather_rows(x, own.reshape(-1)).reshape(*rows.shape, x.shape[1])

    tokens, accepted = rk.verify_draft(
        by_request(drafts[:, None])[:, :-1, 0],
        by_request(target_probs),
        draft_probs=None if draft_probs is None else by_request(draft_probs)[:, :-1],
        num_drafts=counts,
        uniforms=(by_request(uniforms[:, None])[:, :-1, 0], None),
        exponentials=by_request(noise),
        seed=None,
        offset=None,
    )
    tokens = xp.where((accepted[:, None] == last) & (places == last), bonus[:, None], tokens)
    packed = xp.where(places <= last, rows + xp.arange(len(counts))[:, None], -1)
    out = xp.empty((len(drafts) + len(counts), 1), tokens.dtype)
    return rk.scatter_rows(tokens.reshape(-1, 1), packed.reshape(-1), out)[:, 0]
