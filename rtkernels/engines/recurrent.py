"""The convolution and recurrence of Qwen3-Next's linear attention, on an engine's states."""

import dataclasses
from typing import Any

from torch import Tensor

import rtkernels as rk


@dataclasses.dataclass(eq=False)
class DeltaRule:
    """One call of each op serves any mix of prompts and decodes. `requests` are their options.

    Attributes:
        taps: `[channels, width]`.
        key_heads: Of this rank.
    """

    taps: Tensor
    bias: Tensor | None
    activation: str
    a_log: Tensor
    dt_bias: Tensor
    key_heads: int
    key_dim: int

    def convolve(self, qkv: Tensor, states: Tensor, slots: Tensor, **requests: Any) -> Tensor:
        activation = "silu" if self.activation == "swish" else self.activation
        return rk.causal_conv1d(
            qkv, self.taps, states, slots, bias=self.bias, activation=activation, **requests
        )[0]

    def recur(
        self, qkv: Tensor, a: Tensor, b: Tensor, states: Tensor, slots: Tensor, **requests: Any
    ) -> Tensor:
        q, k, v = qkv.tensor_split([n * self.key_heads * self.key_dim for n in (1, 2)], dim=1)
        return rk.gated_delta_rule(
            q.unflatten(1, (-1, self.key_dim)),
            k.unflatten(1, (-1, self.key_dim)),
            v.unflatten(1, (len(self.a_log), -1)),
            a,
            b,
            states,
            slots,
            a_log=self.a_log,
            dt_bias=self.dt_bias,
            normalize_qk=True,
            layout="VK",
            **requests,
        )[0]
