"""What a benchmark row is. Each module of `rows/` lists its own as `ROWS`."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from benchmarks import ceilings, rows
from benchmarks.timing import input_sets, time_us


class Result(NamedTuple):
    us: float
    baseline_us: float
    ceiling_share: float | None = None
    against_floor: bool = False


class Measurable(Protocol):
    def verify(self) -> None: ...

    def measure(self) -> Result: ...


@dataclasses.dataclass(frozen=True)
class Row:
    """`min_speedup` is the target for the baseline's time over ours, or 0 for none."""

    id: str
    min_speedup: float
    build: Callable[[], Measurable]


@dataclasses.dataclass(frozen=True)
class Case:
    """One workload in device time. Every function is called as `function(*make_inputs())`.

    Attributes:
        baselines: The fastest counts. With none, the baseline is the floor: the case's bytes over
            the measured ceiling of reading, or with `written_bytes` of copying.
        read_bytes: The least that must come from memory.
        written_bytes: The least that must go to it; leave it out where it is negligible.
        flops: Those on 8-bit operands count half, since the card does them at twice the rate.
        reference: Gives the results that ours must match; by default the first baseline.
        tolerance: The error allowed in each element, relative to its size plus the typical size.
    """

    make_inputs: Callable[[], Sequence[Any]]
    ours: Callable[..., Any]
    baselines: Sequence[Callable[..., Any]]
    read_bytes: int
    written_bytes: int = 0
    flops: int = 0
    reference: Callable[..., Any] | None = None
    tolerance: float = 0.02

    def verify(self) -> None:
        """Both sides get inputs of their own from the same seed, since ops may write to them."""

        def results_of(function: Callable[..., Any]) -> Sequence[torch.Tensor]:
            torch.manual_seed(0)
            results = function(*self.make_inputs())
            return results if isinstance(results, (tuple, list)) else [results]

        expected = results_of(self.reference or self.baselines[0])
        for got, wanted in zip(results_of(self.ours), expected, strict=True):
            got, wanted = got.float(), wanted.float().reshape(got.shape)
            atol = self.tolerance * wanted.square().mean().sqrt().item()
            torch.testing.assert_close(got, wanted, rtol=self.tolerance, atol=atol)

    def measure(self) -> Result:
        best = ceilings.measured()
        moved_bytes = self.read_bytes + self.written_bytes
        bandwidth = best.copy_bytes_per_us if self.written_bytes else best.read_bytes_per_us
        floor_us = max(moved_bytes / bandwidth, self.flops / best.flops_per_us)
        sets = input_sets(self.make_inputs, moved_bytes)
        us, *baseline_us = time_us([self.ours, *self.baselines], sets)
        fastest_us = min(baseline_us, default=moved_bytes / bandwidth)
        return Result(us, fastest_us, floor_us / us, against_floor=not self.baselines)


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


@functools.cache
def all_rows() -> list[Row]:
    modules = pkgutil.walk_packages(rows.__path__, f"{rows.__name__}.")
    names = [module.name for module in modules if not module.ispkg]
    return [row for name in names for row in importlib.import_module(name).ROWS]
