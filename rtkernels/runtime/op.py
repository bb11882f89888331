"""The declaration of an op, and the path that every call takes."""

import contextvars
import dataclasses
import inspect
import re
import threading
import typing
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from rtkernels.runtime import plan, tree
from rtkernels.runtime.annotations import Converter, converter_for
from rtkernels.runtime.device import Device
from rtkernels.runtime.kernel import Launch
from rtkernels.runtime.plugins import NeedsTracing, Plugins, Runner, Tracer
from rtkernels.runtime.spec import Array, Spec

MAX_PLANS_PER_OP = 1024

REGISTRY: dict[str, type["Op"]] = {}
"""Every declared op, by module and class name."""

INTERCEPTOR: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("op", default=None)
"""While set, gets this thread's calls instead of their being run."""


@typing.dataclass_transform(frozen_default=True)
class Op:
    """Base of every op's declaration: annotated arguments, a `check` and a `plan`.

    Both steps see arrays as `Spec`s, and never data, a framework or a GPU. Arguments are held to
    their annotations first. `Subclass.call(...)` then runs the op on any framework's arrays,
    eagerly or traced.

    Attributes:
        in_place: For an argument that the op writes, the one it may share its memory with, such as
            `{"out": "x"}`. Any other overlap with a written array is refused.
    """

    in_place: ClassVar[Mapping[str, str]] = {}

    _name: ClassVar[str]
    _key: ClassVar[str]
    _converters: ClassVar[dict[str, Converter]]
    _signature: ClassVar[inspect.Signature]
    _runners: ClassVar[dict[Hashable, Runner]]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        hints = typing.get_type_hints(cls)
        cls._name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).strip("_").lower()
        cls._key = f"{cls.__module__}.{cls.__qualname__}"
        cls._converters = {field.name: converter_for(hints[field.name]) for field in fields}
        cls._signature = inspect.signature(cls)
        cls._runners = {}
        REGISTRY[cls._key] = cls

    def check(self) -> Any:
        """Raise for wrong arguments, and describe the results: a `Spec`, or a tuple of them.

        Returning an argument says that the op writes it; it may write no other. A tuple may hold
        None. Sizes may be symbolic here, and strides and alignment not yet known.
        """
        raise NotImplementedError

    def plan(self, results: Any, device: Device, /) -> Iterable[Launch]:
        """The launches that compute `results`, in order. Not called if all results are empty."""
        raise NotImplementedError

    def index_ranges(self) -> Iterable[tuple[Spec, int | None, int | None]]:
        """For `RTKERNELS_CHECK=1`: index arrays with their least and greatest valid entry."""
        return ()

    @classmethod
    def call(cls, *arguments: Any, **options: Any) -> Any:
        """Run the op. Arguments are the declaration's fields, by position or by name."""
        tracer = Plugins.active_tracer()
        if tracer is not None:
            return tracer(cls, (arguments, tuple(options.items())))
        if options or len(arguments) != len(cls._converters):
            arguments = in_field_order(cls, arguments, options)
        arrays: list[Array] = []
        addresses: list[int] = []
        try:
            key = _read(arguments, arrays, addresses)
        except NeedsTracing as redirection:
            return redirection.tracer(cls, (arguments, ()))
        interceptor = INTERCEPTOR.get()
        if interceptor is not None:
            return interceptor(cls, arguments)
        try:
            runner = cls._runners.get(key)
        except TypeError:  # An unhashable option. Checking the call says which.
            plan.describe_call(cls, arguments)
            raise
        return (runner or _new_runner(cls, key, arguments))(arrays, addresses)


def in_field_order(op: type[Op], arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """One value per field, with defaults filled in."""
    bound = op._signature.bind(*arguments, **options)
    bound.apply_defaults()
    return tuple(bound.arguments.values())


_NESTED: Any = object()
_PLAIN: Any = object()
_READERS: dict[type, Any] = {}  # by type of argument: its framework's `read`, _NESTED or _PLAIN
_runners_lock = threading.Lock()


def _find_reader(kind: type) -> Any:
    if issubclass(kind, (tuple, list, tree.Bundle)):
        return _NESTED
    framework = Plugins.framework_for(kind)
    return framework.read if framework else _PLAIN


def _read(values: Sequence[Any], arrays: list[Array], addresses: list[int]) -> Hashable:
    """Collect the arrays among `values`, and give a key for all that a plan depends on."""
    key: list[Any] = []
    for value in values:
        if value is not None:
            try:
                reader = _READERS[type(value)]
            except KeyError:
                reader = _READERS[type(value)] = _find_reader(type(value))
            if reader is _NESTED:
                value = type(value), _read(tree.children(value), arrays, addresses)
            elif reader is not _PLAIN:
                arrays.append(value)
                value = reader(value, addresses)
        key.append(value)
    return tuple(key)


def _new_runner(op: type[Op], key: Hashable, arguments: Sequence[Any]) -> Runner:
    framework, call, arrays = plan.describe_call(op, arguments)
    runner = framework.bind(call, arrays)
    with _runners_lock:
        if len(op._runners) >= MAX_PLANS_PER_OP:
            del op._runners[next(iter(op._runners))]
        op._runners[key] = runner
    return runner
