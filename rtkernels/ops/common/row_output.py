"""Where a row kernel's tiles go, and which of its rows are padding."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from rtkernels.ops.common.row_tiles import RowTiles, TileKernel
from rtkernels.ops.common.rows import ByRow, row_counter
from rtkernels.ops.common.tiling import VECTOR_BYTES, vector_size
from rtkernels.runtime import INDICES, Launch, Spec


class RowOutput:
    """Fills the `Output output` of a kernel that includes common/row_output.cuh.

    This one writes an array. A subclass names a header to take that file's place.
    """

    header: ClassVar[str | None] = None

    def __init__(self, array: Spec) -> None:
        self.array = array
        self.shape = array.shape
        self.needs_whole_rows = False

    def vector_size(self, first: Spec, *others: Spec | None, max_bytes: int = VECTOR_BYTES) -> int:
        """The longest vector that suits both these inputs and the output."""
        width = math.gcd(self.shape[-1], self.longest_vector())
        return vector_size(width, first, *others, max_bytes=max_bytes)

    def longest_vector(self) -> int:
        """The most elements that the output's rows are aligned for; 0 for any number."""
        return self.array.row_alignment // self.array.dtype.itemsize

    def constants(self, tiles: RowTiles) -> Mapping[str, Any]:
        return {}

    def params(self) -> Mapping[str, Any]:
        return {"y": ByRow(self.array)}

    def launch(self, kernel: TileKernel) -> Launch:
        constants = {**kernel.constants, **self.constants(kernel.tiles)}
        params = {**kernel.params, "output": self.params()}
        headers = {"common/row_output.cuh": f'#include "{self.header}"'} if self.header else None
        complete = dataclasses.replace(kernel, constants=constants, params=params)
        return complete.launch(self.shape, headers)


def check_valid_tokens(valid_tokens: Spec | int | None, x: Spec) -> None:
    """A scalar bounds the first axis. A count for each index of the first bounds the second."""
    if valid_tokens is None:
        return
    if x.ndim < 2:
        raise ValueError(f"valid_tokens needs an axis of tokens, but x has shape {list(x.shape)}")
    if isinstance(valid_tokens, Spec):
        experts = x.shape[0] if x.ndim > 2 else 1
        valid_tokens.require(INDICES, (experts,) if valid_tokens.ndim else ())
    elif valid_tokens < 0:
        raise ValueError(f"valid_tokens is {valid_tokens}; expected a count that is not negative")


def valid_tokens_params(
    valid_tokens: Spec | int | None, shape: tuple[int, ...], *, keeps_padding: bool
) -> dict[str, Any]:
    """The `ValidTokens` of common/valid_tokens.cuh."""
    is_per_expert = isinstance(valid_tokens, Spec) and valid_tokens.ndim == 1 and len(shape) > 2
    return dict(
        counts=valid_tokens,
        expert=row_counter(shape, [0] if is_per_expert else []),
        token=row_counter(shape, [] if valid_tokens is None else [int(is_per_expert)]),
        keeps_padding=keeps_padding,
    )
