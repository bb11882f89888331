"""The axes along which each op's work can be divided among devices.

A rule names the axes of its op's arrays, from the last one back; `_` stays whole. Axes of one name
are divided alike, and an axis of size 1 is shared. A call is not divided if it has an array that
its rule does not mention, or a hook, which sees the numbers of heads and requests.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from rtkernels.runtime import tree
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Array, Spec

Names: TypeAlias = tuple[str | None, ...]

SUMMED = "summed"  # the shards' results along this axis add up to the whole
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


def _is_prepared(weight: Any) -> bool:
    return type(weight).__name__ == "PreparedWeight"


def _on_first_shard(x: Array, shard: Array, shards: int) -> Array:
    return jnp.where(shard == 0, x, jnp.zeros((), x.dtype))


def _linear(op: Any) -> Rule:
    features = "_" if op.gated else "features"
    depth = "_" if op.gated or op.activation or op.norm_weight else SUMMED
    result, once = _rows(op.x, features), Adjustment(SUMMED, _on_first_shard)
    fields = {"x": _rows(op.x, depth), "weight": f"{features} {depth}", "bias": features}
    fields |= {"residual": result, "norm_weight layer": ""}
    runs = {SUMMED: op.weight.shape[-1] // PREPARED_RUN} if _is_prepared(op.weight) else {}
    return Rule(fields, result, dict(bias=once, residual=once), most_shards=runs)


def _batched_linear(op: Any) -> Rule:
    return Rule({"x": "tokens heads _", "weight": "heads _ _", "bias": "heads _"}, "tokens heads _")


def _grouped_linear(op: Any) -> Rule:
    features = "_" if op.gated else "features"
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


def _cache(op: Any) -> str:
    return "heads _ _" if op.layout == "HND" else "heads _"


def _attention(op: Any) -> Rule | None:
    if getattr(op, "quant", None) is not None:
        return None
    rank = len((op.q_nope if op._name == "mla_attention" else op.q).shape)
    is_decode = hasattr(op, "seq_lens") and op.cu_seqlens_q is None and op.mask is None
    is_batch = (rank == 4 or is_decode) and getattr(op, "page_indptr", None) is None
    has_head_tables = getattr(getattr(op, "block_table", None), "ndim", 0) == 3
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
        "router_logits": _router_logits,
        "moe_route": _route,
        "gather_rows": _gather_rows,
        "attention paged_attention cascade_attention mla_attention": _attention,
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


class _UndividedError(Exception):
    """The call has something that its rule says nothing of."""


def axes_of(call: Call) -> tuple[Rule, list[Names]] | None:
    """A call's rule, and the names of the axes in each of its slots."""
    op = call.op
    rule = RULES[op._name](op) if op._key.startswith("rtkernels.") and op._name in RULES else None
    if rule is None or not all(spec.size for spec in call.arrays):
        return None
    patterns = {field: axes for fields, axes in rule.fields.items() for field in fields.split()}
    found = {spec: _parse(rule.result)[: spec.ndim] for spec in call.new_results}
    try:
        for field in op._fields:
            found |= _name_axes(getattr(op, field), patterns.get(field))
    except _UndividedError:
        return None
    return rule, [
        tuple(name if size > 1 else None for name, size in zip(found[x], x.shape, strict=True))
        for x in call.arrays
    ]


def _parse(pattern: str) -> Names:
    return tuple(None if name == "_" else name for name in pattern.split())


def _name_axes(value: Any, pattern: str | None) -> dict[Spec, Names]:
    if isinstance(value, tuple):
        return {spec: names for x in value for spec, names in _name_axes(x, pattern).items()}
    kind = type(value).__name__
    if not isinstance(value, (Spec, tree.Bundle)) or kind == "Format":
        return {}
    if pattern is None or not (isinstance(value, Spec) or kind in ("Quantized", "PreparedWeight")):
        raise _UndividedError
    rank = len(value.shape)  # type: ignore[union-attr]
    names = ((None,) * rank + _parse(pattern))[len(pattern.split()) :]
    return {value: names} if isinstance(value, Spec) else _name_quantized(value, names)


def _name_quantized(q: Any, names: Names) -> dict[Spec, Names]:
    """Scales are divided with their blocks, so there may be no partial one."""
    block = (WHOLE_BLOCK,) * len(names) if q.format.block == WHOLE_BLOCK else q.format.block
    axes = list(zip(names, q.shape, (1,) * (len(names) - len(block)) + block, strict=True))
    has_partial = any(name and side < size and size % side for name, size, side in axes)
    if has_partial or q.format.scale_layout != "plain":
        raise _UndividedError
    found = {q.values: names}
    divided = tuple(name for name, _, side in axes if side != WHOLE_BLOCK)
    if _is_prepared(q) and not q.format.scale_dtype.startswith("float8"):
        names = (*names[:-2], names[-1], names[-2])  # it has transposed them
    for grid in filter(None, (q.scales, q.zeros)):
        found[grid] = names if grid.ndim == len(names) else divided or (None,) * grid.ndim
    if isinstance(q.global_scale, Spec):
        found[q.global_scale] = found[q.values][: q.global_scale.ndim]
    return found
