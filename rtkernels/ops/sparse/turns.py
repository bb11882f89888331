"""What the indexers share: their keys as a paged call, and turns at the scratch for the scores."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rtkernels.ops.attention import (
    MAX_LENGTH,
    Operand,
    PagedAttention,
    Problem,
    cache_as_one_head,
    check_operand,
    declare,
)
from rtkernels.ops.common.cache_layout import CacheLayout
from rtkernels.ops.common.ranges import MAX_INT32, check_range
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.runtime import HALVES, Device, Spec

MAX_KEYS = 2**24
MAX_SCRATCH_SCORES = 2**26  # 256 MB; more tokens than fit take turns
BLOCK_KEYS = 256  # at least, so that copying the query pays
BLOCKS_PER_SM = 8


class IndexCall(NamedTuple):
    """The arguments that both indexers have."""

    q: Operand
    cache: Operand
    block_table: Spec
    seq_lens: Spec
    top_k: int
    cu_seqlens_q: Spec | None
    page_indptr: Spec | None
    layer: Spec | int | None

    @classmethod
    def of(cls, op: object) -> "IndexCall":
        return cls(*(getattr(op, name) for name in cls._fields))

    def check(self, max_heads: int, max_head_dim: int, max_top_k: int = MAX_LENGTH) -> None:
        q = check_operand(self.q, "q")
        _, heads, head_dim = q.require(
            HALVES if q is self.q else None, ("tokens", "heads", "head_dim")
        ).shape
        if not 0 < heads <= max_heads or not 0 < head_dim <= max_head_dim:
            raise ValueError(
                f"q has {heads} heads of {head_dim}; expected 1 to {max_heads} heads of 1 to"
                f" {max_head_dim}"
            )
        layers = () if self.layer is None else ("layers",)
        cache = check_operand(self.cache, "cache")
        cache.require(shape=(*layers, "pages", "page_size", head_dim))
        pages, page_size = cache.shape[-3:-1]
        if pages * page_size > MAX_INT32:
            raise ValueError(f"cache has {pages * page_size} slots; the limit is {MAX_INT32}")
        check_range("top_k", self.top_k, 1, max_top_k)
        if self.page_indptr is None:
            self.block_table.require(shape=("batch", "width"))
        self.as_paged().check()
        if (keys := self.block_table.shape[-1] * page_size) > MAX_KEYS:
            raise ValueError(f"block_table has room for {keys} keys; the limit is {MAX_KEYS}")

    def as_paged(self) -> PagedAttention:
        keys = cache_as_one_head(self.cache)
        own = "cache", "top_k"
        fields = {name: value for name, value in self._asdict().items() if name not in own}
        return declare(
            PagedAttention,
            k_cache=keys,
            v_cache=keys,
            causal=True,
            layout=CacheLayout.NHD,
            **fields,
        )


def capacity_of(problem: Problem) -> int:
    """How many keys a request may have."""
    return max(problem.keys.max_entries * problem.page_size, 1)


def count_sharers(problem: Problem, tiles: int, device: Device) -> int:
    """How many blocks divide the keys of each of so many tiles of tokens."""
    filling = ceil_div(BLOCKS_PER_SM * device.multiprocessors, tiles)
    return min(filling, ceil_div(capacity_of(problem), BLOCK_KEYS))


def turns(
    problem: Problem, top_k: int, *token_scores: int
) -> Iterator[tuple[int, dict[str, object]]]:
    """How many tokens each turn has, and the fields of its `Turn` (index_turn.cuh)."""
    tokens = problem.total_tokens
    turn_tokens = min(max(MAX_SCRATCH_SCORES // math.prod(token_scores), 1), tokens)
    scores = Spec((turn_tokens, *token_scores), "float32")
    for index in range(ceil_div(tokens, turn_tokens)):
        first = index * turn_tokens
        turn = dict(problem=problem.params(), scores=scores, first_token=first, top_k=top_k)
        yield min(turn_tokens, tokens - first), turn
