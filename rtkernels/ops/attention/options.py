"""The arguments that `attention` and `paged_attention` share, and their checks."""

import dataclasses
import math
from typing import NamedTuple, TypeAlias

from rtkernels.ops.attention.hooks import Hook, check_hook
from rtkernels.ops.attention.operands import Operand, check_operand, four_bit_element, is_by_channel
from rtkernels.ops.common.formats import FP8_TENSOR, Format, Quantized
from rtkernels.ops.quant import Request
from rtkernels.runtime import ALL_FLOATS, FLOATS, HALVES, INDICES, DType, Spec
from rtkernels.runtime.spec import one_of

MAX_HEAD_DIM = 512
MAX_KV_HEADS = 65535
MAX_COMPRESS_RATIO = 1024
MAX_LENGTH = 2**29  # as in attention/problem.cuh
MASK_DTYPES = (DType.bool, DType.uint8, *FLOATS)

Results: TypeAlias = Spec | tuple[Spec, ...]
"""The result, or with `quant` its codes and its scale; then any log-sum-exp."""


class Quantizing(NamedTuple):
    """The `quant` and `quant_scale` of a call."""

    format: Format | None = None
    scale: Spec | float | None = None

    def check(
        self, shape: tuple[int, ...], dtype: DType, out: Spec | Quantized | None
    ) -> list[Spec]:
        """Gives the result, or its codes and its scale."""
        if self.format is None:
            if self.scale is not None:
                raise ValueError("quant_scale is given, but quant is None")
            if isinstance(out, Quantized):
                raise TypeError("out is a Quantized, but quant is None")
            return [Spec.result(shape, dtype, out)]
        if self.format != FP8_TENSOR or self.scale is None:
            raise ValueError(
                f"quant is {self.format} and quant_scale is {self.scale}; expected rk.FP8_TENSOR"
                " with a scale"
            )
        if isinstance(self.scale, Spec):
            self.scale.require(FLOATS, (1,) if self.scale.ndim else ())
        return list(Request(shape, self.format, self.scale).check(out, "quant_scale")[:2])


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The first fields of both declarations."""

    q: Operand
    causal: bool | Spec
    scale: float | None
    window: tuple[Spec | int | None, Spec | int | None] | None
    softcap: float | None
    sinks: Spec | None
    alibi_slopes: Spec | None
    mask: Spec | None
    mask_new_keys: bool
    score_hook: Hook | None
    mask_hook: Hook | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    batch_invariant: bool
    return_lse: bool
    out_dtype: DType | None
    out: Spec | Quantized | None
    cu_seqlens_q: Spec | None
    rope_inv_freq: Spec | None
    rope_interleaved: bool

    def check_queries(self) -> Spec:
        q = check_operand(self.q, "q")
        batch = ["batch"] if q.ndim == 4 and self.cu_seqlens_q is None else []
        return q.require(HALVES if q is self.q else None, (*batch, "tokens", "heads", "head_dim"))

    def check_options(
        self, k: Spec, v: Spec, kv_heads: int, batch: int, *, given: Operand, quant: Quantizing
    ) -> Results:
        """Check all but the shapes of the keys and their index arrays, and give the results.

        `k` stands in for the keys as they were `given`.
        """
        *_, tokens, heads, _ = self.q.shape
        if not 0 < kv_heads <= MAX_KV_HEADS or heads % kv_heads:
            raise ValueError(
                f"{k.name} has {kv_heads} heads; expected a divisor of q's {heads},"
                f" at most {MAX_KV_HEADS}"
            )
        _check_head_dim(k)
        _check_head_dim(v.require(k.dtype))
        if tokens * (heads // kv_heads) > MAX_LENGTH:
            limit = MAX_LENGTH // (heads // kv_heads)
            raise ValueError(f"q has {tokens} tokens; with these heads the limit is {limit}")
        self._check_numbers()
        self._check_mask()
        self._check_rope(k, given)
        for per_head in filter(None, (self.sinks, self.alibi_slopes)):
            per_head.require(ALL_FLOATS, (heads,))
        if isinstance(self.causal, Spec):
            self.causal.require((DType.bool, *INDICES), (batch,))
        check_hook(self.score_hook, "score_hook")
        check_hook(self.mask_hook, "mask_hook")
        self._check_dtypes(k, given)
        results = quant.check((*self.q.shape[:-1], v.shape[-1]), self.result_dtype, self.out)
        if self.return_lse:
            results.append(Spec(self.q.shape[:-1], "float32"))
        return tuple(results) if len(results) > 1 else results[0]

    @property
    def result_dtype(self) -> DType:
        """Before any quantizing."""
        return self.out_dtype or (self.q.dtype if isinstance(self.q, Spec) else DType.bfloat16)

    def _check_dtypes(self, k: Spec, given: Operand) -> None:
        is_quantized = not isinstance(given, Spec)
        if isinstance(self.q, Spec):
            accepted: tuple[DType, ...] = (self.q.dtype,)
            k.require(None if is_quantized else self.q.dtype)
        elif element := four_bit_element(given):
            raise TypeError(
                f"q is Quantized; with {element} codes in {k.name}, expected 16-bit floats"
            )
        elif is_quantized:
            accepted = HALVES
        else:
            raise TypeError(f"q is Quantized, but {k.name} is not; expected q, k and v to be")
        if (dtype := self.result_dtype) not in accepted:
            raise TypeError(f"out_dtype is {dtype}; with this q, expected {one_of(accepted)}")

    def _check_numbers(self) -> None:
        if self.scale is not None and not 0 <= self.scale < math.inf:
            raise ValueError(f"scale is {self.scale}; expected a finite number, not negative")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"softcap is {self.softcap}; expected a positive number or None")
        for side in self.window or ():
            if isinstance(side, Spec):
                side.require(INDICES, (1,) if side.ndim else ())
            elif side is not None and side < 0:
                raise ValueError(f"window is {self.window}; each side is None or not negative")
        for name, hint in ("max_seqlen_q", self.max_seqlen_q), ("max_seqlen_k", self.max_seqlen_k):
            if hint is not None and hint < 0:
                raise ValueError(f"{name} is {hint}; expected a number that is not negative")

    def _check_rope(self, k: Spec, given: Operand) -> None:
        if self.rope_inv_freq is None:
            if self.rope_interleaved:
                raise ValueError("rope_interleaved is True, but there is no rope_inv_freq")
        elif four_bit_element(given) or is_by_channel(given):
            raise ValueError(
                f"{k.name} has 4-bit codes, zeros or scales per channel; with rope_inv_freq,"
                " expected none of these"
            )
        elif k.shape[-1] % 2:
            raise ValueError(f"{k.name} has heads of {k.shape[-1]}; rope_inv_freq turns pairs")
        else:
            self.rope_inv_freq.require((DType.float32, DType.float64), (k.shape[-1] // 2,))

    def _check_mask(self) -> None:
        if self.mask is None:
            if self.mask_new_keys:
                raise ValueError("mask_new_keys is True, but there is no mask")
            return
        self.mask.require(MASK_DTYPES, (..., "columns"))
        *batch, tokens, heads, _ = self.q.shape
        full = (*batch, heads, tokens)
        axes = zip(self.mask.shape[-2::-1], full[::-1], strict=False)
        if self.mask.ndim > len(full) + 1 or any(got != size and got != 1 for got, size in axes):
            raise ValueError(
                f"mask has shape {list(self.mask.shape)}; expected one that broadcasts to"
                f" [{', '.join(map(str, full))}, columns]"
            )


def _check_head_dim(array: Spec) -> None:
    size = array.shape[-1]
    if not 0 < size <= MAX_HEAD_DIM:
        raise ValueError(f"{array.name} has heads of {size}; expected 1 to {MAX_HEAD_DIM}")


def count_requests(offsets: Spec) -> int:
    """Check an array like `cu_seqlens_q`, which has one entry more than there are requests."""
    if offsets.require(INDICES, ("batch + 1",)).shape[0] < 1:
        raise ValueError(f"{offsets.name} is empty; expected batch + 1 entries")
    return offsets.shape[0] - 1
