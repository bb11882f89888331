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
    """

    entry: str
    options: list[str]
    is_risky: bool

    def follow(self, winners: Mapping[str, str]) -> str:
        winner = winners.get(self.entry, "")
        return winner if winner in self.options else self.options[0]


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
) -> Config:
    """For `Op.plan`: the first of its ways to compute a call, or the quickest once it is tuned.

    The `repr` of a config, and of what `describe` gives, must be the same in every process. Calls
    whose configs and descriptions are equal share a winner. A call that `reads_result` cannot be
    run twice on the caller's arrays, so `autotune` does not time it.
    """
    chooser = chooser_for(device)
    if chooser is None:
        return next(iter(configs))
    listed = list(configs)
    if len(listed) == 1:
        return listed[0]
    names = [*map(repr, listed)]
    entry = entry_name(PLANNED_OP.get(), describe(), listed)
    return listed[names.index(chooser(Choice(entry, names, reads_result)))]
