"""Options that are a number, or an array with one value for all rows or one for each."""

import dataclasses
import math
from typing import Any

from rtkernels.ops.common.ranges import MAX_INT64, check_range
from rtkernels.runtime import ALL_FLOATS, INDICES, Spec


def check_option(
    name: str, value: Spec | float, rows: int, dtypes: Any, least: float, greatest: float
) -> None:
    """The range holds for a number. What an array holds is the kernel's to clamp."""
    if isinstance(value, Spec):
        value.require(dtypes, (rows,) if value.ndim else ())
    else:
        check_range(name, value, least, greatest)


def check_seeds(seed: Spec | int | None, offset: Spec | int | None, rows: int) -> None:
    for name, value in (("seed", seed), ("offset", offset)):
        if value is None:
            raise TypeError(f"{name} is None; expected an int or an array, to draw tokens with")
        check_option(name, value, rows, INDICES, -(2**63), 2**64 - 1)


def seeds(seed: Spec | int | None, offset: Spec | int | None) -> dict[str, object]:
    """The `Seeds` of common/random.cuh."""

    def signed(value: Spec | int | None) -> Spec | int | None:
        return value - 2**64 if isinstance(value, int) and value > MAX_INT64 else value

    is_per_row = isinstance(seed, Spec) and seed.ndim == 1
    return dict(seed=signed(seed), offset=signed(offset), is_per_row=is_per_row)


@dataclasses.dataclass(frozen=True, eq=False)
class Filters:
    """The first fields of each declaration that filters."""

    temperature: Spec | float
    top_k: Spec | int
    top_p: Spec | float
    min_p: Spec | float
    joint: bool

    def check_filters(self, rows: int) -> None:
        check_option("temperature", self.temperature, rows, ALL_FLOATS, 0, math.inf)
        check_option("top_k", self.top_k, rows, INDICES, -1, MAX_INT64)
        check_option("top_p", self.top_p, rows, ALL_FLOATS, 0, 1)
        check_option("min_p", self.min_p, rows, ALL_FLOATS, 0, 1)

    def row_filters(self) -> dict[str, object]:
        """The `RowFilters` of sampling/filters.cuh."""
        return dict(top_k=self.top_k, top_p=self.top_p, min_p=self.min_p, joint=self.joint)
