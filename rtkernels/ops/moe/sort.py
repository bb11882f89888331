"""Sorting the tokens' choices by expert: the permutation, and its alignment to blocks."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.tiling import ceil_div, round_up
from rtkernels.ops.linear import Groups, tile_list_params
from rtkernels.ops.moe.choices import (
    MAX_EXPERTS,
    MAX_ROWS,
    Choices,
    check_choices,
    check_local_experts,
    check_rows,
    choices_constants,
    choices_params,
)
from rtkernels.runtime import A, A_co, Array, Device, DType, Kernel, Launch, Op, Spec

THREADS = 512
MAX_BLOCK_SIZE = 4096


class SortedChoices(NamedTuple, Generic[A_co]):
    """What `moe_sort` returns."""

    counts: A_co
    offsets: A_co
    rows: A_co
    tokens: A_co
    choices: A_co
    block_experts: A_co


def moe_sort(
    expert_ids: A,
    *,
    num_experts: int,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    block_size: int = 1,
    capacity: int | None = None,
) -> SortedChoices[A]:
    """Count each expert's choices, and give each choice a row, expert after expert.

    An expert's rows are in the order of the tokens. There are `tokens * top_k + num_experts *
    (block_size - 1)` rows, rounded up to whole blocks, or else `num_experts * capacity`; at most
    2**29. Those that no choice has are padding.

    Args:
        expert_ids: `[tokens, top_k]`, int32 or int64.
        num_experts: How many experts there are here, at most 4,096.
        expert_offset: The id of the first. Choices of any other id, such as -1, get no row.
        expert_map: In place of that, `[all_experts]`: each id's expert here, or -1.
        block_size: Each expert's rows are padded to a multiple of this.
        capacity: Each expert gets this many rows instead, a multiple of `block_size`. Choices that
            do not fit get no row, but are counted.

    Returns:
        A named tuple of int32 arrays, in which experts count from 0:

        - `counts`: `[num_experts]`.
        - `offsets`: `[num_experts + 1]`; where each expert's rows start, then where they all end.
        - `rows`: `[tokens, top_k]`; each choice's row or -1, for `moe_combine`.
        - `tokens`: each row's token or -1, for `gather_rows` or `quantize`.
        - `choices`: each row's `token * top_k + j`, or for padding `tokens * top_k`.
        - `block_experts`: the expert of each `block_size` rows, or -1 if all are padding.

    Example:
        >>> order = rk.moe_sort(xp.asarray([[2, 0], [2, -1]]), num_experts=3)
        >>> order.offsets.tolist(), order.tokens.tolist(), order.rows.tolist()
        ([0, 1, 1, 3], [0, 0, 1, -1], [[1, 0], [2, -1]])
    """
    return SortedChoices(
        *MoeSort.call(expert_ids, num_experts, expert_offset, block_size, capacity, expert_map)
    )


class MoeSort(Op):
    expert_ids: Spec
    num_experts: int
    expert_offset: int
    block_size: int
    capacity: int | None
    expert_map: Spec | None = None

    def check(self) -> tuple[Spec, ...]:
        tokens, top_k = check_choices(self.expert_ids)
        experts, block_size = self.num_experts, self.block_size
        check_range("num_experts", experts, 1, MAX_EXPERTS)
        check_local_experts(self.expert_offset, self.expert_map)
        check_range("block_size", block_size, 1, MAX_BLOCK_SIZE)
        if self.capacity is None:
            blocks = ceil_div(tokens * top_k + experts * (block_size - 1), block_size)
        else:
            check_range("capacity", self.capacity, 0, MAX_ROWS // experts)
            if self.capacity % block_size:
                raise ValueError(f"capacity is {self.capacity}; expected a multiple of block_size")
            blocks = experts * self.capacity // block_size
        rows = blocks * block_size
        shapes = (experts,), (experts + 1,), (tokens, top_k), (rows,), (rows,), (blocks,)
        return tuple(Spec(shape, DType.int32) for shape in shapes)

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        order = SortedChoices(*results)
        check_rows(max(self.expert_ids.size, order.tokens.size), "expert_ids")
        experts = Choices(self.expert_ids, self.num_experts, self.expert_offset, self.expert_map)
        yield sort_launch(
            experts, order, device, block_size=self.block_size, capacity=self.capacity
        )


def scratch_order(experts: Choices) -> SortedChoices:
    """The results that `fused_moe` needs. Rows of padding are left unmarked."""
    ids = experts.indices
    shapes = (experts.num_indices + 1,), ids.shape, (ids.size,)
    offsets, rows, tokens = (Spec(shape, DType.int32) for shape in shapes)
    return SortedChoices(None, offsets, rows, tokens, None, None)


def sort_launch(
    experts: Choices,
    order: SortedChoices,
    device: Device,
    *,
    block_size: int = 1,
    capacity: int | None = None,
    lists: Sequence[Groups | None] = (None, None),
) -> Launch:
    """Fills `order`, and the lists of tiles for two products."""
    choices, rows = experts.indices.size, order.tokens.size
    blocks = min(ceil_div(max(choices, rows), THREADS), device.multiprocessors - 1)
    kernel = Kernel(
        "moe/moe_sort.cu", THREADS=THREADS, MAX_EXPERTS=MAX_EXPERTS, **choices_constants(experts)
    )
    params = dict(
        order._asdict(),
        experts=choices_params(experts),
        stretch=round_up(ceil_div(choices, max(blocks, 1)), THREADS),
        block_size=block_size,
        capacity=-1 if capacity is None else capacity,
        num_rows=rows,
        lists=[tile_list_params(groups) for groups in lists],
    )
    return Launch(kernel, grid=blocks + 1, params=params)
