"""Makes bundles pytrees in those of torch and JAX that the caller has imported."""

import functools
import importlib
import sys
import threading
from collections.abc import Iterable
from typing import Any

from rtkernels.frameworks import templates
from rtkernels.runtime.tree import Bundle

_lock = threading.Lock()  # both frameworks refuse a class that is registered twice


def register_bundles() -> None:
    """Cheap enough to call for each new bundle, which is how a later import gets noticed."""
    _register(bool(sys.modules.get("torch")), bool(sys.modules.get("jax")), len(Bundle._classes))


@functools.cache
def _register(has_torch: bool, has_jax: bool, num_classes: int) -> None:
    kind: Any
    with _lock:
        for kind in Bundle._classes.values():
            if has_torch:
                _register_with_torch(kind)
            if has_jax:
                _register_with_jax(kind)


@functools.cache
def _register_with_jax(kind: Any) -> None:
    names = list(kind.__dataclass_fields__)
    importlib.import_module("jax.tree_util").register_dataclass(
        kind,
        data_fields=[name for name in names if name not in kind._static],
        meta_fields=[name for name in names if name in kind._static],
    )


@functools.cache
def _register_with_torch(kind: Any) -> None:
    """To torch, None and numbers would be leaves, so they travel with the static fields."""
    pytree = importlib.import_module("torch.utils._pytree")

    def flatten_with_keys(bundle: Bundle) -> tuple[list[Any], Any]:
        fields = dict(zip(kind.__dataclass_fields__, bundle._children(), strict=True))
        static = {
            name: value
            for name, value in fields.items()
            if name in kind._static or value is None or isinstance(value, (int, float))
        }
        names = tuple(name for name in fields if name not in static)
        return [(pytree.GetAttrKey(n), fields[n]) for n in names], (names, tuple(static.items()))

    def flatten(bundle: Bundle) -> tuple[list[Any], Any]:
        keyed, context = flatten_with_keys(bundle)
        return [value for _, value in keyed], context

    def unflatten(values: Iterable[Any], context: Any) -> Bundle:
        names, static = context
        return kind(**dict(zip(names, values, strict=True)), **dict(static))

    pytree.register_pytree_node(
        kind,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"rtkernels.{kind.__name__}",
        to_dumpable_context=templates.unbundle,
        from_dumpable_context=templates.rebundle,
    )
