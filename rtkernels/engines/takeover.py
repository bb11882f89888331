"""How an engine's objects become ours, and the table that says which did."""

import collections
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import rtkernels as rk


def layer_over(instance: Any, overrides: type) -> None:
    """Put the methods of `overrides` ahead of this one object's own, which `super()` still reaches.

    The class keeps its name, since the engines' weight loaders go by that.
    """
    if not isinstance(instance, overrides):
        base: type = type(instance)
        instance.__class__ = _derived(base, overrides)


@functools.cache
def _derived(base: type, overrides: type) -> type:
    """An object's class may only change to one that has the layout of its first base."""
    same_layout = type(base.__name__, (base,), {})
    # That class may have been given methods by an `__init_subclass__`, so ours are named again.
    names = ["__module__", *(name for name in dir(overrides) if not name.startswith("__"))]
    members = {name: inspect.getattr_static(overrides, name) for name in names}
    return type(base.__name__, (same_layout, *overrides.__mro__[:-1], base), members)


def class_path(instance: Any) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"


def first(*reasons: tuple[Any, str]) -> str | None:
    """The first reason that holds for leaving a layer to the engine."""
    return next((reason for holds, reason in reasons if holds), None)


def feed_forward_of(layer: Any) -> Any:
    """A decoder layer's MLP or mixture of experts."""
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def selectors_and_mixers(model: Any) -> Iterator[tuple[str, Any]]:
    """A model's indexers, KV compressors and hyper-connections, each with its kind."""
    counted: set[Any] = set()
    for module in model.modules():
        name = type(module).__name__
        if hasattr(module, "hc_attn_fn") or name.endswith(("HyperConnection", "GatedResidual")):
            yield "hyper-connection", module
        elif name.endswith(("Indexer", "Compressor")) and module not in counted:
            counted.update(module.modules())
            yield "indexer" if name.endswith("Indexer") else "KV compressor", module


class Report:
    """Counts the layers of each kind that are ours, and those that stay the engine's, by reason."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._counts: collections.Counter[tuple[str, str | None]] = collections.Counter()

    def add(self, kind: str, reason: str | None) -> bool:
        """Gives whether the layer is ours, as it is without a reason."""
        self._counts[kind, reason] += 1
        return reason is None

    def rows(self) -> list[tuple[str, int, str | None]]:
        return [(kind, count, reason) for (kind, reason), count in self._counts.items()]

    def __str__(self) -> str:
        lines = [f"rtkernels {rk.__version__} in {self._engine}:"]
        for kind, count, reason in sorted(self.rows(), key=lambda row: (bool(row[2]), row[0])):
            owner = f"{self._engine}'s: {reason}" if reason else "ours"
            lines.append(f"{count:>7} x {kind:<19}{owner}")
        return "\n".join(lines)
