"""A call as JSON, which is how torch's custom ops and XLA's custom calls carry it.

A template is `[op, arguments]`, with the arguments in the order of the op's fields. Exported
programs hold templates, so fields are only ever added: at the end, with a default.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from rtkernels.runtime import DType, tree
from rtkernels.runtime.op import REGISTRY, Op, stable_key

_BUNDLE = "rtkernels.Bundle"
_BUNDLE_CLASS = "rtkernels.BundleClass"


def unbundle(value: Any) -> Any:
    """Nested tuples of tensors and plain values, which is all that a graph's node may take."""
    if isinstance(value, tree.Bundle):
        return _BUNDLE, type(value).__name__, unbundle(value._children())
    if isinstance(value, type) and issubclass(value, tree.Bundle):
        return _BUNDLE_CLASS, value.__name__
    if isinstance(value, (tuple, list)):
        return tuple([unbundle(item) for item in value])
    return value


def rebundle(value: Any, resolve: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    if not isinstance(value, (tuple, list)):
        return resolve(value)
    tag = value[0] if value and isinstance(value[0], str) else None
    if tag == _BUNDLE_CLASS:
        return tree.Bundle._classes[value[1]]
    if tag == _BUNDLE:
        kind = tree.Bundle._classes[value[1]]
        return kind._from_children(_with_later_fields(kind, rebundle(value[2], resolve)))
    return tuple(rebundle(item, resolve) for item in value)


def _with_later_fields(kind: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
    return *values, *_defaults(kind)[len(values) :]


@functools.cache
def _defaults(kind: Any) -> tuple[Any, ...]:
    return tuple(field.default for field in dataclasses.fields(kind))


def write(op: type[Op], arguments: Sequence[Any], refer_to: Callable[[Any], Any]) -> str:
    """`refer_to` gives a dict for a tensor or a symbolic size, and None for anything else."""

    def to_json(value: Any) -> Any:
        if (reference := refer_to(value)) is not None:
            return reference
        return float(value) if hasattr(value, "__float__") else DType(value)

    return json.dumps([op._key, unbundle(arguments)], default=to_json)


_parse = functools.lru_cache(maxsize=4096)(json.loads)


def read(
    template: str, look_up: Callable[[dict[str, Any]], Any]
) -> tuple[type[Op], tuple[Any, ...]]:
    """The op and its arguments. `look_up` gives what a dict of `write` stands for."""
    key, arguments = _parse(template)
    op = REGISTRY.get(key) or REGISTRY.get(stable_key(key))
    if op is None:
        raise ValueError(f"the program calls the op {key}; import the module that declares it")
    values = rebundle(arguments, lambda leaf: look_up(leaf) if isinstance(leaf, dict) else leaf)
    return op, _with_later_fields(op, values)
