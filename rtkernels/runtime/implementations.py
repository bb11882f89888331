"""Picks among the kernels that a family has for one job, by the GPU and the problem."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from rtkernels.runtime.device import NO_FEATURES, Device, Feature
from rtkernels.runtime.errors import DeviceError

Problem = TypeVar("Problem")
Result = TypeVar("Result", covariant=True)

_VERDICTS: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar(
    "verdicts", default=None
)


class Slower(str):
    """A refusal that is only a guess about speed: `autotune` still tries this one, last."""


def _refuses_nothing(problem: object, device: Device) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Implementation(Generic[Problem, Result]):
    """One way to do a job.

    Attributes:
        name: For `rtkernels inspect`.
        plan: Gives its launches, or what else the family asks of all its implementations.
        needs: What a GPU must have.
        refusal: Why it does not take a problem, as a constant string; None if it does.
    """

    name: str
    plan: Callable[[Problem, Device], Result]
    needs: Feature = NO_FEATURES
    refusal: Callable[[Problem, Device], str | None] = _refuses_nothing


class Ranking(Generic[Problem, Result]):
    """A job's implementations, the best first. The last should take anything on any GPU."""

    def __init__(self, job: str, *implementations: Implementation[Problem, Result]) -> None:
        self.job = job
        self.implementations = implementations

    def plan(self, problem: Problem, device: Device) -> Result:
        """The plan of the first that fits."""
        return next(self.plans(problem, device))

    def plans(self, problem: Problem, device: Device) -> Iterator[Result]:
        """The plan of each that fits, in order, worked out only when it is asked for."""
        if (verdicts := _VERDICTS.get()) is not None:
            verdicts.append(self._explain(problem, device))
        return (each.plan(problem, device) for each in self._fitting(problem, device))

    def _fitting(
        self, problem: Problem, device: Device
    ) -> Iterator[Implementation[Problem, Result]]:
        slower, found = [], False
        for each in self.implementations:
            if each.needs not in device.features:
                continue
            if (refusal := each.refusal(problem, device)) is None:
                found = True
                yield each
            elif isinstance(refusal, Slower):
                slower.append(each)
        if not (found or slower):
            raise DeviceError(f"{device.name} has no kernel for this {self.job}")
        yield from slower

    def _explain(self, problem: Problem, device: Device) -> str:
        picked = next(self._fitting(problem, device))

        def reason(each: Implementation[Problem, Result]) -> str:
            if missing := each.needs & ~device.features:
                return f"it needs {', '.join(str(feature.name) for feature in missing)}"
            return each.refusal(problem, device) or "it ranks lower"

        others = (each for each in self.implementations if each is not picked)
        lines = [f"  skipped {each.name}: {reason(each)}" for each in others]
        return "\n".join([f"{self.job}: {picked.name}", *lines])


@contextlib.contextmanager
def explaining() -> Iterator[list[str]]:
    """Gives a list that gains, for each pick within the block, what was picked and why."""
    verdicts: list[str] = []
    token = _VERDICTS.set(verdicts)
    try:
        yield verdicts
    finally:
        _VERDICTS.reset(token)
