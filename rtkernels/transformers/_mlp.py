"""`down(activation(gate(x)) * up(x))`, or without a gate, with all but `down` in one kernel."""

import contextlib
import itertools
from typing import Any, NamedTuple

import torch
from torch.nn import Module

import rtkernels as rk
from rtkernels.transformers import _probe
from rtkernels.transformers._linear import Stacked, Stacking
from rtkernels.transformers._replacement import HALVES, Context, has_dense_rows, may_skip_calling


class MlpFacts(NamedTuple):
    gate_up: tuple[str, ...]  # the names of two children, or of one that holds all rows
    down: str
    epilogue: _probe.Epilogue
    others: dict[str, type[Module]]  # the activation's module, and any dropout


class Mlp(Stacking):
    _facts: MlpFacts

    def _description(self) -> str:
        return f"linear with {'a gated' if self._facts.epilogue.gated else 'an'} activation"

    @classmethod
    def recognise(cls, module: Module, context: Context) -> MlpFacts | None:
        children = dict(module.named_children())
        linears = [name for name, child in children.items() if hasattr(child, "out_features")]
        if len(linears) not in (2, 3) or any(p is not None for p in module._parameters.values()):
            return None
        if _probe.holds_weights_besides(module, *linears):
            return None
        others = {name: type(child) for name, child in children.items() if name not in linears}
        for *gate_up, down in itertools.permutations(linears):
            rows, inner = sum(children[n].out_features for n in gate_up), children[down].in_features
            with contextlib.suppress(RuntimeError):  # in another order, the shapes may not fit
                if rows in (inner, 2 * inner) and (found := _epilogue(module, gate_up, down)):
                    return MlpFacts(tuple(gate_up), down, found, others)
        return None

    def _parts(self) -> list[Any]:
        return [self._modules[name] for name in self._facts.gate_up]

    def _gate_up(self, dtype: torch.dtype) -> Stacked | None:
        """The stacked weight, if the fused product may stand in for the children."""
        others, children = self._facts.others, self._modules
        if any(type(children.get(name)) is not kind for name, kind in others.items()):
            return None
        skipped = [children[name] for name in (*self._facts.gate_up, *others)]
        return self._stacked(dtype) if may_skip_calling(*skipped) else None

    def _inner(self, x: torch.Tensor, gate_up: Stacked) -> torch.Tensor:
        return rk.linear(x, gate_up.weight, bias=gate_up.bias, **self._facts.epilogue._asdict())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
            x = args[0]
            if has_dense_rows(x, HALVES) and x.ndim < 4 and (gate_up := self._gate_up(x.dtype)):
                return self._modules[self._facts.down](self._inner(x, gate_up))
        return super().forward(*args, **kwargs)


def _epilogue(module: Module, gate_up: list[str], down: str) -> _probe.Epilogue | None:
    children = module._modules
    taps = {n: _probe.Tap(*_probe.TOKENS, children[n].out_features) for n in (*gate_up, down)}
    x = _probe.spread(*_probe.TOKENS, children[gate_up[0]].in_features)
    result = _probe.twin_of(module, **taps)(x.clone())
    if not _probe.same(result, taps[down].result):
        return None
    if not all(_probe.same(taps[name].given, x) for name in gate_up):
        return None
    rows = torch.cat([taps[name].result for name in gate_up], -1)
    return _probe.epilogue_between(rows, taps[down].given, module)
