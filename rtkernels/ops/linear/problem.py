"""A product in the one form that all its kernels take (linear/problem.cuh)."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Protocol

from rtkernels.ops.activation import Activation
from rtkernels.runtime import Device, DType, Launch, Spec


@dataclasses.dataclass(frozen=True)
class Operand:
    """x or the weight. `values` is `[batch, rows, depth]`."""

    values: Spec

    @property
    def bits(self) -> int:
        return 8 * self.values.dtype.itemsize

    @property
    def alignment(self) -> int:
        """The most bytes, up to 16, that divide both the address and the length of every row."""
        row_bytes = self.values.shape[-1] * self.values.dtype.itemsize
        return math.gcd(self.values.row_alignment, row_bytes)

    def params(self) -> dict[str, object]:
        return {"values": self.values}


@dataclasses.dataclass(frozen=True)
class Problem:
    """`out[batch, token] = epilogue(x[batch, token] @ weight[batch].T)`.

    The weight's rows are features. There is one per output, or two if the product is gated.
    """

    x: Operand
    weight: Operand
    out: Spec
    bias: Spec | None = None  # [batch, features]
    activation: Activation | None = None
    gated: bool = False
    batch_invariant: bool = False

    @property
    def batches(self) -> int:
        return self.out.shape[0]

    @property
    def tokens(self) -> int:
        return self.out.shape[1]

    @property
    def outputs(self) -> int:
        return self.out.shape[2]

    @property
    def features(self) -> int:
        return self.weight.values.shape[1]

    @property
    def depth(self) -> int:
        return self.x.values.shape[2]

    @property
    def mma_dtype(self) -> DType:
        return self.x.values.dtype

    def constants(self) -> dict[str, Any]:
        return dict(
            T=self.mma_dtype,
            Out=self.out.dtype,
            Bias=(self.bias or self.out).dtype,
            HAS_BIAS=self.bias is not None,
            HAS_ACTIVATION=self.activation is not None,
            ACTIVATION=self.activation or Activation.silu,
            GATED=self.gated,
        )

    def params(self) -> dict[str, object]:
        return dict(
            x=self.x.params(),
            weight=self.weight.params(),
            bias=self.bias,
            out=self.out,
            tokens=self.tokens,
            outputs=self.outputs,
            depth=self.depth,
        )


class Config(Protocol):
    """One way to compute a problem: a frozen dataclass of plain values."""

    def launches(self, problem: Problem, device: Device) -> Iterator[Launch]: ...
