"""The path that every call takes: from its arguments to a key, and from the key to a runner."""

import contextvars
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from rtkernels.runtime import plan, tree
from rtkernels.runtime.interfaces import Framework, NeedsTracing, Runner, Tracer
from rtkernels.runtime.spec import Array

if TYPE_CHECKING:
    from rtkernels.runtime.op import Op

MAX_PLANS_PER_OP = 1024

INTERCEPTOR: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("op", default=None)
"""While set, gets this thread's calls instead of their being run."""

_READERS: dict[type, Callable[[Any, list[Array], list[int]], Hashable]] = {}
_runners_lock = threading.Lock()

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
    runner = framework.bind(call, arrays)
    remember(op._runners, key, runner)
    return runner(arrays, addresses)


def remember(runners: dict[Hashable, Runner], key: Hashable, runner: Runner) -> None:
    """Add to a bounded cache, from which the oldest goes first."""
    with _runners_lock:
        if len(runners) >= MAX_PLANS_PER_OP:
            del runners[next(iter(runners))]
        runners[key] = runner


# A warm call is `read_arguments` and a look-up, written out for an op's own fields. That gives it
# a real signature, and takes a tenth off the host time of a small op.
_CALL = """
def make_call(_op, _runners, _type=type):
    def call({fields}):
        _tracer = active_tracer()
        if _tracer is not None:
            return _tracer(_op, ({fields},))
        _arrays, _addresses = [], []
        try:
            _runner = _runners[{keys},]
        except (KeyError, TypeError, NeedsTracing):  # TypeError: an option cannot be hashed
            _runner = None
        if _runner is None or INTERCEPTOR.get() is not None:
            return _cold_call(_op, ({fields},))
        return _runner(_arrays, _addresses)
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
    call = defined["make_call"](op, op._runners)
    call.__defaults__ = op.__init__.__defaults__
    call.__qualname__ = f"{op.__qualname__}.call"
    return call
