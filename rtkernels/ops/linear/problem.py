"""A product in the one form that all its kernels take (linear/problem.cuh).

`tokens`, `features` and `depth` are a GEMM's M, N and K.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from rtkernels.ops.activation import Activation
from rtkernels.ops.common.formats import Element
from rtkernels.ops.common.quantized_argument import global_scale_dtype, zero_dtype
from rtkernels.ops.quant import list_params
from rtkernels.runtime import Device, DType, Launch, Spec

MAX_INT32_DEPTH = 2**17 - 1  # so many products of int8 codes fit an int32


@dataclasses.dataclass(frozen=True)
class Operand:
    """x or the weight.

    Attributes:
        values: `[batch, rows, depth]`; narrow codes are packed along the last axis.
        element: The type of the codes, or None if the operand is not quantized.
        scales: `[batch, blocks of rows, groups, 1]`, with any strides. So are `zeros`.
        global_scale: A number, or `[batch, rows, 1]`. Any operand may have one per row.
        group: How many elements along the depth share a scale; 0 is all of them.
        is_prepared: Whether the codes are in the order of linear/prepare_weight.cu, or those of x
            in that of linear/sm90/recoding.cuh.
        lines: The slopes and offsets of linear/wint2.cuh, each `[batch, rows, 1]`.
        escapes: The list of a lossless weight, whose `scales` are its rows' headers.
    """

    values: Spec
    element: Element | None = None
    scales: Spec | None = None
    scale_dtype: DType = DType.float32
    zeros: Spec | None = None
    global_scale: Spec | float = 1.0
    group: int = 0
    block_rows: int = 1
    is_prepared: bool = False
    lines: tuple[Spec, Spec] | None = None
    escapes: Spec | None = None

    @property
    def bits(self) -> int:
        return self.element.bits if self.element else 16

    @property
    def is_exact(self) -> bool:
        """Whether the tensor cores get plain 16-bit values, with nothing left to scale."""
        return self.element in (None, Element.e4m7)

    @property
    def plain_bits(self) -> int:
        """Tiles go by these, so that a lossless weight is summed in the plain weight's order."""
        return 16 if self.is_exact else self.bits

    @property
    def row_bytes(self) -> int:
        return self.values.shape[-1] * self.values.dtype.itemsize

    @property
    def alignment(self) -> int:
        """The most bytes, up to 16, that divide both the address and the length of every row."""
        return math.gcd(self.values.row_alignment, self.row_bytes)

    @property
    def is_nvfp4(self) -> bool:
        form = self.element, self.group, self.scale_dtype
        return form == (Element.e2m1, 16, DType.float8_e4m3fn)

    @property
    def has_global_per_row(self) -> bool:
        return isinstance(self.global_scale, Spec) and self.global_scale.strides[1] != 0

    def params(self) -> dict[str, object]:
        is_array = isinstance(self.global_scale, Spec)
        return dict(
            values=self.values,
            scales=self.scales,
            zeros=self.zeros,
            global_scales=self.global_scale if is_array else None,
            global_number=1.0 if is_array else self.global_scale,
        )


class Layer(NamedTuple):
    """Which of a stack's layers to take. The weight's batch runs through all their matrices."""

    number: Spec | int = 0
    last: int = 0
    matrices: int = 1  # of each layer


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
    up_first: bool = False
    constant_weight: bool = False
    accumulates: bool = False  # `+=` in place of `=`
    norm_weight: Spec | None = None  # [depth], for an RMS norm of x (linear/norm.cuh)
    norm_eps: float = 0.0
    normalizes_ahead: bool = False  # as linear/norm_ahead.cuh does, in place of that
    overflow: Spec | None = None  # float32, laid out as `out`: the results that float16 cannot hold
    gate_limit: float | None = None
    layer: Layer | None = None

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
        return self.x.row_bytes * 8 // self.x.bits

    @property
    def needs_one_kernel(self) -> bool:
        """For any number of tokens. Only with 16-bit weights do all kernels give the same bits."""
        return self.batch_invariant and not self.weight.is_exact

    @property
    def mma_dtype(self) -> DType:
        """The 16-bit type that codes are decoded to. Either holds every code exactly."""
        return DType.float16 if self.x.element else self.x.values.dtype

    def constants(self) -> dict[str, Any]:
        return dict(
            T=self.mma_dtype,
            XCode=self.x.element or self.mma_dtype,
            XScale=self.x.scale_dtype,
            XZero=zero_dtype(self.x.zeros),
            XGlobal=global_scale_dtype(self.x.global_scale),
            X_HAS_GLOBAL_PER_ROW=self.x.has_global_per_row,
            X_GROUP=self.x.group,
            X_HAS_ZEROS=self.x.zeros is not None,
            WeightCode=self.weight.element or self.mma_dtype,
            WeightScale=self.weight.scale_dtype,
            WeightZero=zero_dtype(self.weight.zeros),
            WeightGlobal=global_scale_dtype(self.weight.global_scale),
            WEIGHT_HAS_GLOBAL_PER_ROW=self.weight.has_global_per_row,
            WEIGHT_GROUP=self.weight.group,
            WEIGHT_BLOCK_ROWS=self.weight.block_rows,
            WEIGHT_HAS_ZEROS=self.weight.zeros is not None,
            WEIGHT_IS_PREPARED=self.weight.is_prepared,
            WEIGHT_IS_WINT2=self.weight.lines is not None,
            Out=self.out.dtype,
            Bias=(self.bias or self.out).dtype,
            HAS_BIAS=self.bias is not None,
            HAS_ACTIVATION=self.activation is not None,
            ACTIVATION=self.activation or Activation.silu,
            GATED=self.gated,
            HAS_GATE_LIMIT=self.gate_limit is not None,
            HAS_LAYER=self.layer is not None,
            UP_FIRST=self.up_first,
            ACCUMULATES=self.accumulates,
            NORMALIZES=self.norm_weight is not None and not self.normalizes_ahead,
            KEEPS_OVERFLOW=self.overflow is not None,
        )

    def params(self) -> dict[str, object]:
        slopes, offsets = self.weight.lines or (None, None)
        return dict(
            x=self.x.params(),
            weight=self.weight.params(),
            bias=self.bias,
            out=self.out,
            tokens=self.tokens,
            outputs=self.outputs,
            depth=self.depth,
            slopes=slopes,
            offsets=offsets,
            norm_weight=self.norm_weight,
            norm_eps=self.norm_eps,
            gate_limit=self.gate_limit or 0.0,
            overflow=self.overflow,
            escapes=list_params(self.weight.escapes),
            layer=self.layer_params(),
        )

    def layer_params(self) -> dict[str, object]:
        return (self.layer or Layer())._asdict()


class Config(Protocol):
    """One way to compute a problem: a frozen dataclass of plain values."""

    def launches(self, problem: Problem, device: Device) -> Iterator[Launch]: ...
