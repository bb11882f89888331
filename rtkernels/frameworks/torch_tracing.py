"""Ops as `torch.library` custom ops, for `torch.compile` and fake tensors.

Each op gets one custom op of a uniform schema: the tensors it reads, those it writes, its symbolic
integers, and a JSON template that says where these and the plain options go. The custom op's
body is the eager call, and its fake is the declaration's check.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rtkernels.frameworks.pytrees import register_bundles
from rtkernels.frameworks.torch import device_number, refuse_backward
from rtkernels.runtime import plan, tree
from rtkernels.runtime.dtypes import DType
from rtkernels.runtime.interfaces import Layout
from rtkernels.runtime.op import REGISTRY, Op

_BUNDLE = "rtkernels.Bundle"


def trace(op: type[Op], arguments: tuple[Any, ...]) -> Any:
    """Record a call in the graph that is being traced."""
    return _call_custom_op(op._key, _unbundle(arguments))


def _unbundle(value: Any) -> Any:
    """Nested tuples of tensors and plain values, which is all that a graph's node may take."""
    if isinstance(value, tree.Bundle):
        return _BUNDLE, type(value).__name__, _unbundle(value._children())
    if isinstance(value, (tuple, list)):
        return tuple([_unbundle(item) for item in value])
    return value


def _rebundle(value: Any, resolve: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    if not isinstance(value, (tuple, list)):
        return resolve(value)
    if value and isinstance(value[0], str) and value[0] == _BUNDLE:
        return tree.Bundle._classes[value[1]]._from_children(_rebundle(value[2], resolve))
    return tuple(_rebundle(item, resolve) for item in value)


def _describe(value: Any, name: str) -> Layout | None:
    if not isinstance(value, torch.Tensor):
        return None
    return Layout(value.shape, None, value.dtype, device_number(value.device), 0)


def _call_custom_op(op_key: str, unbundled: Any) -> Any:
    """Runs as plain Python on fake tensors: Dynamo does not look inside."""
    op = REGISTRY[op_key]
    arguments = _rebundle(unbundled)
    call, tensors = plan.check_call(op, arguments, _describe)
    operands = _operands(op, arguments, [tensors[slot] for slot in call.written_slots])
    with torch.no_grad():
        new = custom_op(op._name, len(call.new_results), bool(call.written_slots))(*operands)
    new_results = [new] if isinstance(new, torch.Tensor) else list(new or ())
    return refuse_backward(op._name, call.pick_results(tensors + new_results), tensors)


torch.compiler.allow_in_graph(_call_custom_op)
register_bundles()


def _operands(
    op: type[Op], arguments: Sequence[Any], written: list[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor], list[torch.SymInt], str]:
    """A tensor that is both read and written, as in `out=x`, is passed once, as written."""
    read: list[torch.Tensor] = []
    sizes: list[torch.SymInt] = []

    def to_json(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            for index, tensor in enumerate(written):
                if value is tensor:
                    return {"written": index}
            read.append(value)
            return {"read": len(read) - 1}
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return {"sizes": len(sizes) - 1}
        if isinstance(value, torch.SymBool):
            return bool(value)
        return float(value) if hasattr(value, "__float__") else DType(value)

    return read, written, sizes, json.dumps([op._key, _unbundle(arguments)], default=to_json)


_parse_template = functools.lru_cache(maxsize=4096)(json.loads)


def _restore(template: str, **operands: Sequence[Any]) -> tuple[type[Op], tuple[Any, ...]]:
    def resolve(leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return leaf
        ((group, index),) = leaf.items()
        return operands[group][index]

    op_key, arguments = _parse_template(template)
    return REGISTRY[op_key], _rebundle(arguments, resolve)


def _as_returned(tensors: list[torch.Tensor]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)


def _run(read: Any, written: Any, sizes: Any, template: str) -> Any:
    """A custom op may not return what it wrote in place, so only new results are given."""
    op, arguments = _restore(template, read=read, written=written, sizes=sizes)
    with torch.no_grad():
        results = op.call(*arguments)
    returned = results if isinstance(results, tuple) else (results,)
    return _as_returned([r for r in returned if r is not None and all(r is not w for w in written)])


def _run_fake(read: Any, written: Any, sizes: Any, template: str) -> Any:
    op, arguments = _restore(template, read=read, written=written, sizes=sizes)
    call, tensors = plan.check_call(op, arguments, _describe)
    new_empty = tensors[0].new_empty
    return _as_returned(
        [new_empty(s.shape, dtype=getattr(torch, s.dtype)) for s in call.new_results]
    )


@functools.cache
def custom_op(name: str, num_results: int, writes: bool) -> Any:
    """The custom op for those calls of an op that give so many new results."""
    returns = "Tensor" if num_results == 1 else f"({', '.join(['Tensor'] * num_results)})"
    written = "Tensor(a!)[]" if writes else "Tensor[]"
    suffix = ("" if num_results == 1 else f"_{num_results}_results") + ("_in_place" * writes)
    definition = torch.library.custom_op(
        f"rtkernels::{name}{suffix}",
        _run,
        mutates_args=("written",) if writes else (),
        schema=f"(Tensor[] read, {written} written, SymInt[] sizes, str template) -> {returns}",
    )
    definition.register_fake(_run_fake)
    return definition
