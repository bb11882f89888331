"""An index for each choice of each token (moe/choices.cuh), and the family's limits."""

from typing import NamedTuple

from rtkernels.ops.common.tiling import divisor
from rtkernels.runtime import INDICES, Spec

MAX_EXPERTS = 4096
MAX_ROWS = 2**29  # leaves room in 32 bits for padding, and for loops that overshoot


class Choices(NamedTuple):
    """Of the `[tokens, top_k]` indices, only the `num_indices` values from `first` on are used."""

    indices: Spec
    num_indices: int
    first: int = 0


def choices_params(choices: Choices | None) -> dict[str, object]:
    if choices is None:
        return dict(indices=None, top_k=divisor(1), count=0, first_index=0, num_indices=0)
    return dict(
        indices=choices.indices,
        top_k=divisor(choices.indices.shape[1]),
        count=choices.indices.size,
        first_index=choices.first,
        num_indices=choices.num_indices,
    )


def check_choices(indices: Spec, tokens: int | str = "tokens") -> tuple[int, int]:
    """Raise unless this is `[tokens, top_k]` of integers; give the two sizes."""
    tokens, top_k = indices.require(INDICES, (tokens, "top_k")).shape
    if top_k < 1:
        raise ValueError(f"{indices.name} has shape {list(indices.shape)}; expected top_k >= 1")
    return tokens, top_k


def check_rows(rows: int, name: str) -> None:
    """For `plan`, where token counts are not symbolic."""
    if rows > MAX_ROWS:
        raise ValueError(f"{name} makes {rows} rows; the limit is {MAX_ROWS}")
