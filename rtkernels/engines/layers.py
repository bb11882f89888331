"""A decoder's layers over an engine's own weights, with the fusions that span them.

The residual stream is updated in place. A layer's `addend` is an earlier result that has yet to be
added to it, which the norm's kernel does.
"""

import dataclasses
from typing import Any, TypeAlias

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.engines.rehearsal import Rehearsal

HALVES = (torch.float16, torch.bfloat16)
GREEDY: dict[str, Any] = dict(temperature=0.0, seed=0, offset=0)  # for `rk.sample`
Operand: TypeAlias = Tensor | rk.Quantized
KvCache: TypeAlias = tuple[Operand, Operand]


def plain(parameter: Tensor | None) -> Any:
    """The same memory as a plain tensor. The engines' subclasses slow every attribute down."""
    return None if parameter is None else parameter.detach().as_subclass(Tensor)


@dataclasses.dataclass(eq=False)
class Norm:
    weight: Tensor | None
    eps: float
    weight_offset: float = 0.0

    def __call__(self, x: Tensor, addend: Tensor | None = None, **options: Any) -> Any:
        options.update(eps=self.eps, weight_offset=self.weight_offset)
        if addend is None:
            return rk.rmsnorm(x, self.weight, **options)
        return rk.add_rmsnorm(addend, x, self.weight, **options)[0]


@dataclasses.dataclass(eq=False)
class Linear:
    """With `input_format`, the product takes its input as codes, by `input_scale` if given."""

    weight: Operand
    dtype: torch.dtype
    bias: Tensor | None = None
    input_format: rk.Format | None = None
    input_scale: Tensor | None = None
    input_limit: Tensor | None = None

    def __post_init__(self) -> None:
        self.out_features: int = self.weight.shape[0]
        self.in_features: int = self.weight.shape[1]

    def __call__(
        self, x: Tensor, norm: Norm | None = None, addend: Tensor | None = None, **options: Any
    ) -> Tensor:
        """The product of `norm(x + addend)`. The options are those of `rk.linear`."""
        return rk.linear(**self.arguments(x, norm, addend) | options)

    def arguments(self, x: Tensor, norm: Norm | None, addend: Tensor | None) -> dict[str, Any]:
        """Those of that product. What it cannot do itself is done here."""
        operand: Operand = x
        options: dict[str, Any] = dict(bias=self.bias, out_dtype=self.dtype, constant_weight=True)
        if norm is None:
            operand = self._encoded(x)
        elif self.input_format and self.input_limit is None:
            operand = norm(x, addend, quant=self.input_format, quant_scale=self.input_scale)
        elif self.input_format or addend is not None or norm.weight is None or norm.weight_offset:
            operand = self._encoded(norm(x, addend))
        else:
            options.update(norm_weight=norm.weight, norm_eps=norm.eps)
        return dict(options, x=operand, weight=self.weight)

    def rehearse(self, plan: Rehearsal, most: int, dtype: torch.dtype, bias: Tensor | None) -> None:
        """For inputs of `dtype`, with the bias and without: an engine may add it later."""

        def run(tokens: int) -> None:
            for added in {None, bias}:
                self(plan.empty(tokens, self.in_features, dtype=dtype), bias=added)

        plan.add_by_tokens(run, most, self, bias)

    def _encoded(self, x: Tensor) -> Operand:
        if self.input_format is None:
            return x
        return rk.quantize(x, self.input_format, scale=self.input_scale, max_abs=self.input_limit)


@dataclasses.dataclass(eq=False)
class GatedMlp:
    gate_up: Linear
    activation: str
    down: Linear

    def __call__(
        self, x: Tensor, norm: Norm | None = None, addend: Tensor | None = None, **options: Any
    ) -> Tensor:
        """The options go to the second product."""
        inner = self.gate_up(x, norm, addend, activation=self.activation, gated=True)
        return self.down(inner, **options)


@dataclasses.dataclass(eq=False)
class Rotation:
    """From a projection's heads to the queries, with the keys and values written to the cache.

    `rope` holds the options of `rk.qk_norm_rope` that give the angles.
    """

    rope: dict[str, Any]
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    def __post_init__(self) -> None:
        self._options = dict(self.rope)
        if self.q_norm and self.k_norm:
            weights = dict(q_weight=self.q_norm.weight, k_weight=self.k_norm.weight)
            self._options.update(
                weights, eps=self.q_norm.eps, weight_offset=self.q_norm.weight_offset
            )

    def __call__(self, qkv: Any, positions: Tensor, cache: KvCache, slots: Tensor) -> Tensor:
        """`qkv` is one tensor or three."""
        return rk.qk_norm_rope(qkv, positions, *cache, slots, **self._options)[0]

    def of_product(
        self, product: dict[str, Any], positions: Tensor, cache: KvCache, slots: Tensor
    ) -> Tensor:
        """The same from the projection's `arguments`, in one kernel where there are few tokens."""
        written = dict(k_cache=cache[0], v_cache=cache[1], slots=slots)
        return rk.project_qkv(positions=positions, **product, **written, **self._options)[0]


@dataclasses.dataclass(eq=False)
class Experts:
    """`options` are those of `rk.fused_moe`."""

    gate_up: Operand
    down: Operand
    options: dict[str, Any]

    def __call__(self, x: Tensor, weights: Tensor, expert_ids: Tensor) -> Tensor:
        return rk.fused_moe(x, self.gate_up, self.down, weights, expert_ids, **self.options)


def scaled_cache(codes: Tensor, scale: Tensor, element: str | None) -> Operand:
    """A cache as attention takes it: with `element`, FP8 codes and their one scale."""
    return codes if element is None else rk.Quantized(codes, scale, rk.Format(element, -1))
