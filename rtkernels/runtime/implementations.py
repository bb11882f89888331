"""Picks among the kernels that a family has for one job, by the GPU and the problem."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from rtkernels.runtime import settings, source
from rtkernels.runtime.choosing import CHOOSER, Choice, chooser_for, setting
from rtkernels.runtime.device import NO_FEATURES, Device, Feature
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.tuning_file import entry_name

Problem = TypeVar("Problem")
Result = TypeVar("Result", covariant=True)

_VERDICTS: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar(
    "verdicts", default=None
)
_ONLY_PORTABLE = contextvars.ContextVar("only portable", default=False)

RANKINGS: list["Ranking[Any, Any]"] = []
UNUSED = "unused"
"""In a tuning file, in place of the name of an implementation that failed its trial or lost it."""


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
        trial: Marks code that no GPU had run when it was released. It is picked only once
            `rtkernels tune` has found it right, and quickest, on the user's card. The function
            describes the kind of problems for which one such trial counts, by a lasting `repr`.
    """

    name: str
    plan: Callable[[Problem, Device], Result]
    needs: Feature = NO_FEATURES
    refusal: Callable[[Problem, Device], str | None] = _refuses_nothing
    trial: Callable[[Problem], object] | None = None


class Ranking(Generic[Problem, Result]):
    """A job's implementations, the best first. The last should take anything on any GPU."""

    def __init__(self, job: str, *implementations: Implementation[Problem, Result]) -> None:
        self.job = job
        self.implementations = implementations
        RANKINGS.append(self)

    def plan(self, problem: Problem, device: Device) -> Result:
        """The plan of the first that fits."""
        return next(self.plans(problem, device))

    def plans(self, problem: Problem, device: Device) -> Iterator[Result]:
        """The plan of each that fits, in order, worked out only when it is asked for."""
        if (verdicts := _VERDICTS.get()) is not None:
            verdicts.append(self._explain(problem, device))
        return (each.plan(problem, device) for each in self._fitting(problem, device))

    def trial_subject(self, each: Implementation[Problem, Result], device: Device) -> str:
        """What its entries in a tuning file start with. Changed kernels need a new trial."""
        return f"{self.job} by {each.name}, {device.target}, kernels {source.digest()}"

    def _is_cleared(
        self, each: Implementation[Problem, Result], problem: Problem, device: Device
    ) -> bool:
        if each.trial is None:
            return True
        if settings.portable() or (chooser := chooser_for(device)) is None:
            return False
        entry = entry_name(self.trial_subject(each, device), each.trial(problem), ())
        return chooser(Choice(entry, [UNUSED, each.name], is_risky=True)) != UNUSED

    def _fitting(
        self, problem: Problem, device: Device
    ) -> Iterator[Implementation[Problem, Result]]:
        slower, found = [], False
        for each in self.implementations[-1:] if _ONLY_PORTABLE.get() else self.implementations:
            if each.needs not in device.features:
                continue
            if (refusal := each.refusal(problem, device)) is not None:
                if isinstance(refusal, Slower) and not each.trial:
                    slower.append(each)
            elif self._is_cleared(each, problem, device):
                found = True
                yield each
                if each.trial:  # which has beaten the rest
                    return
        if not (found or slower):
            raise DeviceError(f"{device.name} has no kernel for this {self.job}")
        yield from slower

    def _explain(self, problem: Problem, device: Device) -> str:
        picked = next(self._fitting(problem, device))

        def reason(each: Implementation[Problem, Result]) -> str:
            if missing := each.needs & ~device.features:
                return f"it needs {', '.join(str(feature.name) for feature in missing)}"
            if refusal := each.refusal(problem, device):
                return refusal
            is_cleared = self._is_cleared(each, problem, device)
            return "it ranks lower" if is_cleared else "it has not won a trial (`rtkernels tune`)"

        others = (each for each in self.implementations if each is not picked)
        lines = [f"  skipped {each.name}: {reason(each)}" for each in others]
        return "\n".join([f"{self.job}: {picked.name}", *lines])


@contextlib.contextmanager
def explaining() -> Iterator[list[str]]:
    """Gives a list that gains, for each pick within the block, what was picked and why."""
    verdicts: list[str] = []
    with setting(_VERDICTS, verdicts):
        yield verdicts


def only_portable() -> contextlib.AbstractContextManager[None]:
    """Within the block, every job goes to its last implementation."""
    return setting(_ONLY_PORTABLE, True)


def assuming_trials_won() -> contextlib.AbstractContextManager[None]:
    """Within the block, plans are those of a card on which every trial was won."""
    return setting(CHOOSER, lambda choice: choice.options[choice.options[0] == UNUSED])
