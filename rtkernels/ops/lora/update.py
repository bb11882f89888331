"""Each token's adapter, added to a layer's result: SGMV and BGMV in one op, without sorting."""

import math
from collections.abc import Iterator

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.run_product import RUN
from rtkernels.ops.common.tiling import round_up
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.ops.lora.kernels import MAX_PARTS, Problem
from rtkernels.runtime import (
    ALL_FLOATS,
    HALVES,
    INDICES,
    A,
    Array,
    Device,
    DType,
    Launch,
    Op,
    Spec,
)
from rtkernels.runtime.index_check import IndexRange, offsets_range
from rtkernels.runtime.spec import ShapePattern

MAX_RANK, MAX_WIDTH, MAX_COUNT = 2**12, 2**22, 2**30


def add_lora(
    y: A,
    x: Array,
    a: Array,
    b: Array,
    adapter_ids: Array | int,
    *,
    scales: Array | float = 1.0,
    ranks: Array | None = None,
    parts: tuple[int, ...] | None = None,
    offsets: Array | None = None,
    tokens: Array | None = None,
) -> A:
    """`y[t] += scales[i] * b[i] @ a[i] @ x[t]` in place, where `i` is token `t`'s adapter.

    `a[i] @ x[t]` and float32 adapters are rounded to the precision of `x`, though not to float16's
    range. A row's bits never depend on the other rows.

    Args:
        y: `[rows, out_features]`: the result of the layer's own weight, in whatever format that is.
        x: `[rows, in_features]`. Both are float16, or both bfloat16.
        a: `[adapters, len(parts) * max_rank, in_features]`, part after part. In the dtype of `x`,
            or float32. `max_rank` is at most 4,096.
        b: `[adapters, out_features, max_rank]`, in the dtype of `a`.
        adapter_ids: `[tokens]`, int32 or int64, in any order; or one int for all. A token whose id
            is negative or past the end is left alone.
        scales: A number, or a float for each adapter: peft's `lora_alpha / r`.
        ranks: `[adapters]`, int32 or int64. Only so many ranks of each adapter count, and the rest
            may hold anything. By default `max_rank`.
        parts: The widths of up to 8 projections that `y` has side by side, such as q, k and v. Each
            has its own rows of `a`. By default there is one.
        offsets: `[experts + 1]`, for rows that `moe_sort` has sorted by expert. `a` and `b` then
            have an axis of `experts` after their first.
        tokens: `[rows]`, which goes with `offsets`: each row's token, or -1.

    Returns:
        `y`.

    Example:
        >>> y, x = xp.zeros((3, 1), "float16"), xp.ones((3, 2), "float16")
        >>> a, b = xp.ones((2, 1, 2), "float16"), xp.asarray([[[1]], [[10]]], "float16")
        >>> rk.add_lora(y, x, a, b, xp.asarray([1, -1, 0])).T.tolist()
        [[20.0, 0.0, 2.0]]
    """
    return AddLora.call(y, x, a, b, adapter_ids, scales, ranks, parts, offsets, tokens)


class AddLora(Op):
    y: Spec
    x: Spec
    a: Spec
    b: Spec
    adapter_ids: Spec | int
    scales: Spec | float
    ranks: Spec | None
    parts: tuple[int, ...] | None
    offsets: Spec | None
    tokens: Spec | None

    @property
    def widths(self) -> tuple[int, ...]:
        return self.y.shape[1:] if self.parts is None else self.parts

    def check(self) -> Spec:
        rows, depth = self.x.require(HALVES, ("rows", "in_features")).shape
        _, width = self.y.require(self.x.dtype, (rows, "out_features")).shape
        check_range("the width of x", depth, 0, MAX_WIDTH)
        check_range("the width of y", width, 0, MAX_WIDTH)
        if (
            not 0 < len(self.widths) <= MAX_PARTS
            or min(self.widths) < 0
            or sum(self.widths) != width
        ):
            raise ValueError(
                f"parts is {self.parts}; expected up to {MAX_PARTS} widths that add up to {width}"
            )
        experts = self._check_experts(rows)
        shape: ShapePattern = ("adapters", *experts, width, "max_rank")
        *stack, _, max_rank = self.b.require((self.x.dtype, DType.float32), shape).shape
        self.a.require(self.b.dtype, (*stack, len(self.widths) * max_rank, depth))
        check_range("max_rank", max_rank, 0, MAX_RANK)
        check_range("the number of matrices in b", math.prod(stack), 0, MAX_COUNT)
        if isinstance(self.adapter_ids, Spec):
            self.adapter_ids.require(INDICES, ("tokens" if experts else rows,))
        if isinstance(self.scales, Spec):
            self.scales.require(ALL_FLOATS, stack[:1])
        if self.ranks is not None:
            self.ranks.require(INDICES, stack[:1])
        return self.y

    def _check_experts(self, rows: int) -> tuple[int, ...]:
        """Gives the axis that they add to the matrices."""
        if self.offsets is not None and self.tokens is not None:
            self.tokens.require(INDICES, (rows,))
            (entries,) = self.offsets.require(INDICES, ("experts + 1",)).shape
            check_range("the size of offsets", entries, 2, MAX_COUNT)
            return (entries - 1,)
        if given := self.offsets or self.tokens:
            raise ValueError(f"offsets and tokens go together; got only {given.name}")
        return ()

    def index_ranges(self) -> Iterator[IndexRange]:
        yield from offsets_range(self.offsets, self.x.shape[0])
        if self.ranks is not None:
            yield self.ranks, 0, self.b.shape[-1]
        if isinstance(self.adapter_ids, Spec):
            yield self.adapter_ids, None, self.b.shape[0] - 1
            if self.tokens is not None:
                yield self.tokens, None, self.adapter_ids.size - 1

    def plan(self, y: Spec, device: Device) -> Iterator[Launch]:
        rows, max_rank, widths = self.x.shape[0], self.b.shape[-1], self.widths
        check_range("the number of rows", rows, 0, MAX_COUNT)
        if self.b.size == 0:
            return
        a, b = (self._by_expert(matrices) for matrices in (self.a, self.b))
        low_dtype = DType.float32 if y.dtype == DType.float16 else y.dtype
        low = Spec((rows, len(widths), round_up(max_rank, RUN)), low_dtype)
        problem = Problem(y, self.x, a, b, low, self.scales, widths, self._adapters())
        yield from problem.launches(device)

    def _by_expert(self, matrices: Spec) -> Spec:
        return matrices if self.offsets else with_leading_axes(matrices, 4).permute(1, 0, 2, 3)

    def _adapters(self) -> dict[str, object]:
        ids, max_rank = self.adapter_ids, self.b.shape[-1]
        return dict(
            ids=ids,
            ranks=self.ranks or max_rank,
            tokens=self.tokens,
            offsets=self.offsets,
            count=self.b.shape[0],
            experts=self.b.shape[1] if self.offsets else 1,
            max_rank=max_rank,
            num_rows=self.x.shape[0],
            num_tokens=min(ids.size, MAX_COUNT) if isinstance(ids, Spec) else MAX_COUNT,
        )
