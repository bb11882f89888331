"""An index for each choice of each token (moe/choices.cuh), and the family's limits."""

from typing import Any, NamedTuple

from rtkernels.ops.common.ranges import check_range
from rtkernels.ops.common.tiling import divisor
from rtkernels.runtime import INDICES, DType, Spec

MAX_EXPERTS = 4096
MAX_ROWS = 2**29  # leaves room in 32 bits for padding, and for loops that overshoot


class Choices(NamedTuple):
    """Of the `[tokens, top_k]` indices, only the `num_indices` values from `first` on are used.

    With a `map`, each index stands for its entry there.
    """

    indices: Spec
    num_indices: int
    first: int = 0
    map: Spec | None = None


def choices_constants(choices: Choices | None) -> dict[str, Any]:
    map = choices.map if choices else None
    return dict(
        Index=choices.indices.dtype if choices else DType.int32,
        Mapped=map.dtype if map else DType.int32,
        HAS_MAP=map is not None,
    )


def choices_params(choices: Choices | None) -> dict[str, object]:
    indices, num_indices, first, map = choices or (None, 0, 0, None)
    return dict(
        indices=indices,
        top_k=divisor(indices.shape[1] if indices else 1),
        count=indices.size if indices else 0,
        first_index=first,
        num_indices=num_indices,
        map=map,
        map_size=map.size if map else 0,
    )


def check_choices(indices: Spec, tokens: int | str = "tokens") -> tuple[int, int]:
    """Raise unless this is `[tokens, top_k]` of integers; give the two sizes."""
    tokens, top_k = indices.require(INDICES, (tokens, "top_k")).shape
    if top_k < 1:
        raise ValueError(f"{indices.name} has shape {list(indices.shape)}; expected top_k >= 1")
    return tokens, top_k


def check_local_experts(expert_offset: int, expert_map: Spec | None) -> None:
    check_range("expert_offset", expert_offset, 0, MAX_ROWS)
    if expert_map is not None:
        (ids,) = expert_map.require(INDICES, ("all_experts",)).shape
        check_range("the size of expert_map", ids, 0, MAX_ROWS)
        if expert_offset:
            raise ValueError("expert_offset and expert_map are both given; expected at most one")


def check_rows(rows: int, name: str) -> None:
    """For `plan`, where token counts are not symbolic."""
    if rows > MAX_ROWS:
        raise ValueError(f"{name} makes {rows} rows; the limit is {MAX_ROWS}")
