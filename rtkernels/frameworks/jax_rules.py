"""The axes along which each op's work can be divided among devices.

A rule names the axes of its op's arrays from the last one back, or before "..." from the first on.
`_` stays whole. Axes of one name are divided alike, and an axis of size 1 is shared.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rtkernels.runtime.spec import Array

SUMMED = "summed"  # the shards' results along this axis add up to the whole
GATED = "gated"  # the features of `[gate | up]`, whose halves lie on different shards
WHOLE_BLOCK = -1
PREPARED_RUN = 32  # `prepare_weight` reorders so many codes among themselves


class Adjustment(NamedTuple):
    """What a shard makes of an argument, given its own number and their count along an axis."""

    axis: str
    function: Callable[[Array, Array, int], Array]


@dataclasses.dataclass
class Rule:
    fields: dict[str, str]  # from the names of some arguments to those of their axes
    result: str = ""  # a new result with fewer axes has the first of these
    adjustments: dict[str, Adjustment] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # that a shard has instead
    most_shards: dict[str, int] = dataclasses.field(default_factory=dict)  # beyond the sizes' say


def _rows(x: Any, last: str = "_") -> str:
    return " ".join([*(f"row{axis}" for axis in range(len(x.shape) - 1)), last])


def _by_rows(op: Any) -> Rule | None:
    """Norms, activations and quantizers. No scale that they make may depend on two rows."""
    format = getattr(op, "quant", None) or getattr(op, "format", None)
    if format is not None:
        is_by_row = format.block != WHOLE_BLOCK and set(format.block[:-1]) <= {1}
        if not is_by_row or format.scale_layout != "plain" or "e4m3" in format.scale_dtype:
            return None
    if getattr(op, "valid_tokens", None) is not None:
        return None
    is_elementwise = op._name in ("plain_activation", "scaled_add") and format is None
    last = "width" if is_elementwise else "_"
    rows = _rows(op.x, last)
    return Rule({"x y residual gate": rows, "weight bias input_bias x_scale y_scale": last}, rows)


def is_prepared(weight: Any) -> bool:
    return type(weight).__name__ == "PreparedWeight"


def _on_first_shard(x: Array, shard: Array, shards: int) -> Array:
    return jnp.where(shard == 0, x, jnp.zeros((), x.dtype))


def _features(op: Any) -> str:
    """Shards leave the gating to `gated_activation`, so it must be all that follows the product."""
    if not op.gated:
        return "features"
    is_plain = op.activation and op.gate_limit is None and getattr(op, "residual", None) is None
    return GATED if is_plain else "_"


def _linear(op: Any) -> Rule:
    features = _features(op)
    depth = "_" if op.gated or op.activation or op.norm_weight else SUMMED
    result, once = _rows(op.x, features), Adjustment(SUMMED, _on_first_shard)
    fields = {"x": _rows(op.x, depth), "weight": f"{features} {depth}", "bias": features}
    fields |= {"residual": result, "norm_weight layer": ""}
    runs = {SUMMED: op.weight.shape[-1] // PREPARED_RUN} if is_prepared(op.weight) else {}
    return Rule(fields, result, dict(bias=once, residual=once), most_shards=runs)


def _batched_linear(op: Any) -> Rule:
    return Rule({"x": "tokens heads _", "weight": "heads _ _", "bias": "heads _"}, "tokens heads _")


def _grouped_linear(op: Any) -> Rule:
    features = _features(op)
    fields = {"weights": f"{features} _", "bias": features}
    result = "_ " * (len(op.x.shape) - 1) + features
    return Rule(fields | {"x offsets valid_tokens weight_indices layer": ""}, result)


def _fused_moe(op: Any) -> Rule:
    def from_own_first(ids: Array, shard: Array, shards: int) -> Array:
        return ids - shard * (op.gate_up.shape[-3] // shards)

    fields = {"gate_up down": f"{SUMMED} _ _", "gate_up_bias down_bias": f"{SUMMED} _"}
    tokens = "_ _" if op.input_quant else "tokens _"
    fields |= {"x weights expert_ids residual": tokens, "input_scales layer": ""}
    shifted, once = Adjustment(SUMMED, from_own_first), Adjustment(SUMMED, _on_first_shard)
    return Rule(fields, tokens, dict(expert_ids=shifted, residual=once))


def _combine(op: Any) -> Rule:
    fields = {"y": "_ width", "weights rows": "tokens _", "residual": "tokens width"}
    return Rule(fields, "tokens width")


def _lora(op: Any) -> Rule:
    tokens = "tokens" if op.offsets is None else "_"
    has_parts = op.parts is not None and len(op.parts) > 1
    features = "_" if has_parts else "features"
    fields = {"y": f"{tokens} {features}", "x": f"{tokens} {SUMMED}", "adapter_ids": tokens}
    fields |= {"a": SUMMED, "b": f"{features} _", "scales ranks offsets tokens": ""}
    once = Adjustment(SUMMED, _on_first_shard)
    return Rule(fields, adjustments=dict(y=once), options={} if has_parts else dict(parts=None))


def _hyper(op: Any) -> Rule:
    each = "streams new_streams y post comb previous gates post_logits"
    return Rule({each: "tokens ...", "weight scales bias norm_weight": ""}, "tokens _ _")


def _cache(op: Any) -> str:
    return "heads _ _" if op.layout == "HND" else "heads _"


def _attention(op: Any) -> Rule | None:
    if getattr(op, "quant", None) is not None:
        return None
    rank = len((op.q_nope if op._name == "mla_attention" else op.q).shape)
    is_decode = hasattr(op, "seq_lens") and op.cu_seqlens_q is None and op.mask is None
    is_batch = (rank == 4 or is_decode) and getattr(op, "page_indptr", None) is None
    batch = "batch" if is_batch else "_"
    has_head_tables = op._name == "paged_attention" and op.block_table.ndim == 3
    tokens = f"{batch} {'_ ' * (rank - 3)}heads _"
    fields = {
        "q k v q_nope q_pe": tokens,
        "k_cache v_cache": _cache(op) if hasattr(op, "layout") else "",
        "sinks alibi_slopes": "heads",
        "mask": f"{batch} heads _ _",
        "block_table": f"{batch} heads _" if has_head_tables else f"{batch} _",
        "seq_lens causal kv_start kv_end": batch,
        "cache pe_cache cu_seqlens_q cu_seqlens_k page_indptr layer rope_inv_freq window": "",
    }
    return Rule(fields, tokens)


def _indexer(op: Any) -> Rule:
    """Only the indexer of blocks chooses for each head. The other sums over them."""
    batch = "batch" if op.cu_seqlens_q is None and op.page_indptr is None else "_"
    heads = "heads" if op._name == "indexer_select_blocks" else "_"
    fields = {"q": f"{batch} {heads} _", "weights block_table": f"{batch} _", "seq_lens": batch}
    return Rule(fields | {"cache cu_seqlens_q page_indptr layer": ""}, f"{batch} {heads} _")


def _compress(op: Any) -> Rule:
    width = "_" if op.overlap else "width"
    fields = {"kv_cache gate_cache bias": width, "requests positions": "tokens"}
    return Rule(fields | {"block_table page_indptr layer": ""}, f"tokens {width}")


def _by_head(op: Any) -> Rule:
    fields = {"x y outs": "tokens heads _", "lses": "tokens heads", "mask": "tokens"}
    return Rule(fields, "tokens heads _")


def _cache_access(op: Any) -> Rule:
    return Rule({"k v": "heads _", "k_cache v_cache": _cache(op), "slots layer": ""}, "_ heads _")


def _rope(op: Any) -> Rule:
    fields = {"q k": "tokens heads _", "positions table_offsets": "tokens", "cos_sin inv_freq": ""}
    return Rule(fields, "tokens heads _")


def _qk_norm_rope(op: Any) -> Rule | None:
    whole = "positions slots q_weight k_weight cos_sin inv_freq table_offsets layer"
    fields = {"qkv": "heads _", "k_cache v_cache": _cache(op), whole: ""}
    rule = Rule(fields, "_ heads _", options=dict(kv_heads=None))
    if isinstance(op.qkv, tuple):
        return rule
    if op.k_cache is None:
        return None
    kv_heads = op.k_cache.shape[-3 if op.layout == "HND" else -2]

    def own_heads(qkv: Array, shard: Array, shards: int) -> Array:
        parts = jnp.split(qkv, [qkv.shape[1] - 2 * kv_heads, qkv.shape[1] - kv_heads], 1)
        own = [x.reshape(len(x), shards, -1, x.shape[2]) for x in parts]
        return jax.lax.dynamic_index_in_dim(jnp.concatenate(own, 2), shard, 1, keepdims=False)

    fields["qkv"], rule.adjustments["qkv"] = "", Adjustment("heads", own_heads)
    return rule if kv_heads > 1 else None


_REQUESTS = "state_indices cu_seqlens has_initial_state num_accepted layer"


def _recurrence(op: Any) -> Rule:
    decay = "heads _" if hasattr(op, "g") and op.g.ndim == 3 else "heads"
    fields = {"q k v": "heads _", "g dt_bias": decay, "beta a_log slopes": "heads"}
    return Rule(fields | {"states new_states": "heads _ _", _REQUESTS: ""}, "_ heads _")


def _state_space(op: Any) -> Rule:
    fields = {"x b c": "heads _", "dt a d dt_bias": "heads", "states": "heads _ _", _REQUESTS: ""}
    return Rule(fields, "_ heads _")


def _convolution(op: Any) -> Rule:
    inner = "channels _" if op.channels_first else "_ channels"
    fields = {"x states": inner, "weight": "channels _", "bias": "channels"}
    fields[f"{_REQUESTS} initial_state_indices ring_positions"] = ""
    return Rule(fields, "_ " * (op.x.ndim - 2) + inner)


def _by_request(op: Any) -> Rule | None:
    """With one seed for all, a row's random numbers depend on its place."""
    if hasattr(op, "seed") and not getattr(op.seed, "shape", ()):
        return None
    each = "temperature top_k top_p min_p seed offset tokens"
    return Rule({"x logits probs": "batch _", each: "batch"}, "batch _")


def _route(op: Any) -> Rule | None:
    rule = Rule({"logits": "tokens _", "bias": ""}, "tokens _")
    return rule if op.valid_tokens is None else None


def _router_logits(op: Any) -> Rule:
    return Rule({"x": "tokens _", "weight bias": ""}, "tokens _")


def _gather_rows(op: Any) -> Rule:
    return Rule({"x": "_ width", "rows": "tokens"}, "tokens width")


RULES: dict[str, Callable[[Any], Rule | None]] = {
    name: rule
    for names, rule in {
        "normalize rmsnorm add_rmsnorm quantize hadamard_transform": _by_rows,
        "plain_activation gated_activation scaled_add": _by_rows,
        "linear": _linear,
        "batched_linear": _batched_linear,
        "grouped_linear": _grouped_linear,
        "fused_moe": _fused_moe,
        "moe_combine": _combine,
        "add_lora": _lora,
        "hyper_connection hyper_head hyper_gate hyper_mix": _hyper,
        "router_logits": _router_logits,
        "moe_route": _route,
        "gather_rows": _gather_rows,
        "attention paged_attention cascade_attention mla_attention": _attention,
        "indexer_select indexer_select_blocks": _indexer,
        "compress_kv": _compress,
        "merge_states concat_heads": _by_head,
        "write_kv_cache gather_kv_cache": _cache_access,
        "rope": _rope,
        "qk_norm_rope": _qk_norm_rope,
        "gated_delta_rule linear_attention": _recurrence,
        "mamba2_scan": _state_space,
        "causal_conv1d": _convolution,
        "sample softmax filter_logits filter_probs top_k token_logprobs": _by_request,
    }.items()
    for name in names.split()
}
