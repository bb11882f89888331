"""What the tiles of a grouped product are chosen for."""

from typing import NamedTuple

from rtkernels.ops.linear import Problem


class Batched(NamedTuple):
    """A product with a full group in each batch, and how the real one comes by its rows."""

    problem: Problem
    gathers: bool
    is_routed: bool = False
