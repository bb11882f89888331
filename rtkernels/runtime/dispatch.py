"""The path that every call takes: from its arguments to a key, and from the key to a runner."""

import contextvars
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rtkernels.runtime import plan, settings, tree
from rtkernels.runtime.interfaces import Framework, NeedsTracing, Runner, Tracer
from rtkernels.runtime.plan_cache import Path
from rtkernels.runtime.sizes import Size
from rtkernels.runtime.spec import Array

if TYPE_CHECKING:
    from rtkernels.runtime.op import Op

INTERCEPTOR: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("op", default=None)
"""While set, gets this thread's calls instead of their being run."""

_READERS: dict[type, Callable[[Any, list[Array], list[int]], Hashable]] = {}

framework_for: Callable[[type], Framework | None]
active_tracer: Callable[[], Tracer | None]


def use_frameworks(
    find_framework: Callable[[type], Framework | None], find_tracer: Callable[[], Tracer | None]
) -> None:
    """The package says once how arrays are recognised, since a call brings nothing but them."""
    global framework_for, active_tracer
    framework_for, active_tracer = find_framework, find_tracer


def describe_call(
    op: type["Op"], arguments: Sequence[Any]
) -> tuple[Framework, plan.Call, list[Array]]:
    return plan.check_arrays(op, arguments, framework_for)


def read_arguments(values: Sequence[Any], arrays: list[Array], addresses: list[int]) -> Any:
    """Collect the arrays among `values`, and give a key for all that a plan depends on."""
    key = []
    for value in values:
        reader = _READERS.get(type(value)) or _find_reader(type(value))
        key.append(reader(value, arrays, addresses))
    return tuple(key)


def read_call(
    op: type["Op"], arguments: Sequence[Any], arrays: list[Array], addresses: list[int]
) -> tuple[Any, ...]:
    """The key that a warm call makes, in which plain fields stand as they are."""
    keys = read_arguments(arguments, arrays, addresses)
    fields = zip(op._fields.values(), arguments, keys, strict=True)
    return tuple(value if field.is_plain else key for field, value, key in fields)


def _read_plain(value: Any, arrays: list[Array], addresses: list[int]) -> Hashable:
    return value


def _read_number(value: Any, arrays: list[Array], addresses: list[int]) -> Any:
    """4.0 equals 4, and True equals 1, but a field that takes either may plan them apart."""
    return type(value), value


def _read_nested(value: Any, arrays: list[Array], addresses: list[int]) -> Any:
    return type(value), read_arguments(tree.children(value), arrays, addresses)


def _find_reader(kind: type) -> Callable[[Any, list[Array], list[int]], Hashable]:
    if issubclass(kind, (tuple, list, tree.Bundle)):
        return _READERS.setdefault(kind, _read_nested)
    if kind in (bool, float):
        return _READERS.setdefault(kind, _read_number)
    framework = framework_for(kind)
    return _READERS.setdefault(kind, framework.read if framework else _read_plain)


def _cold_call(op: type["Op"], arguments: tuple[Any, ...]) -> Any:
    """Any call that has no runner yet, or is not to be run."""
    arrays: list[Array] = []
    addresses: list[int] = []
    try:
        key = read_call(op, arguments, arrays, addresses)
    except NeedsTracing as redirection:
        return redirection.tracer(op, arguments)
    if interceptor := INTERCEPTOR.get():
        return interceptor(op, arguments)
    framework, call, _ = describe_call(op, arguments)
    runner = None
    if framework.plans_ranges and op._plans_ranges and not settings.check_indices():
        runner = _plan_range(op, arguments, key, arrays)
    if runner is None:
        op._plans.add(key, runner := framework.bind(call, arrays))
    run, sizes = runner
    return run(arrays, addresses, sizes)


def _plan_range(
    op: type["Op"], arguments: tuple[Any, ...], key: Any, arrays: list[Array]
) -> Runner | None:
    paths: list[Path] = []

    def note(path: Path, count: int) -> int:
        paths.append(path)
        return count

    def plan_with(sizes: Mapping[Path, Size]) -> Runner:
        framework, call, _ = describe_call(op, _map_counts(sizes.get, arguments, key, ()))
        return framework.bind(call, arrays)

    _map_counts(note, arguments, key, ())
    return op._plans.add_range(key, paths, plan_with)


def _map_counts(
    function: Callable[[Path, int], Any], values: Sequence[Any], keys: Any, path: Path
) -> tuple[Any, ...]:
    """Arguments with `function(its place in the key, it)` for each count."""

    def map_one(value: Any, key: Any, path: Path) -> Any:
        if type(value) is int:
            return function(path, value)
        if isinstance(value, (tuple, list, tree.Bundle)):
            children = _map_counts(function, tree.children(value), key[1], (*path, 1))
            return value._from_children(children) if isinstance(value, tree.Bundle) else children
        framework = framework_for(type(value))
        if framework is None or not framework.plans_ranges or not isinstance(key, tuple):
            return value
        shape, strides = (
            key[part] and [function((*path, part, i), count) for i, count in enumerate(key[part])]
            for part in range(2)
        )
        return plan.Resized(value, shape, strides)

    pairs = enumerate(zip(values, keys, strict=True))
    return tuple(map_one(value, key, (*path, index)) for index, (value, key) in pairs)


# A warm call is `read_arguments` and a look-up, written out for an op's own fields. That gives it
# a real signature, and takes a tenth off the host time of a small op.
_CALL = """
def make_call(_op, _runners, _from_range, _type=type):
    def call({fields}):
        _tracer = active_tracer()
        if _tracer is not None:
            return _tracer(_op, ({fields},))
        _arrays, _addresses = [], []
        try:
            _key = {keys},
            _run, _sizes = _runners.get(_key) or _from_range(_key)
        except (KeyError, TypeError, NeedsTracing):  # a new type, no plan, or an unhashable option
            _run = None
        if _run is None or INTERCEPTOR.get() is not None:
            return _cold_call(_op, ({fields},))
        return _run(_arrays, _addresses, _sizes)
    return call
"""
_READ_FIELD = "None if {0} is None else _READERS[_type({0})]({0}, _arrays, _addresses)"


def entry_point(op: type["Op"]) -> Callable[..., Any]:
    """The op's `call`."""
    keys = [
        name if field.is_plain else _READ_FIELD.format(name) for name, field in op._fields.items()
    ]
    code = _CALL.format(fields=", ".join(op._fields), keys=", ".join(keys))
    defined: dict[str, Any] = {}
    exec(compile(code, f"<{op.__name__}.call>", "exec"), globals(), defined)
    call = defined["make_call"](op, op._plans.runners, op._plans.from_range)
    call.__defaults__ = op.__init__.__defaults__
    call.__qualname__ = f"{op.__qualname__}.call"
    return call
