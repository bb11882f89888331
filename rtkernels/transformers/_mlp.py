"""`down(activation(gate(x)) * up(x))`, with the first three steps in one kernel."""

import itertools
from typing import Any, NamedTuple

import torch
from torch.nn import Module

import rtkernels as rk
from rtkernels.transformers import _probe
from rtkernels.transformers._linear import Stacked, Stacking
from rtkernels.transformers._replacement import HALVES, Context, has_dense_rows, may_skip_calling


class MlpFacts(NamedTuple):
    gate_up: tuple[str, ...]  # the names of two children, or of one that holds both
    down: str
    activation: str
    others: dict[str, type[Module]]  # the activation's module, and any dropout


class GatedMlp(Stacking):
    _facts: MlpFacts

    def _description(self) -> str:
        return "linear with a gated activation"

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
            fits = sum(children[n].out_features for n in gate_up) == 2 * children[down].in_features
            if fits and (activation := _activation_between(module, gate_up, down)):
                return MlpFacts(tuple(gate_up), down, activation, others)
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
        activation = self._facts.activation
        return rk.linear(x, gate_up.weight, bias=gate_up.bias, activation=activation, gated=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
            x = args[0]
            if has_dense_rows(x, HALVES) and x.ndim < 4 and (gate_up := self._gate_up(x.dtype)):
                return self._modules[self._facts.down](self._inner(x, gate_up))
        return super().forward(*args, **kwargs)


def _activation_between(module: Module, gate_up: list[str], down: str) -> str | None:
    children = module._modules
    taps = {n: _probe.Tap(*_probe.TOKENS, children[n].out_features) for n in (*gate_up, down)}
    x = _probe.spread(*_probe.TOKENS, children[gate_up[0]].in_features)
    result = _probe.twin_of(module, **taps)(x.clone())
    if not _probe.same(result, taps[down].result):
        return None
    if not all(_probe.same(taps[name].given, x) for name in gate_up):
        return None
    gate, up = torch.cat([taps[name].result for name in gate_up], -1).chunk(2, -1)
    return _probe.gate_activation(gate, up, taps[down].given)
