"""A layer of experts: `rk.fused_moe` where that fits, and otherwise its steps one by one."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import with_scales
from rtkernels.compat.flashinfer._layouts import fastest, in_order, rows_in_order, unshuffled

SWIGLU_DEFAULTS = 1.0, 0.0, math.inf
FP8_EXPERT = rk.Format("e4m3", (-1, -1))


@dataclasses.dataclass(frozen=True)
class Experts:
    """The experts on this device.

    Attributes:
        up_gate: `[experts, 2 * inner, hidden]`, up before gate; a tensor or a `Quantized`.
        is_gated: If not, `up_gate` has only the rows of up.
        swiglu: Alpha, beta and limit, each None or one per expert.
        is_interleaved: The rows of `up_gate` and its bias instead alternate between up and gate.
        shuffle_block: After that, both weights' rows are shuffled in blocks of so many, or 0.
        input_quant: What each product's input is quantized to, unless it is already.
        inner_factors: What the rows between the products are multiplied by, to become FP8 codes.
    """

    up_gate: Any
    down: Any
    first_id: int
    up_gate_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: str = "silu"
    is_gated: bool = True
    swiglu: tuple[Tensor | None, ...] = (None, None, None)
    is_interleaved: bool = False
    shuffle_block: int = 0
    input_quant: rk.Format | None = None
    inner_factors: Tensor | None = None

    @property
    def has_swiglu(self) -> bool:
        return self.is_gated and any(constant is not None for constant in self.swiglu)

    def arranged(self) -> "Experts":
        """With weights that are in order and prepared, where there is room for the copies."""
        first, second = (self.shuffle_block, self.is_interleaved), (self.shuffle_block, False)
        if not any(first):
            return dataclasses.replace(self, up_gate=fastest(self.up_gate), down=fastest(self.down))
        up_gate = in_order(self.up_gate, *first)
        down = up_gate and in_order(self.down, *second)
        if down is None:
            return self
        up_gate_bias, down_bias = (
            None if bias is None else rows_in_order(bias, *order)
            for bias, order in [(self.up_gate_bias, first), (self.down_bias, second)]
        )
        parts: Any = dict(
            up_gate=up_gate, down=down, up_gate_bias=up_gate_bias, down_bias=down_bias
        )
        return dataclasses.replace(self, **parts, is_interleaved=False, shuffle_block=0)

    def run(self, x: Any, weights: Tensor | None, ids: Tensor, out: Tensor) -> Tensor:
        has_own_steps = self.has_swiglu or self.inner_factors is not None
        if not (has_own_steps or self.is_interleaved or self.shuffle_block):
            return rk.fused_moe(
                x,
                self.up_gate,
                self.down,
                weights,
                ids,
                activation=self.activation,
                input_quant=self.input_quant,
                expert_offset=self.first_id,
                gate_up_bias=self.up_gate_bias,
                down_bias=self.down_bias,
                gated=self.is_gated,
                up_first=self.is_gated,
                out=out,
            )
        y, rows = self.by_choice(x, ids, out.dtype)
        return rk.moe_combine(y, weights, rows, out=out)

    def by_choice(self, x: Any, ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A row for each choice of an expert here, and each choice's row or -1."""
        order = rk.moe_sort(ids, num_experts=self.down.shape[0], expert_offset=self.first_id)
        x = _gather(self._quantized(x), order.tokens)
        both = self._product(x, self.up_gate, self.up_gate_bias, order.offsets, dtype)
        inner = self._activate(both, order.block_experts)
        if self.inner_factors is not None:
            inner = scaled_to_fp8(inner, self.inner_factors)
        y = self._product(self._quantized(inner), self.down, self.down_bias, order.offsets, dtype)
        return y, order.rows

    def _quantized(self, x: Any) -> Any:
        if self.input_quant is None or isinstance(x, rk.Quantized):
            return x
        return rk.quantize(x, self.input_quant)

    def _product(
        self, x: Any, weights: Any, bias: Tensor | None, offsets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        y = rk.grouped_linear(x, weights, offsets, bias=bias, out_dtype=dtype)
        return unshuffled(y, self.shuffle_block) if self.shuffle_block else y

    def _activate(self, both: Tensor, row_experts: Tensor) -> Tensor:
        if not self.is_gated:
            return rk.activation(both, activation=self.activation)
        halves = (
            both.unflatten(1, (-1, 2)).mT if self.is_interleaved else both.unflatten(1, (2, -1))
        )
        gate_up = halves.flip(1).flatten(1)
        if not self.has_swiglu:
            return rk.gated_activation(gate_up, activation=self.activation)
        alpha, beta, limit = (
            default if given is None else rk.gather_rows(given[:, None], row_experts)[:, 0]
            for given, default in zip(self.swiglu, SWIGLU_DEFAULTS, strict=True)
        )
        return rk.gated_activation(
            gate_up, activation="clamped_swiglu", swiglu=(alpha, beta, limit)
        )


def scaled_to_fp8(x: Tensor, factors: Tensor) -> Any:
    """`x * factors`, one for each column, as e4m3 codes with a scale of 1."""
    return with_scales(rk.quantize(x, rk.FP8_TENSOR, scale=1.0, smoothing=factors.flatten()).values)


def _gather(x: Any, tokens: Tensor) -> Any:
    if not isinstance(x, rk.Quantized):
        return rk.gather_rows(x, tokens)
    scales = x.scales if x.scales.ndim == 0 else rk.gather_rows(x.scales.contiguous(), tokens)
    return rk.Quantized(rk.gather_rows(x.values, tokens), scales, x.format)
