"""Names the axes of each array of a call, by its op's rule.

A call is not divided if it has an array that its rule does not mention, or a hook, which sees the
numbers of heads and requests.
"""

from typing import Any, TypeAlias

from rtkernels.frameworks.jax_rules import RULES, WHOLE_BLOCK, Rule, is_prepared
from rtkernels.runtime import tree
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Spec

Names: TypeAlias = tuple[str | None, ...]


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
    given, whole = _parse(pattern.removesuffix("...")), (None,) * rank
    names = (given + whole)[:rank] if pattern.endswith("...") else (whole + given)[len(given) :]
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
    if is_prepared(q) and not q.format.scale_dtype.startswith("float8"):
        names = (*names[:-2], names[-1], names[-2])  # it has transposed them
    for grid in filter(None, (q.scales, q.zeros)):
        found[grid] = names if grid.ndim == len(names) else divided or (None,) * grid.ndim
    if isinstance(q.global_scale, Spec):
        found[q.global_scale] = found[q.values][: q.global_scale.ndim]
    return found
