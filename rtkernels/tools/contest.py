"""In the child process of `tune` and `bench`: checks and times each way to compute a call."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from rtkernels.runtime import Device, Op
from rtkernels.runtime.autotune import Stopwatch, winner_of
from rtkernels.runtime.choosing import CHOOSER, Choice, following, setting
from rtkernels.runtime.dispatch import describe_call, read_arguments
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.errors import CompileError, DeviceError
from rtkernels.runtime.implementations import UNUSED, only_portable
from rtkernels.runtime.index_check import check_indices
from rtkernels.runtime.interfaces import Runner
from rtkernels.runtime.plan import Call
from rtkernels.runtime.spec import Array
from rtkernels.tools.comparison import Outputs, difference, quantizes_within


class Candidate(NamedTuple):
    """An answer to each choice that a plan meets, by entry: the trials, and all others."""

    trials: tuple[tuple[str, str], ...] = ()
    tiles: tuple[tuple[str, str], ...] = ()

    @property
    def winners(self) -> dict[str, str]:
        return dict(self.trials + self.tiles)

    @property
    def tried(self) -> list[str]:
        """The implementations on trial that it uses."""
        return list(dict.fromkeys(name for _, name in self.trials if name != UNUSED))


class Attempt(NamedTuple):
    """Sent before a candidate runs, so that the parent knows whom to blame."""

    contest: str
    candidate: Candidate


class Outcome(NamedTuple):
    """Of one call. `times_us` has the candidates that were right, and `failures` the others."""

    contest: str
    step: str
    call: str
    device: Device
    default: Candidate
    times_us: dict[Candidate, float]
    failures: dict[Candidate, str]

    @property
    def best(self) -> Candidate | None:
        return winner_of(self.times_us) if self.times_us else None

    @property
    def winners(self) -> dict[str, str]:
        """If none was right, that undoes the trials that an earlier call of the kind has won."""
        if self.best is not None:
            return self.best.winners
        return {entry: UNUSED for candidate in self.failures for entry, _ in candidate.trials}


Send: TypeAlias = Callable[[Attempt | Outcome], None]


@dataclasses.dataclass
class Progress:
    """What a child that replaces a dead one must know."""

    winners: dict[str, str] = dataclasses.field(default_factory=dict)
    finished: set[str] = dataclasses.field(default_factory=set)
    failures: dict[Attempt, str] = dataclasses.field(default_factory=dict)

    def note(self, outcome: Outcome) -> None:
        self.winners |= outcome.winners
        self.finished.add(outcome.contest)


def candidates(call: Call, device: Device, decided: dict[str, str]) -> Iterator[Candidate]:
    """Every way through the choices that are still open, the default first."""
    met: dict[str, Choice] = {}

    def follow(choice: Choice) -> str:
        return met.setdefault(choice.entry, choice).follow(decided)

    with setting(CHOOSER, follow):
        call.plan(device)
    if choice := next((c for c in met.values() if c.entry not in decided), None):
        for option in choice.options:
            yield from candidates(call, device, {**decided, choice.entry: option})
    else:
        trials = tuple((entry, decided[entry]) for entry, c in met.items() if UNUSED in c.options)
        tiles = tuple(
            (entry, decided[entry]) for entry, c in met.items() if UNUSED not in c.options
        )
        yield Candidate(trials, tiles)


class Judge:
    """Gets a workload's calls. The workload itself goes on with the portable kernels' results.

    A survey times every call but those that make weights, each with all its choices open.
    """

    def __init__(self, progress: Progress, send: Send, is_survey: bool) -> None:
        self._progress, self._send, self._is_survey = progress, send, is_survey
        self.step = ""

    def __call__(self, op: type[Op], arguments: tuple[Any, ...]) -> Any:
        arrays: list[Array] = []
        addresses: list[int] = []
        read_arguments(arguments, arrays, addresses)
        framework, call, _ = describe_call(op, arguments)
        assert isinstance(framework, EagerFramework)
        stopwatch = Stopwatch(framework, call, arrays, addresses)
        device = stopwatch.backend.device
        check_indices(call, stopwatch.backend, addresses, stopwatch.stream)
        with only_portable():
            portable = stopwatch.bind({})
        with following({}):
            contest = repr((call, [step.launch.kernel for step in call.plan(device).kernel_steps]))
        contest += self.step if self._is_survey else ""
        if contest not in self._progress.finished and not op._makes_constants:
            decided = {} if self._is_survey else self._progress.winners
            field = list(candidates(call, device, decided))
            if self._is_survey or len(field) > 1 or field[0].tried:
                self._hold(contest, stopwatch, portable, field)
        return stopwatch.run(portable)

    def _hold(
        self, contest: str, stopwatch: Stopwatch, portable: Runner, field: list[Candidate]
    ) -> None:
        outputs = Outputs(stopwatch)
        expected = outputs.of(portable)
        may_stray = quantizes_within(stopwatch.call, stopwatch.backend.device)
        runners: dict[Candidate, Runner] = {}
        failures: dict[Candidate, str] = {}

        def failure_of(candidate: Candidate) -> str | None:
            if earlier := self._progress.failures.get(attempt := Attempt(contest, candidate)):
                return earlier
            self._send(attempt)
            try:
                runners[candidate] = stopwatch.bind(candidate.winners)
            except (CompileError, DeviceError) as error:
                return str(error).partition("\n")[0]
            return difference(outputs.of(runners[candidate]), expected, may_stray)

        for candidate in field:
            if failure := failure_of(candidate):
                failures[candidate] = failure
        right = {each: runner for each, runner in runners.items() if each not in failures}
        times = stopwatch.times_us(right, lambda each: self._send(Attempt(contest, each)))
        outputs.restore()
        call, device = repr(stopwatch.call), stopwatch.backend.device
        outcome = Outcome(contest, self.step, call, device, field[0], times, failures)
        self._progress.note(outcome)
        self._send(outcome)
