"""What an op remembers of its calls: plans for exact keys, and plans for ranges of sizes.

A key is nested tuples. When two differ only in counts (shapes, strides and int options), those
counts are taken to vary, and the op is planned with `Size`s for them.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from rtkernels.runtime.interfaces import Runner
from rtkernels.runtime.sizes import Replay, Size, Trace

MAX_PLANS = 1024  # of each op; as many more keys may recall what a range gave them
MAX_RANGES = 1024
MAX_FORMS = 16

Path: TypeAlias = tuple[int, ...]
"""The indices that lead to one entry of a key."""


@dataclasses.dataclass(slots=True)
class _Range:
    """Sizes that fail one of its guards go on to the range that was planned for that exit."""

    run: Callable[..., Any]
    replay: Replay
    exits: dict[Hashable, "_Range"] = dataclasses.field(default_factory=dict)
    last_counts: tuple[int, ...] = ()


class _Form:
    """The keys that have counts in the same places, and which of those have been seen to vary."""

    def __init__(self, paths: Sequence[Path], key: Any) -> None:
        self._paths = paths
        self._without_counts = _splitter(key, paths)
        self._last_counts: dict[Hashable, tuple[int, ...]] = {}
        self.varying: list[Path] = []
        # What splits a key at those, and the first range for each value of the rest.
        self.ranged: tuple[Callable[[Any], Any], dict[Hashable, _Range]] = lambda key: None, {}

    def learn(self, key: Any) -> bool:
        """Whether a call has been seen that differs from this one only in its counts."""
        rest, counts = self._without_counts(key)
        last = self._last_counts.pop(rest, None)
        self._last_counts[rest] = counts
        if len(self._last_counts) > MAX_PLANS:
            del self._last_counts[next(iter(self._last_counts))]
        pairs = zip(self._paths, counts, last or (), strict=False)
        changed = {path for path, count, earlier in pairs if count != earlier}
        if not changed.issubset(self.varying):
            self.varying = sorted(changed.union(self.varying))
            self.ranged = _splitter(key, self.varying), {}
        return last is not None and bool(self.varying)


class PlanCache:
    """One op's plans. A warm call looks in `runners` itself, by its exact key."""

    def __init__(self) -> None:
        self.runners: dict[Hashable, Runner] = {}
        self._planned: collections.deque[Hashable] = collections.deque()
        self._recalled: collections.deque[Hashable] = collections.deque()
        self._forms: dict[Hashable, _Form] = {}
        self._num_ranges = 0
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            for held in (self.runners, self._planned, self._recalled):
                held.clear()
            self._forms, self._num_ranges = {}, 0

    def add(self, key: Hashable, runner: Runner) -> None:
        self._keep(key, runner, self._planned)

    def _keep(self, key: Hashable, runner: Runner, queue: collections.deque[Hashable]) -> None:
        """The oldest of its own kind makes room, so a stream of new sizes evicts no plan."""
        with self._lock:
            if len(queue) >= MAX_PLANS:
                self.runners.pop(queue.popleft(), None)
            queue.append(key)
            self.runners[key] = runner

    def from_range(self, key: Any) -> Runner | None:
        """Counts that come twice running, as in a model's layers, are then kept by their key."""
        for form in self._forms.values():
            split, ranges = form.ranged
            if not (parts := split(key)):
                continue
            found, counts = ranges.get(parts[0]), parts[1]
            while found:
                exit, sizes = found.replay(*counts)
                if exit is not None:
                    found = found.exits.get(exit)
                    continue
                if found.last_counts == counts:
                    self._keep(key, (found.run, sizes), self._recalled)
                found.last_counts = counts
                return found.run, sizes
        return None

    def add_range(
        self, key: Any, paths: Sequence[Path], plan: Callable[[Mapping[Path, Size]], Runner]
    ) -> Runner | None:
        """Plan with sizes for those of the counts at `paths` that vary, if any do."""
        outline = _outline(key), tuple(paths)
        with self._lock:
            if self._num_ranges >= MAX_RANGES:
                self._forms, self._num_ranges = {}, 0
            if outline not in self._forms:  # a new dict, since `from_range` takes no lock
                others = list(self._forms.items())[1 - MAX_FORMS :]
                self._forms = dict([*others, (outline, _Form(paths, key))])
            form = self._forms[outline]
            if not form.learn(key):
                return None
            self._num_ranges += 1
            varying, (split, ranges) = form.varying, form.ranged
        place, counts = split(key)
        trace = Trace()
        run, sizes = plan(dict(zip(varying, map(trace.input, counts), strict=True)))
        new = _Range(run, trace.compile(sizes))
        while place is not None and (found := ranges.setdefault(place, new)) is not new:
            ranges, place = found.exits, found.replay(*counts)[0]
        self.add(key, runner := (run, new.replay(*counts)[1]))
        return runner


def _outline(key: Any) -> Hashable:
    return tuple(map(_outline, key)) if isinstance(key, tuple) else None


def _splitter(example: Any, paths: Sequence[Path]) -> Callable[[Any], Any]:
    """A function from a key to `(all else, the ints at paths)`, or to None if it has no such."""
    rest: list[str] = []

    def target(value: Any, path: Path) -> str:
        if any(len(other) > len(path) and other[: len(path)] == path for other in paths):
            return f"({_listed(target(item, (*path, i)) for i, item in enumerate(value))})"
        if path not in paths:
            rest.append(_name(path))
        return _name(path)

    counts = [*map(_name, paths)]
    code = f"""
def split(key):
    try:
        {target(example, ())} = key
    except (TypeError, ValueError):
        return None
    if {"".join(f"type({count}) is " for count in counts) or "int is "}int:
        return ({_listed(rest)}), ({_listed(counts)})
"""
    names: dict[str, Any] = {}
    exec(compile(code, "<a key's counts>", "exec"), names)
    return names["split"]


def _name(path: Path) -> str:
    return "_".join(["key", *map(str, path)])


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)
