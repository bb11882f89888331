"""Times the ways to compute a call that an op offers, and remembers the quickest."""

import contextlib
import contextvars
import functools
import logging
import os
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from rtkernels.runtime import cache_folders, plan
from rtkernels.runtime.dispatch import INTERCEPTOR, describe_call, read_arguments
from rtkernels.runtime.dtypes import DType
from rtkernels.runtime.eager import EagerFramework
from rtkernels.runtime.errors import DeviceError
from rtkernels.runtime.interfaces import Runner
from rtkernels.runtime.op import Op
from rtkernels.runtime.plan_cache import PlanCache
from rtkernels.runtime.spec import Array, Spec
from rtkernels.runtime.tuning_file import TuningFile, entry_name

ROUNDS = 7
MIN_GAIN = 1.03  # over the default, below which the difference may be noise

logger = logging.getLogger("rtkernels")

Config = TypeVar("Config")
_Chooser: TypeAlias = Callable[[Sequence[Any], Callable[[], object]], Any]
_CHOOSER: contextvars.ContextVar[_Chooser | None] = contextvars.ContextVar("chooser", default=None)


def choose(configs: Iterable[Config], describe: Callable[[], object]) -> Config:
    """For `Op.plan`: the first of its ways to compute a call, or under `autotune` the quickest.

    The call is then run many times, so it must not read what it writes. The `repr` of a config,
    and of what `describe` gives, must be the same in every process. Calls whose configs and
    descriptions are equal share a winner.
    """
    chooser = _CHOOSER.get()
    if chooser is None:
        return next(iter(configs))
    listed = list(configs)
    return chooser(listed, describe) if len(listed) > 1 else listed[0]


@contextlib.contextmanager
def autotune(folder: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Within this block, matrix products use the tiles that are quickest on this GPU.

    The first call of each shape compiles and times the alternatives, which synchronises. Winners
    are kept on disk, so later blocks and processes only look them up. A graph captured in the
    block keeps them, but a shape that is first seen during a capture is not timed.

    Outside the block, in other threads, under JAX, and with `batch_invariant=True` or `residual=`,
    calls use the default tiles. Other tiles may round differently.

    Args:
        folder: For the winners, a file per GPU model. By default `~/.cache/rtkernels/tuning`.

    Example:
        >>> x, weight = xp.ones((1, 64), "float16"), xp.ones((2, 64), "float16")
        >>> with rk.autotune(getfixture("tmp_path")):
        ...     rk.linear(x, weight)
        array([[64., 64.]], dtype=float16)
    """
    # Under precompile nothing may run.
    current = INTERCEPTOR.get()
    tuner = _Tuner(cache_folders.tuning() if folder is None else Path(folder).expanduser())
    with _setting(
        INTERCEPTOR, tuner if current is None or isinstance(current, _Tuner) else current
    ):
        yield


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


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

        def quickest(configs: Sequence[Config], describe: Callable[[], object]) -> Config:
            nonlocal is_final
            if not isinstance(framework, EagerFramework):
                return configs[0]
            file = self._file_for(framework.backend_for(call.device).device)
            entry = entry_name(op._name, describe(), configs)
            by_name = {repr(config): config for config in configs}
            if file.winners.get(entry) not in by_name:
                winner = _race(framework, call, arrays, addresses, configs)
                if winner is None:
                    is_final = False
                    return configs[0]
                file.add(entry, repr(winner))
            return by_name[file.winners[entry]]

        with _setting(_CHOOSER, quickest):
            runner = framework.bind(call, arrays)
        if is_final:
            self._plans.add(key, runner)
        return runner


def _race(
    framework: EagerFramework,
    call: plan.Call,
    arrays: list[Array],
    addresses: list[int],
    configs: Sequence[Config],
) -> Config | None:
    """The quickest config on the caller's arrays, from a cold L2. None during a graph capture."""
    backend, stream = framework.backend_for(call.device), framework.stream_getter(call.device)()
    if backend.is_capturing(stream):
        return None
    runners: dict[int, Runner] = {}
    for index, config in enumerate(configs):
        try:
            with _setting(_CHOOSER, lambda *_, config=config: config):
                runners[index] = framework.bind(call, arrays)
        except DeviceError as error:  # such as too little shared memory
            if index == 0:
                raise
            logger.info("cannot tune with %s: %s", config, error)

    size = 2 * backend.device.l2_bytes
    ballast = framework.empty(Spec((2 * size,), DType.uint8), call.device)

    def time_us(runner: Runner) -> float:
        # The copy also lasts long enough for the host to queue the call behind it.
        start = framework.address(ballast)
        backend.copy_bytes(start, start + size, size, stream)
        run, sizes = runner
        return backend.time_us(lambda: run(list(arrays), list(addresses), sizes), stream)

    rounds = [[time_us(runner) for runner in runners.values()] for _ in range(ROUNDS)]
    times = dict(zip(runners, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    best = min(times, key=times.__getitem__)
    best = best if times[0] > MIN_GAIN * times[best] else 0
    shapes = ", ".join(map(repr, call.inputs))
    message = "tuned %s(%s): %.1f us with %s, and %.1f us by default"
    logger.info(message, call.op._name, shapes, times[best], configs[best], times[0])
    return configs[best]
