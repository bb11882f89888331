"""A whole layer of experts."""

import functools
from collections.abc import Iterator
from typing import TypeAlias

from rtkernels.ops.activation import Activation, check_gate
from rtkernels.ops.common.cache_layout import layer_range
from rtkernels.ops.common.formats import Format, Quantized
from rtkernels.ops.common.quantized_argument import values_of
from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.row_tiles import check_width
from rtkernels.ops.common.views import with_leading_axes
from rtkernels.ops.linear import Problem, operands
from rtkernels.ops.moe.choices import (
    MAX_EXPERTS,
    Choices,
    check_choices,
    check_local_experts,
    check_rows,
)
from rtkernels.ops.moe.combine import combine_launch
from rtkernels.ops.moe.inputs import Input
from rtkernels.ops.moe.product import Load, Product, launch_by_choice
from rtkernels.ops.moe.sort import scratch_order, sort_launch
from rtkernels.runtime import FLOATS, HALVES, A, Array, Device, DType, Launch, Op, Spec

Scale: TypeAlias = Spec | float | None


def fused_moe(
    x: A | Quantized[A],
    gate_up: Array | Quantized,
    down: Array | Quantized,
    weights: Array | None,
    expert_ids: Array,
    *,
    activation: str = "silu",
    gated: bool = True,
    gate_limit: float | None = None,
    input_quant: Format | None = None,
    input_scales: tuple[Array | float | None, Array | float | None] = (None, None),
    expert_offset: int = 0,
    expert_map: Array | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    up_first: bool = False,
    residual: Array | None = None,
    layer: Array | int | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> A:
    """Each token's weighted sum of `down[e] @ (activation(gate[e] @ x) * (up[e] @ x))`.

    The result of each product is rounded to the precision of `x`, though not to float16's range. A
    token's experts are added in the order of its choices. There may be 4,096 experts and
    2**29 choices.

    Args:
        x: `[tokens, hidden]`; float16, bfloat16, or a `Quantized` as for `linear`.
        gate_up: `[experts, 2 * inner, hidden]`, each `[gate | up]`; in any format of `linear`.
        down: `[experts, hidden, inner]`, likewise.
        weights: `[tokens, top_k]`; float16, bfloat16 or float32, or None for ones.
        expert_ids: `[tokens, top_k]`, int32 or int64.
        activation: As for `gated_activation`.
        gated: With False an expert is `down[e] @ activation(up[e] @ x)`, and `gate_up` and its bias
            have only the `inner` rows of `up`.
        gate_limit: As for `linear`.
        input_quant: A format to quantize each product's input to, unless it is quantized already.
        input_scales: For each of the two, a static `scale` as in `quantize`: a number or a device
            scalar. None measures the scales, over the tokens that have an expert here.
        expert_offset: The id of the first expert here. Other ids, such as -1, add nothing.
        expert_map: In place of that, `[all_experts]`: each id's expert here, or -1.
        gate_up_bias: `[experts, 2 * inner]`.
        down_bias: `[experts, hidden]`; it is weighted with the rest.
        up_first: `gate_up` and its bias are `[up | gate]`.
        residual: `[tokens, hidden]` in any float dtype, such as a shared expert's result. The sum
            starts from it.
        layer: As for `linear`, of `gate_up`, `down` and their biases.
        batch_invariant: A token's bits do not depend on the other tokens.
        out: Where to write the result; it may be `x` or `residual`.

    Returns:
        `[tokens, hidden]`, in the dtype of `x`; if that is quantized, of `out` or else bfloat16.

    Example:
        >>> x, down = xp.ones((1, 1), "float16"), xp.asarray([[[1]], [[2]]], "float16")
        >>> gate_up = xp.asarray([[[20], [1]], [[20], [3]]], "float16")
        >>> weights, ids = xp.asarray([[0.5, 0.25]], "float32"), xp.asarray([[1, 0]])
        >>> rk.fused_moe(x, gate_up, down, weights, ids).tolist()
        [[65.0]]
    """
    arrays = x, gate_up, down, weights, expert_ids
    options = activation, input_quant, input_scales, expert_offset, gate_up_bias, down_bias
    more = up_first, batch_invariant, out, expert_map, gated, gate_limit, residual
    return FusedMoe.call(*arrays, *options, *more, layer)


class FusedMoe(Op):
    x: Spec | Quantized
    gate_up: Spec | Quantized
    down: Spec | Quantized
    weights: Spec | None
    expert_ids: Spec
    activation: Activation
    input_quant: Format | None
    input_scales: tuple[Scale, Scale]
    expert_offset: int
    gate_up_bias: Spec | None
    down_bias: Spec | None
    up_first: bool
    batch_invariant: bool
    out: Spec | None
    expert_map: Spec | None = None
    gated: bool = True
    gate_limit: float | None = None
    residual: Spec | None = None
    layer: Spec | int | None = None

    in_place = {"x": "out", "residual": "out"}

    def check(self) -> Spec:
        tokens, hidden = operands.check_x(self.x, ("tokens", "hidden"))
        stack = ("experts",) if self.layer is None else ("layers", "experts")
        shape = operands.check_weight(self.down, (*stack, hidden, "inner"), "down")
        *layers, experts, _, inner = shape
        check_width("x", hidden)
        check_width("down", inner)
        check_gate(self.activation, self.gated, self.gate_limit)
        if self.up_first and not self.gated:
            raise ValueError("up_first is True, but the experts have no gates")
        features = 2 * inner if self.gated else inner
        operands.check_weight(self.gate_up, (*layers, experts, features, hidden), "gate_up")
        operands.checked_layer(self.layer, self.gate_up, "gate_up")
        operands.checked_layer(self.layer, self.down, "down")
        check_range("the number of experts in down", experts, 1, MAX_EXPERTS)
        check_local_experts(self.expert_offset, self.expert_map)
        _, top_k = check_choices(self.expert_ids, tokens)
        for array, shape in [
            (self.weights, (tokens, top_k)),
            (self.gate_up_bias, (*layers, experts, features)),
            (self.down_bias, (*layers, experts, hidden)),
            (self.residual, (tokens, hidden)),
        ]:
            if array is not None:
                array.require(FLOATS, shape)
        x, inner_rows = self._inputs()
        if self.batch_invariant and (x.mixes_rows or inner_rows.mixes_rows):
            raise ValueError(
                f"input_quant is {self.input_quant}, which measures a scale over all tokens;"
                " batch_invariant needs input_scales"
            )
        for rows, matrices, name in (x, self.gate_up, "gate_up"), (inner_rows, self.down, "down"):
            operands.check_pair(rows.argument, matrices, name, is_reordered=rows.order is not None)
        return Spec.result((tokens, hidden), self._dtype(), self.out)

    def index_ranges(self) -> list[tuple[Spec, int, int]]:
        return layer_range(values_of(self.down), self.layer)

    def _dtype(self) -> DType:
        if isinstance(self.x, Spec):
            return self.x.dtype
        return self.out.require(HALVES).dtype if self.out else DType.bfloat16

    def _inputs(self) -> tuple[Input, Input]:
        """Of the first product, and of the second, whose rows fit float16 only once scaled."""
        choices, format, scales = self.expert_ids.size, self.input_quant, self.input_scales
        dtype = DType.float32 if self._dtype() == DType.float16 else self._dtype()
        inner_rows = Spec((choices, self.down.shape[-1]), dtype)
        return (
            Input(self.x, self.gate_up, choices, format, scales[0], "input_scales[0]"),
            Input(inner_rows, self.down, choices, format, scales[1], "input_scales[1]"),
        )

    def _problems(self, x: Input, inner_rows: Input, y: Spec) -> tuple[Problem, Problem]:
        assert isinstance(inner_rows.array, Spec)
        layer = operands.checked_layer(self.layer, self.down, "down")
        first = Problem(
            x.operand(),
            operands.weight_operand(self.gate_up),
            with_leading_axes(inner_rows.array, 3),
            self.gate_up_bias and operands.as_stack(self.gate_up_bias, 2, self.gate_up),
            self.activation,
            gated=self.gated,
            batch_invariant=self.batch_invariant,
            up_first=self.up_first,
            gate_limit=self.gate_limit,
            layer=layer,
        )
        second = Problem(
            inner_rows.operand(),
            operands.weight_operand(self.down),
            with_leading_axes(y, 3),
            self.down_bias and operands.as_stack(self.down_bias, 2, self.down),
            batch_invariant=self.batch_invariant,
            overflow=Spec(y.shape, DType.float32) if y.dtype == DType.float16 else None,
            layer=layer,
        )
        return first, second

    def plan(self, out: Spec, device: Device) -> Iterator[Launch]:
        check_rows(self.expert_ids.size, "expert_ids")
        groups = self.down.shape[-3]
        experts = Choices(self.expert_ids, groups, self.expert_offset, self.expert_map)
        other_groups = max(self.expert_map.size - groups, 0) if self.expert_map else 0
        load = Load(self.expert_ids.size, groups, out.shape[0], other_groups)
        x, inner_rows = self._inputs()
        y = Spec((load.rows, out.shape[1]), out.dtype)
        first, second = self._problems(x, inner_rows, y)
        combine = functools.partial(
            combine_launch, y, self.weights, residual=self.residual, overflow=second.overflow
        )
        if x.order is None:
            yield from x.token_launches(experts)

        # Unsorted, a skipped choice leaves garbage in its row, which no scale may be measured over.
        needs_sorting = inner_rows.mixes_rows or x.order or inner_rows.order
        if is_few(load) and not (
            needs_sorting or first.needs_one_kernel or second.needs_one_kernel
        ):
            yield launch_by_choice(first, experts, device, gathers=True)
            yield from inner_rows.choice_launches()
            yield launch_by_choice(second, experts, device, gathers=False)
            yield combine(experts, out, is_sorted=False)
            return

        order = scratch_order(experts)
        valid_rows = order.offsets.view((), (), groups)
        gate_up = Product(first, load, device, sources=None if x.order else order.tokens)
        down = Product(second, load, device)
        yield sort_launch(experts, order, device, lists=(gate_up.groups, down.groups))
        if x.order:
            yield x.reorder_launch(gate_up.groups, sources=order.tokens)
            yield from x.choice_launches(valid_rows)
        yield from gate_up.launches()
        if inner_rows.order:
            yield inner_rows.reorder_launch(down.groups)
        yield from inner_rows.choice_launches(valid_rows)
        yield from down.launches()
        yield combine(Choices(order.rows, load.rows), out)


def is_few(load: Load) -> bool:
    """Whether so few choices share an expert that sorting them would not pay.

    For one token of Qwen3-30B-A3B on an H100, sorting adds 4 us to 33.
    """
    return load.most_rows == 1 or 4 * load.rows <= load.groups + load.other_groups
