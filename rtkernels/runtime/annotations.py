"""Holds an op's arguments to the annotations of its declaration."""

import enum
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from rtkernels.runtime.dtypes import DType
from rtkernels.runtime.spec import Spec, one_of

_NAMES = {Spec: "an array", float: "a number", int: "an int", types.NoneType: "None"}


class _MismatchError(Exception):
    """The value is not of the annotated type."""


class Converter(NamedTuple):
    """Checks one argument, and turns names into members of enums."""

    convert: Callable[[Any], Any]
    expected: str
    is_choice: bool = False
    is_plain: bool = False  # never an array, nor anything that holds one

    def __call__(self, value: Any, name: str) -> Any:
        try:
            return self.convert(value)
        except _MismatchError:
            error = ValueError if self.is_choice and isinstance(value, str) else TypeError
            raise error(f"{name} is {_brief(value)}; expected {self.expected}") from None


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def _is_instance(kind: type, value: object) -> bool:
    """Numbers go by what they can do, which admits the symbolic ones of tracers."""
    if kind is int or kind is float:
        method = "__index__" if kind is int else "__float__"
        return hasattr(value, method) and not isinstance(value, bool)
    return isinstance(value, kind)


def _as_instance(kind: type, value: Any) -> Any:
    if not _is_instance(kind, value):
        raise _MismatchError
    return value


def _as_member(kind: type[enum.Enum], value: Any) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise _MismatchError from None


def _as_first_fit(options: list[Converter], value: Any) -> Any:
    for option in options:
        try:
            return option.convert(value)
        except _MismatchError:
            continue
    raise _MismatchError


def _as_tuple(items: list[Converter], any_length: bool, value: Any) -> Any:
    if not isinstance(value, tuple) or not (any_length or len(value) == len(items)):
        raise _MismatchError
    return tuple(items[i % len(items)].convert(item) for i, item in enumerate(value))


def converter_for(hint: Any) -> Converter:
    """Understands classes, enums, unions, tuples and Any."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return Converter(lambda value: value, "anything")
    if origin in (types.UnionType, typing.Union):
        options = [converter_for(argument) for argument in arguments]
        expected = one_of(option.expected for option in options)
        is_choice = any(option.is_choice for option in options)
        is_plain = all(option.is_plain for option in options)
        return Converter(functools.partial(_as_first_fit, options), expected, is_choice, is_plain)
    if origin is tuple:
        any_length = arguments[-1] is ...
        items = [converter_for(argument) for argument in arguments if argument is not ...]
        expected = "(" + ", ".join(i.expected for i in items) + (", ...)" if any_length else ")")
        return Converter(functools.partial(_as_tuple, items, any_length), expected)
    kind = origin or hint
    if not isinstance(kind, type):
        raise TypeError(f"{hint} cannot annotate an op's argument; for a choice, use an enum")
    if issubclass(kind, enum.Enum):
        expected = "a dtype" if kind is DType else one_of(repr(member.value) for member in kind)
        return Converter(
            functools.partial(_as_member, kind), expected, is_choice=True, is_plain=True
        )
    expected = _NAMES.get(kind, f"a {kind.__name__}")
    is_plain = kind in (bool, int, float, str, types.NoneType)
    return Converter(functools.partial(_as_instance, kind), expected, is_plain=is_plain)
