"""Whether each op's time grows as its job does, on the conformance suite's examples.

The baseline is the op's own time at a tenth of the tokens, times the growth of the job.
"""

from functools import partial
from typing import Any

from benchmarks.harness import Result, Row
from benchmarks.timing import time_us
from tests.conformance.examples import collect

TOKENS, FACTOR = 4000, 10
QUADRATIC = {"attention"}  # every token attends to all those before it


class Growth:
    def __init__(self, make: Any) -> None:
        from tests.conformance.support import Case
        from tests.torch_support import to_torch

        cases = Case(make, TOKENS), Case(make, FACTOR * TOKENS)
        self.calls = [partial(case, *map(to_torch, case.arrays)) for case in cases]
        self.job_growth = FACTOR**2 if make.__name__ in QUADRATIC else FACTOR

    def verify(self) -> None:
        """The tests check these results, so this only builds the kernels."""
        for call in self.calls:
            call()

    def measure(self) -> Result:
        small_us, large_us = time_us(self.calls, [()])
        return Result(large_us, self.job_growth * small_us)


ROWS = [Row(f"growth/{make.__name__}", 0.85, partial(Growth, make)) for make in collect("EXAMPLES")]
