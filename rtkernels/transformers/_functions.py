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

from rtkernels.transformers import _compression, _convolution, _delta_rule, _mamba, _rope
from rtkernels.transformers._probe import as_function
from rtkernels.transformers._replacement import Context, Replacement


class StandIn(NamedTuple):
    op: str
    recognise: Callable[..., Any]
    run: Callable[..., Any]  # takes the function, what the probe found, and its arguments


# By a part of the names that are worth a probe.
STAND_INS = {
    "rotary": StandIn("rope", _rope.recognise_rotation, _rope.rotate),
    "_delta_": StandIn("gated_delta_rule", _delta_rule.recognise, _delta_rule.run),
    "compress_kv": StandIn("compress_kv", _compression.recognise, _compression.run),
    "causal_conv1d": StandIn("causal_conv1d", _convolution.recognise, _convolution.run),
    "mamba2_": StandIn("mamba2_scan", _mamba.recognise, _mamba.run),
}
Found = dict[str, tuple[str, Any]]
"""By a function's name, its key in `STAND_INS` and what the probe found."""


class Helper(NamedTuple):
    """In place of what a probe found: the function is no op of ours, but calls some."""

    found: Found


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
        return STAND_INS[part].recognise(as_function(function), Context(None, rope_tables))


def _find(caller: Any, rope_tables: Any, in_helpers: bool = True) -> Found:
    found: Found = {}
    for name, function in global_names(caller).items():
        for part in (part for part in STAND_INS if part in name):
            if facts := _recognise(function, part, rope_tables):
                found[name] = part, facts
            elif in_helpers and (inner := _find(as_function(function), rope_tables, False)):
                found[name] = part, Helper(inner)
    return found


def _with_stand_ins(caller: Any, found: Found) -> Any:
    own = global_names(caller)
    stand_ins = {
        name: _with_stand_ins(as_function(own[name]), facts.found)
        if isinstance(facts, Helper)
        else functools.partial(STAND_INS[part].run, own[name], facts)
        for name, (part, facts) in found.items()
    }
    return rebound(caller, **stand_ins)


class FunctionCaller(Replacement):
    _facts: Found
    _forward: Any = None

    def _description(self) -> str:
        return " and ".join(sorted({STAND_INS[part].op for part, _ in self._facts.values()}))

    @classmethod
    def recognise(cls, module: Module, context: Context) -> Found | None:
        return _find(type(module).forward, context.rope_tables) or None

    def _attach(self) -> None:
        self._forward = _with_stand_ins(self._original.forward, self._facts)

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
