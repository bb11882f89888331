"""FlashInfer's options of attention as those of the public ops, and its forms of the results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._kept import kept
from rtkernels.compat._tensors import FP8_FORMATS, filled, multiply, to_fp8
from rtkernels.compat.flashinfer.rope import frequencies

POS_ENCODING_MODES = ("NONE", "ROPE_LLAMA", "ALIBI")
LOG2_E = math.log2(math.e)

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


class Scores:
    """The options that a call, or a wrapper's `plan`, gives for attention's scores."""

    def __init__(
        self,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        causal: bool = False,
    ) -> None:
        if pos_encoding_mode not in POS_ENCODING_MODES:
            raise KeyError(
                f"pos_encoding_mode is {pos_encoding_mode!r};"
                f" expected one of {', '.join(POS_ENCODING_MODES)}"
            )
        self.encoding, self.rope = pos_encoding_mode, (rope_theta or 1e4, rope_scale or 1.0)
        self.window_left, self.scale, self.causal = window_left, sm_scale, causal
        self.cap = logits_soft_cap if logits_soft_cap and logits_soft_cap > 0 else None

    def options(
        self, q: Tensor, *factors: float | None, starts: Tensor | None = None
    ) -> dict[str, Any]:
        """For a `q` whose requests begin at `starts`. The `factors` multiply the scale."""
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        for factor in factors:
            if factor is not None:
                scale *= float(factor)
        cap, window = self.cap, left_window(self.window_left)
        options: dict[str, Any] = dict(causal=self.causal, scale=scale, softcap=cap, window=window)
        if self.encoding == "ROPE_LLAMA":
            options.update(rope_inv_freq=frequencies(q.shape[-1], *self.rope, q.device))
        elif self.encoding == "ALIBI":
            starts = zero(q.device) if starts is None else starts
            arrays = dict(slopes=alibi_slopes(q.shape[-2], q.device), starts=starts)
            if cap is None:
                options.update(score_hook=rk.Hook(ALIBI, **arrays))
            else:
                hook = rk.Hook(CAPPED_ALIBI, **arrays, cap=float(cap), factor=scale / cap)
                options.update(score_hook=hook, softcap=None)
        return options


def left_window(window_left: int) -> tuple[int, None] | None:
    return (window_left, None) if window_left >= 0 else None


def zero(device: torch.device) -> Tensor:
    """For a hook, which clamps its indices: 0 for every request."""
    return filled(0, torch.int32, device)


@kept
def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for a power of two of heads; further heads fall between its terms."""
    whole = 1
    while 2 * whole <= heads:
        whole *= 2
    head = torch.arange(heads, dtype=torch.float64, device=device)
    return (2 ** (-8 / whole * torch.where(head < whole, head + 1, head - whole + 0.5))).float()


def packed_mask(
    mask: Tensor, mask_starts: Tensor, starts: Tensor, lengths: Tensor
) -> dict[str, Any]:
    """Options for each request's `[queries, keys]` bits, which take the place of `causal`."""
    arrays = dict(mask=mask, mask_starts=mask_starts, starts=starts, lengths=lengths)
    return dict(mask_hook=rk.Hook(PACKED_MASK, **arrays), causal=False)


def attend(
    function: Callable[..., Any],
    operands: Sequence[Any],
    options: dict[str, Any],
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    v_scale: Tensor | float | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Call an attention op, for a result in `dtype` and a log-sum-exp in base 2."""
    q = operands[0]
    is_fp8 = not isinstance(q, Tensor)
    own_dtype = (q.values if is_fp8 else q).dtype
    dtype = (dtype or own_dtype) if out is None else out.dtype
    if is_fp8:
        own_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
        options["out_dtype"] = own_dtype
    is_direct, needs_lse = dtype == own_dtype, return_lse or lse is not None
    result = function(*operands, out=out if is_direct else None, return_lse=needs_lse, **options)
    if needs_lse:
        result, natural_lse = result
        lse = multiply(natural_lse, LOG2_E, out=lse)
    if isinstance(v_scale, Tensor) or (v_scale is not None and v_scale != 1):
        multiply(result, v_scale, out=result)
    if not is_direct:
        out = torch.empty_like(result, dtype=dtype) if out is None else out
        result = to_fp8(result, 1.0, out) if dtype in FP8_FORMATS else out.copy_(result)
    return (result, lse) if return_lse else result
