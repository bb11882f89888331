"""RMS and layer norms over the last axis, plain and gated."""

import contextlib
import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch.nn import Module, functional

import rtkernels as rk
from rtkernels.transformers._probe import ACTIVATIONS, TOKENS, normal, same, spread, twin_of
from rtkernels.transformers._replacement import (
    FLOATS,
    Context,
    Replacement,
    has_dense_rows,
    is_plain,
    is_watched,
)

EPSILON_NAMES = ("variance_epsilon", "eps", "epsilon")
WIDTH_WITHOUT_WEIGHT = 24


class NormFacts(NamedTuple):
    eps_name: str
    is_centred: bool
    weight_offset: float
    gate_activation: str | None = None
    norm_before_gate: bool = True
    is_grouped: bool = False  # by the module's `group_size`
    takes_float32_weight: bool = False  # and still gives the dtype of x


def _formula(twin: Module, facts: NormFacts, x: torch.Tensor, gate: Any = None) -> torch.Tensor:
    factor = 1 if gate is None else ACTIVATIONS[str(facts.gate_activation)](gate)
    x = x if facts.norm_before_gate else x * factor
    x = x - x.mean(-1, keepdim=True) if facts.is_centred else x
    groups = x.unflatten(-1, (-1, twin.group_size if facts.is_grouped else x.shape[-1]))
    eps = getattr(twin, facts.eps_name)
    y = functional.rms_norm(groups, groups.shape[-1:], eps=eps).flatten(-2)
    weight, bias = _weight_and_bias(twin)
    y = y if weight is None else y * (weight + facts.weight_offset)
    y = y if bias is None else y + bias
    return y * factor if facts.norm_before_gate else y


def _weight_and_bias(module: Module) -> tuple[Any, Any]:
    return getattr(module, "weight", None), getattr(module, "bias", None)


def _first_that_fits(module: Module, candidates: list[NormFacts], inputs: int) -> NormFacts | None:
    weight, _ = _weight_and_bias(module)
    if any(parameter.ndim != 1 for parameter in module.parameters()):
        return None
    twin, width = twin_of(module), WIDTH_WITHOUT_WEIGHT if weight is None else len(weight)
    for shape in [(*TOKENS, width), (5, width), (*TOKENS, 2, width)]:
        arguments = [spread(*shape), 3 * normal(*shape)][:inputs]
        found = twin(*(x.clone() for x in arguments))
        candidates = [c for c in candidates if same(found, _formula(twin, c, *arguments))]
    halves, takes_float32 = [x.bfloat16() for x in arguments], False
    with contextlib.suppress(RuntimeError):  # it needs one dtype
        takes_float32 = twin(*halves).dtype == torch.bfloat16
    if not candidates or twin.bfloat16()(*halves).dtype != torch.bfloat16:
        return None
    return candidates[0]._replace(takes_float32_weight=takes_float32)


def _has_groups(module: Module) -> bool:
    return bool(vars(module).get("group_size"))


def _epsilon_name(module: Module) -> str | None:
    return next((name for name in EPSILON_NAMES if isinstance(vars(module).get(name), float)), None)


def _fits(norm: Any, x: Any, weight: Any, bias: Any) -> bool:
    if not has_dense_rows(x, FLOATS) or is_watched(*norm._modules.values()):
        return False
    if weight is None:
        return bias is None
    dtypes = (x.dtype, torch.float32) if norm._facts.takes_float32_weight else (x.dtype,)
    return (
        is_plain(weight) and weight.dtype in dtypes and (bias is None or bias.dtype == weight.dtype)
    )


class Norm(Replacement):
    _facts: NormFacts

    def _description(self) -> str:
        return "layernorm" if self._facts.is_centred else "rmsnorm"

    @classmethod
    def recognise(cls, module: Module, context: Context) -> NormFacts | None:
        if (name := _epsilon_name(module)) is None:
            return None
        options = itertools.product((False, True), (0.0, 1.0))
        candidates = [NormFacts(name, *each) for each in options]
        if _has_groups(module):
            candidates += [NormFacts(name, False, offset, is_grouped=True) for offset in (0.0, 1.0)]
        return _first_that_fits(module, candidates, inputs=1)

    @property
    def _eps(self) -> float:
        return getattr(self, self._facts.eps_name)

    @property
    def _group_size(self) -> int | None:
        return self.group_size if self._facts.is_grouped else None

    def _bare_rms_weight(self, dtype: torch.dtype) -> torch.Tensor | None:
        """The weight, if other kernels can take this norm in: no mean, bias, offset or groups."""
        weight, facts = self._parameters.get("weight"), self._facts
        if facts.is_centred or facts.weight_offset or facts.is_grouped:
            return None
        if self._parameters.get("bias") is not None:
            return None
        return weight if is_plain(weight) and weight.dtype == dtype else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight, bias = _weight_and_bias(self)
        if len(args) != 1 or kwargs or not _fits(self, args[0], weight, bias):
            return super().forward(*args, **kwargs)
        options: Any = dict(bias=bias, eps=self._eps, weight_offset=self._facts.weight_offset)
        if self._facts.is_centred:
            return rk.layernorm(args[0], weight, **options)
        return rk.rmsnorm(args[0], weight, group_size=self._group_size, **options)


class GatedNorm(Replacement):
    _facts: NormFacts

    def _description(self) -> str:
        return "gated_norm"

    @classmethod
    def recognise(cls, module: Module, context: Context) -> NormFacts | None:
        name = _epsilon_name(module)
        if name is None or "gate" not in inspect.signature(module.forward).parameters:
            return None
        options = itertools.product(
            ("silu", "sigmoid"), (True, False), (False, _has_groups(module))
        )
        candidates = [NormFacts(name, False, 0.0, *each) for each in options]
        return _first_that_fits(module, candidates, inputs=2)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight, bias = _weight_and_bias(self)
        if len(args) != 2 or kwargs or not _fits(self, args[0], weight, bias):
            return super().forward(*args, **kwargs)
        (x, gate), facts = args, self._facts
        if not has_dense_rows(gate, (x.dtype,)) or gate.shape != x.shape:
            return super().forward(x, gate)
        return rk.gated_norm(
            *(x, gate, weight, bias),
            eps=getattr(self, facts.eps_name),
            activation=str(facts.gate_activation),
            norm_before_gate=facts.norm_before_gate,
            group_size=self.group_size if facts.is_grouped else None,
        )
