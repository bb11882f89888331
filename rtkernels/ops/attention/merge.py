"""Joins attention results over disjoint sets of keys, by their log-sum-exp (LSE)."""

import math
from collections.abc import Iterator, Sequence

from rtkernels.ops.common.rows import MAX_ROWS
from rtkernels.ops.common.tiling import WARP_SIZE, ceil_div, next_power_of_2, vector_size
from rtkernels.ops.common.views import broadcast_to, elements_as_rows
from rtkernels.runtime import FLOATS, A, Array, Device, Kernel, Launch, Op, Spec

MAX_LISTED_PARTS = 8  # as in merge_states.cu
THREADS = 128


def merge_states(
    outs: A | Sequence[A],
    lses: Array | Sequence[Array],
    *,
    lse_base: float = math.e,
    mask: Array | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[A, A]:
    """The attention over all keys, from results over disjoint parts of them.

    A part whose log-sum-exp is infinite is empty: it changes nothing, whatever its values are.
    If all are empty, the result is zeros and -inf.

    Args:
        outs: `[parts, tokens, heads, head_dim]`, or a list of up to 8 arrays without the first
            axis; float16, bfloat16 or float32.
        lses: Their log-sum-exps, float32 `[parts, tokens, heads]` or a list likewise.
        lse_base: Of the logarithms, in `lses` and in the result; FlashInfer's are to base 2.
        mask: bool `[tokens]`. A token marked False gets a copy of the first part.
        out: Where to write the two results; may be the first arrays of the two lists.

    Returns:
        `[tokens, heads, head_dim]` in the dtype of `outs`, and float32 `[tokens, heads]`.

    Example:
        >>> outs = xp.asarray([0.0, 8.0], "float32").reshape(2, 1, 1, 1)
        >>> lses = xp.log(xp.asarray([3.0, 1.0], "float32")).reshape(2, 1, 1)
        >>> out, lse = rk.merge_states(outs, lses)
        >>> out.round(3), xp.exp(lse).round(3)
        (array([[[2.]]], dtype=float32), array([[4.]], dtype=float32))
    """
    return MergeStates.call(outs, lses, lse_base, mask, out)


class MergeStates(Op):
    outs: Spec | tuple[Spec, ...]
    lses: Spec | tuple[Spec, ...]
    lse_base: float
    mask: Spec | None
    out: tuple[Spec, Spec] | None

    in_place = {"out[0]": "outs[0]", "out[1]": "lses[0]"}

    def check(self) -> tuple[Spec, Spec]:
        outs, lses = self.outs, self.lses
        if isinstance(outs, Spec) and isinstance(lses, Spec):
            first = outs.require(FLOATS, ("parts", "tokens", "heads", "head_dim"))
            lses.require("float32", outs.shape[:-1])
        elif isinstance(outs, tuple) and isinstance(lses, tuple):
            first = _check_listed(outs, lses)
        else:
            raise TypeError("one of outs and lses is a list; expected two arrays or two lists")
        tokens, heads, width = first.shape[-3:]
        if tokens * heads > MAX_ROWS or not 0 < width <= MAX_ROWS // 2:
            raise ValueError(
                f"{first.name} is {first}; expected at most {MAX_ROWS} rows of 1 to {MAX_ROWS // 2}"
            )
        if not 1 < self.lse_base < math.inf:
            raise ValueError(f"lse_base is {self.lse_base}; expected a finite number above 1")
        if self.mask is not None:
            self.mask.require("bool", (tokens,))
        out, lse = self.out or (None, None)
        return (
            Spec.result((tokens, heads, width), first.dtype, out),
            Spec.result((tokens, heads), "float32", lse),
        )

    def plan(self, results: tuple[Spec, Spec], device: Device) -> Iterator[Launch]:
        out, lse = results
        tokens, heads, width = out.shape
        outs, lses = _with_part_axis(self.outs), _with_part_axis(self.lses)
        unused = [None] * (MAX_LISTED_PARTS - len(outs))
        vector = vector_size(width, out, *outs)
        row_threads = min(next_power_of_2(width // vector), WARP_SIZE)
        kernel = Kernel(
            "attention/merge_states.cu",
            THREADS=THREADS,
            T=out.dtype,
            VECTOR=vector,
            ROW_THREADS=row_threads,
            IS_STACKED=isinstance(self.outs, Spec),
        )
        params = dict(
            outs=[*outs, *unused],
            lses=[*map(elements_as_rows, lses), *unused],
            out=out,
            lse=elements_as_rows(lse),
            mask=self.mask and elements_as_rows(self.mask),
            log_base=math.log(self.lse_base),
            num_parts=sum(array.shape[0] for array in outs),
            num_tokens=tokens,
            num_heads=heads,
            width=width,
        )
        yield Launch(kernel, grid=ceil_div(tokens * heads, THREADS // row_threads), params=params)


def _check_listed(outs: tuple[Spec, ...], lses: tuple[Spec, ...]) -> Spec:
    if not 0 < len(outs) == len(lses) <= MAX_LISTED_PARTS:
        raise ValueError(
            f"outs has {len(outs)} arrays and lses {len(lses)}; expected as many of each,"
            f" 1 to {MAX_LISTED_PARTS}"
        )
    first = outs[0].require(FLOATS, ("tokens", "heads", "head_dim"))
    for out, lse in zip(outs, lses, strict=True):
        out.require(first.dtype, first.shape)
        lse.require("float32", first.shape[:-1])
    return first


def _with_part_axis(parts: Spec | tuple[Spec, ...]) -> list[Spec]:
    if isinstance(parts, Spec):
        return [parts]
    return [broadcast_to(array, (1, *array.shape)) for array in parts]
