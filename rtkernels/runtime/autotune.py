"""Times the ways to compute a call that an op offers, and remembers the quickest."""

import contextlib
import functools
import logging
import os
import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from rtkernels.runtime import cache_folders, plan
from rtkernels.runtime.choosing import CHOOSER, Choice, following, setting
from rtkernels.runtime.dispatch import INTERCEPTOR, describe_call, read_arguments
from rtkernels.runtime.dtypes import DType
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.interfaces import Runner
from rtkernels.runtime.op import Op
from rtkernels.runtime.plan_cache import PlanCache
from rtkernels.runtime.spec import Array, Spec
from rtkernels.runtime.tuning_file import TuningFile, stored_winners

ROUNDS = 7
MIN_GAIN = 1.03  # over the default, below which the difference may be noise

logger = logging.getLogger("rtkernels")

Key = TypeVar("Key")


@contextlib.contextmanager
def autotune(folder: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Within this block, matrix products use the tiles that are quickest on this GPU.

    The first call of each shape compiles and times the alternatives, which synchronises. Winners
    are kept on disk. Later blocks only look them up, and later processes use those of the default
    folder without a block. Other tiles may round differently.

    Nothing is timed during a graph capture, under JAX, or with `residual=`. Calls with
    `batch_invariant=True` keep the default tiles. Only `rtkernels tune` tries the kernels that need
    a trial.

    Args:
        folder: For the winners, a file per GPU model. By default `RTKERNELS_TUNING_DIR`, or else
            `~/.cache/rtkernels/tuning`.

    Example:
        >>> x, weight = xp.ones((1, 64), "float16"), xp.ones((2, 64), "float16")
        >>> with rk.autotune(getfixture("tmp_path")):
        ...     rk.linear(x, weight)
        array([[64., 64.]], dtype=float16)
    """
    # Under precompile nothing may run.
    current = INTERCEPTOR.get()
    tuner = _Tuner(cache_folders.tuning() if folder is None else Path(folder).expanduser())
    with setting(INTERCEPTOR, tuner if current is None or isinstance(current, _Tuner) else current):
        yield


class _Tuner:
    """Runs the calls of one block. It keeps its own plans, so that none is used outside."""

    def __init__(self, folder: Path) -> None:
        self._file_for = functools.cache(functools.partial(TuningFile, folder))
        self._plans = PlanCache()

    def __call__(self, op: type[Op], arguments: tuple[Any, ...]) -> Any:
        arrays: list[Array] = []
        addresses: list[int] = []
        key: Any = op, read_arguments(arguments, arrays, addresses)
        try:
            runner = self._plans.runners.get(key)
        except TypeError:  # An unhashable option. Checking the call says which.
            runner = None
        run, sizes = runner or self._new_runner(key, op, arguments, addresses)
        return run(arrays, addresses, sizes)

    def _new_runner(
        self, key: Hashable, op: type[Op], arguments: tuple[Any, ...], addresses: list[int]
    ) -> Runner:
        framework, call, arrays = describe_call(op, arguments)
        is_final = True

        def quickest(choice: Choice) -> str:
            nonlocal is_final
            device = framework.backend_for(call.device).device
            file = self._file_for(device)
            known = {**stored_winners(device), **file.winners}
            if choice.is_risky or not isinstance(framework, EagerFramework):
                return choice.follow(known)
            if choice.winner_in(file.winners) is None:
                winner = _race(Stopwatch(framework, call, arrays, addresses), choice, known)
                if winner is None:
                    is_final = False
                    return choice.options[0]
                file.add({choice.entry: winner})
            return choice.follow(file.winners)

        with setting(CHOOSER, quickest):
            runner = framework.bind(call, arrays)
        if is_final:
            self._plans.add(key, runner)
        return runner


class Stopwatch:
    """Runs and times plans of one call, on the caller's arrays."""

    def __init__(
        self, framework: EagerFramework, call: plan.Call, arrays: list[Array], addresses: list[int]
    ) -> None:
        self.framework, self.call, self.arrays, self.addresses = framework, call, arrays, addresses
        self.backend = framework.backend_for(call.device)
        self.stream = framework.stream_getter(call.device)()

    def bind(self, winners: Mapping[str, str]) -> Runner:
        with following(winners):
            return self.framework.bind(self.call, self.arrays)

    def run(self, runner: Runner) -> Any:
        run, sizes = runner
        return run(list(self.arrays), list(self.addresses), sizes)

    def times_us(
        self, runners: Mapping[Key, Runner], announce: Callable[[Key], object] = lambda key: None
    ) -> dict[Key, float]:
        """The median of each, from a cold L2. They take turns, so that clocks drift for all."""
        size = 2 * self.backend.device.l2_bytes
        ballast = self.framework.empty(Spec((2 * size,), DType.uint8), self.call.device)
        start = self.framework.address(ballast)

        def time_us(key: Key) -> float:
            announce(key)
            # The copy also lasts long enough for the host to queue the call behind it.
            self.backend.copy_bytes(start, start + size, size, self.stream)
            return self.backend.time_us(lambda: self.run(runners[key]), self.stream)

        rounds = [[time_us(key) for key in runners] for _ in range(ROUNDS)]
        return dict(zip(runners, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def winner_of(times: Mapping[Key, float]) -> Key:
    """The first is the default, which stays unless another is clearly quicker."""
    default, best = next(iter(times)), min(times, key=times.__getitem__)
    return best if times[default] > MIN_GAIN * times[best] else default


def _race(stopwatch: Stopwatch, choice: Choice, known: Mapping[str, str]) -> str | None:
    """The quickest option. None during a graph capture."""
    if stopwatch.backend.is_capturing(stopwatch.stream):
        return None
    default, runners = choice.options[0], {}
    for option in choice.options:
        try:
            runners[option] = stopwatch.bind({**known, choice.entry: option})
        except DeviceError as error:  # such as too little shared memory
            if option == default:
                raise
            logger.info("cannot tune with %s: %s", option, error)
    times = stopwatch.times_us(runners)
    best = winner_of(times)
    message = "tuned %s: %.1f us with %s, and %.1f us by default"
    logger.info(message, stopwatch.call, times[best], best, times[default])
    return best
