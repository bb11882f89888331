"""Split-KV (flash-decoding): scratch for the partial results (splits.cuh), and their merge."""

import math

from rtkernels.ops.attention.problem import Problem
from rtkernels.ops.common.tiling import round_up
from rtkernels.runtime import Kernel, Launch, Spec
from rtkernels.runtime.spec import dense_strides

RECORD_WORDS = 7  # of a SplitTile
RESULT_COLUMNS = 4  # as in rows.cuh
MERGE_THREADS = 128
MAX_ROW_BLOCKS = 16

NO_SPLITS = dict(records=None, values=None, masses=None)


class Splits:
    """Room for `records` split tiles of up to `tile_rows`, with `slots` parts between them."""

    def __init__(self, problem: Problem, *, records: int, slots: int, tile_rows: int) -> None:
        self._problem, self._records = problem, records
        self._rows = min(tile_rows, problem.max_tokens * problem.group)
        parts = (slots, problem.kv_heads, self._rows)
        self.params = in_one_array(
            values=(*parts, round_up(problem.value_dim, RESULT_COLUMNS)),
            masses=(*parts, 2),
            records=(records, RECORD_WORDS),
        )

    def merge(self) -> Launch:
        problem = self._problem
        constants = problem.output_constants()
        rows = min(self._rows, problem.likely_max_queries * problem.group, MAX_ROW_BLOCKS)
        return Launch(
            Kernel("attention/merge_splits.cu", THREADS=MERGE_THREADS, **constants),
            grid=(self._records, problem.kv_heads, rows),
            params=dict(splits=self.params, output=problem.output_params()),
        )


def in_one_array(**shapes: tuple[int, ...]) -> dict[str, Spec]:
    """Dense arrays of 32-bit words, end to end, since each allocation costs a call about 2 us."""
    whole = Spec((sum(map(math.prod, shapes.values())),), "float32")
    views, offset = {}, 0
    for name, shape in shapes.items():
        views[name] = whole.view(shape, dense_strides(shape), offset)
        offset += math.prod(shape)
    return views
