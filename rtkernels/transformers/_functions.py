"""Modules whose own `forward` runs, with our kernels in place of functions that it calls.

Whatever else a family does there, such as leaving rope out of some layers, stays as it is.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from rtkernels.transformers import _delta_rule, _rope
from rtkernels.transformers._replacement import Context, Replacement


class StandIn(NamedTuple):
    op: str
    recognise: Callable[..., Any]
    run: Callable[..., Any]  # takes the function, what the probe found, and its arguments


# By a part of the names that are worth a probe.
STAND_INS = {
    "rotary": StandIn("rope", _rope.recognise_rotation, _rope.rotate),
    "delta_rule": StandIn("gated_delta_rule", _delta_rule.recognise, _delta_rule.run),
}


def global_names(forward: Any) -> dict[str, Any]:
    """The globals that a function uses, under any decorators."""
    bare = inspect.unwrap(forward)
    names = bare.__code__.co_names if inspect.isfunction(bare) else ()
    return {name: bare.__globals__[name] for name in names if name in bare.__globals__}


def rebound(function: Any, **names: Any) -> Any:
    """A copy of a function, decorators and all, that sees other values of some globals."""
    scope, closure = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = scope | names
    else:
        new = types.CellType(rebound(inner, **names))
        closure = tuple(new if cell.cell_contents is inner else cell for cell in closure)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.lru_cache(maxsize=256)
def _recognise(function: Any, part: str, rope_tables: Any) -> Any:
    with contextlib.suppress(Exception):
        return STAND_INS[part].recognise(function, Context(None, rope_tables))


class FunctionCaller(Replacement):
    _facts: dict[str, tuple[str, Any]]  # by a function's name, its kind and what the probe found
    _forward: Any = None

    def _description(self) -> str:
        return " and ".join(sorted({STAND_INS[part].op for part, _ in self._facts.values()}))

    @classmethod
    def recognise(cls, module: Module, context: Context) -> dict[str, tuple[str, Any]] | None:
        return {
            name: (part, facts)
            for name, function in global_names(type(module).forward).items()
            for part in STAND_INS
            if part in name and (facts := _recognise(function, part, context.rope_tables))
        } or None

    def _attach(self) -> None:
        forward = self._original.forward
        own = global_names(forward)
        stand_ins = {
            name: functools.partial(STAND_INS[part].run, own[name], facts)
            for name, (part, facts) in self._facts.items()
        }
        self._forward = rebound(forward, **stand_ins)

    def _detach(self) -> None:
        del self._forward

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_forward": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        return self._forward(self, *args, **kwargs)
