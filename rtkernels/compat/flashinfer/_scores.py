"""FlashInfer's options of attention as those of the public ops, and its forms of the results."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer._tensors import FP8_ELEMENTS, constant, frequencies, multiply

POS_ENCODING_MODES = ("NONE", "ROPE_LLAMA", "ALIBI")

# Unlike `alibi_slopes`, the distance has a sign and counts from the request's first query. Under a
# soft cap, FlashInfer scales the sum a second time.
_ALIBI = "score + slopes(head) * (key - (token - starts(request)))"
ALIBI = f"return {_ALIBI};"
CAPPED_ALIBI = f"return cap * tanhf(({_ALIBI}) * factor);"

PACKED_MASK = """
    const uint64_t row = uint64_t(token - starts(request)) * lengths(request);
    const uint32_t byte = mask_starts(request) + row / 8, bit = row % 8 + key;
    return mask(byte + bit / 8) >> bit % 8 & 1;
"""


@dataclasses.dataclass(frozen=True)
class Scores:
    """The options that a call, or a wrapper's `plan`, gives for attention's scores."""

    pos_encoding_mode: str = "NONE"
    window_left: int = -1
    logits_soft_cap: float | None = None
    sm_scale: float | None = None
    rope_scale: float | None = None
    rope_theta: float | None = None
    causal: bool = False

    def __post_init__(self) -> None:
        if self.pos_encoding_mode not in POS_ENCODING_MODES:
            raise KeyError(
                f"pos_encoding_mode is {self.pos_encoding_mode!r};"
                f" expected one of {', '.join(POS_ENCODING_MODES)}"
            )

    def options(
        self, q: Tensor, *factors: float | None, starts: Tensor | None = None
    ) -> dict[str, Any]:
        """For a `q` whose requests begin at `starts`. The `factors` multiply the scale."""
        scale = q.shape[-1] ** -0.5 if self.sm_scale is None else self.sm_scale
        scale *= math.prod(float(factor) for factor in factors if factor is not None)
        cap = self.logits_soft_cap if (self.logits_soft_cap or 0) > 0 else None
        window = (self.window_left, None) if self.window_left >= 0 else None
        options: dict[str, Any] = dict(causal=self.causal, scale=scale, softcap=cap, window=window)
        if self.pos_encoding_mode == "ROPE_LLAMA":
            rope = self.rope_theta or 1e4, self.rope_scale or 1.0
            options.update(rope_inv_freq=frequencies(q.shape[-1], *rope, q.device))
        elif self.pos_encoding_mode == "ALIBI":
            starts = zero(q.device) if starts is None else starts
            arrays = dict(slopes=_alibi_slopes(q.shape[-2], q.device), starts=starts)
            if cap is None:
                options.update(score_hook=rk.Hook(ALIBI, **arrays))
            else:
                hook = rk.Hook(CAPPED_ALIBI, **arrays, cap=cap, factor=scale / cap)
                options.update(score_hook=hook, softcap=None)
        return options


def zero(device: torch.device) -> Tensor:
    """For a hook, which clamps its indices: 0 for every request."""
    return constant((0,), torch.int32, device)


@functools.cache
def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for a power of two of heads; further heads fall between its terms."""
    whole = 1 << heads.bit_length() - 1
    steps = [head + 1 if head < whole else head - whole + 0.5 for head in range(heads)]
    return constant(tuple(2 ** (-8 * step / whole) for step in steps), torch.float32, device)


def packed_mask(
    mask: Tensor, mask_starts: Tensor, starts: Tensor, lengths: Tensor
) -> dict[str, Any]:
    """Options for each request's `[queries, keys]` bits, which take the place of `causal`."""
    arrays = dict(mask=mask, mask_starts=mask_starts, starts=starts, lengths=lengths)
    return dict(mask_hook=rk.Hook(PACKED_MASK, **arrays), causal=False)


def attend(
    function: Callable[..., Any],
    q: Any,
    *arrays: Any,
    v_scale: float | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Call an attention op, for a result in `dtype` and a log-sum-exp in base 2."""
    q_dtype = (q.values if isinstance(q, rk.Quantized) else q).dtype
    dtype = (dtype or q_dtype) if out is None else out.dtype
    if q_dtype in FP8_ELEMENTS and dtype in (torch.float16, torch.bfloat16):
        options.update(out_dtype=dtype)
    is_direct = dtype == options.get("out_dtype", q_dtype) and dtype not in FP8_ELEMENTS
    needs_lse = return_lse or lse is not None
    result = function(q, *arrays, out=out if is_direct else None, return_lse=needs_lse, **options)
    if needs_lse:
        result, natural_lse = result
        lse = multiply(natural_lse, math.log2(math.e), out=lse)
    if v_scale is not None and v_scale != 1:
        multiply(result, float(v_scale), out=result)
    if not is_direct:
        result = result.to(dtype) if out is None else out.copy_(result)
    return (result, lse) if return_lse else result
