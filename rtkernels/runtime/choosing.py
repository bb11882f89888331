"""The points at which a plan has a choice that a measurement decides, and who decides it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rtkernels.runtime.device import Device
from rtkernels.runtime.tuning_file import entry_name, stored_winners

Config = TypeVar("Config")


class Choice(NamedTuple):
    """One such point.

    Attributes:
        entry: Its name in a tuning file.
        options: Their names there, the default first.
        is_risky: Whether trying them might harm the caller, so that only `rtkernels tune` may.
        earlier: The same point as an earlier release stored it, if it had other options then.
    """

    entry: str
    options: list[str]
    is_risky: bool
    earlier: "Choice | None" = None

    def winner_in(self, winners: Mapping[str, str]) -> str | None:
        if winners.get(self.entry) in self.options:
            return winners[self.entry]
        return self.earlier.winner_in(winners) if self.earlier else None

    def follow(self, winners: Mapping[str, str]) -> str:
        return self.winner_in(winners) or self.options[0]


Chooser: TypeAlias = Callable[[Choice], str]

CHOOSER: contextvars.ContextVar[Chooser | None] = contextvars.ContextVar("chooser", default=None)
"""While set, decides in place of the stored winners."""

PLANNED_OP: contextvars.ContextVar[str] = contextvars.ContextVar("planned op", default="")


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def following(winners: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Within the block, plans take these winners, and elsewhere their defaults."""
    return setting(CHOOSER, lambda choice: choice.follow(winners))


def chooser_for(device: Device) -> Chooser | None:
    """None if every choice would go to its default, so that no plan need list its options."""
    if chooser := CHOOSER.get():
        return chooser
    winners = stored_winners(device)
    return (lambda choice: choice.follow(winners)) if winners else None


def choose(
    configs: Iterable[Config],
    describe: Callable[[], object],
    device: Device,
    *,
    reads_result: bool = False,
    earlier: Iterable[Config] = (),
) -> Config:
    """For `Op.plan`: the first of its ways to compute a call, or the quickest once it is tuned.

    The `repr` of a config, and of what `describe` gives, must be the same in every process. Calls
    whose configs and descriptions are equal share a winner. A call that `reads_result` cannot be
    run twice on the caller's arrays, so `autotune` does not time it. A winner that an earlier
    release stored among its `earlier` configs holds until the call is tuned again.
    """
    chooser = chooser_for(device)
    if chooser is None:
        return next(iter(configs))
    listed, former = list(configs), list(earlier)
    if max(len(listed), len(former)) == 1:
        return listed[0]

    def among(options: list[Config], earlier: Choice | None = None) -> Choice:
        entry = entry_name(PLANNED_OP.get(), describe(), options)
        return Choice(entry, [*map(repr, options)], reads_result, earlier)

    winner = chooser(among(listed, among(former) if former else None))
    return next(config for config in listed + former if repr(config) == winner)
