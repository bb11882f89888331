"""Integers that record what is done with them, so that one plan can serve a range of sizes.

An op is checked and planned once with a `Size` for each count that varies. Arithmetic on it is
noted, and each comparison becomes a guard. Whatever needs a plain int, such as a kernel's constant
or a dict's key, pins it to the value that it has. The notes compile to a function that checks the
guards for other counts, and redoes just the arithmetic that the launches depend on.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

MAX_REMEMBERED = 4096  # answers of one `of_sizes` function

Replay: TypeAlias = Callable[..., tuple[Hashable | None, Any]]
"""From the counts to `(None, result)`, or to `(exit, None)`, which tells the guard that failed."""

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


class _Line(NamedTuple):
    code: str
    defines: str | None  # a guard defines nothing
    uses: list[str]


class Trace:
    """The notes of one call."""

    def __init__(self) -> None:
        self._inputs: list[Size] = []
        self._lines: list[_Line] = []
        self._known: dict[str, Size | None] = {}  # expressions and guards, by their code
        self._constants: dict[str, Any] = {"new_tuple": tuple.__new__}
        self.is_open = True

    def input(self, value: int) -> "Size":
        self._inputs.append(Size(self, f"n{len(self._inputs)}", value))
        return self._inputs[-1]

    def derive(self, pattern: str, value: int, *operands: Any) -> int:
        """The size that has `value` here, and is `pattern.format(*operands)` in general."""
        code, uses = self._render_all(pattern, operands)
        if not uses:
            return value
        if code not in self._known:
            size = self._known[code] = Size(self, f"t{len(self._lines)}", value)
            self._lines.append(_Line(f"{size.name} = {code}", size.name, uses))
        return self._known[code]  # type: ignore[return-value]

    def guard(self, pattern: str, outcome: bool, *operands: Any) -> None:
        code, uses = self._render_all(pattern, operands)
        self._add_guard(f"if {'not ' * outcome}{code}", str(len(self._lines)), uses)

    def switch(self, pattern: str, outcome: Hashable, *operands: Any) -> None:
        """A guard with an exit for each other outcome."""
        code, uses = self._render_all(pattern, operands)
        expected = self._constant(outcome)
        test = f"if (outcome := {code}) not in ({expected},)"  # tries `is` first
        self._add_guard(test, f"({len(self._lines)}, outcome)", uses)

    def _add_guard(self, test: str, exit: str, uses: list[str]) -> None:
        if uses and test not in self._known:
            self._known[test] = None
            self._lines.append(_Line(f"{test}: return {exit}, None", None, uses))

    def _render_all(self, pattern: str, operands: Sequence[Any]) -> tuple[str, list[str]]:
        uses: list[str] = []
        code = pattern.format(*(self._render(operand, uses) for operand in operands))
        if uses and not self.is_open:
            raise RuntimeError("a plan has kept a size in a place where no later call can renew it")
        return code, uses

    def _render(self, value: Any, uses: list[str]) -> str:
        """Code for a size, or for nested tuples of sizes and anything else."""
        if not any(not size.is_pinned for size in _sizes_in(value)):
            return self._constant(plain(value))
        if type(value) is Size:
            uses.append(value.name)
            return value.name
        items = f"({''.join(self._render(item, uses) + ', ' for item in value)})"
        is_named = hasattr(value, "_fields")
        return f"new_tuple({self._constant(type(value))}, {items})" if is_named else items

    def _constant(self, value: Any) -> str:
        if type(value) is int:
            return f"({value})"
        self._constants[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def compile(self, result: Any) -> Replay:
        """Ends the trace. Arithmetic that neither a guard nor `result` needs is dropped."""
        code, uses = self._render_all("return None, {}", [result])
        lines, needed = [code], set(uses)
        for line in reversed(self._lines):
            if line.defines is None or line.defines in needed:
                lines.append(line.code)
                needed.update(line.uses)
        lines.append(f"def replay({', '.join(size.name for size in self._inputs)}):")
        names, self.is_open = self._constants, False
        self._constants, self._lines, self._known = {}, [], {}
        exec(compile("\n ".join(reversed(lines)), "<a range's sizes>", "exec"), names)
        return names["replay"]


def _arithmetic(symbol: str, function: Any, identity: int | None = None) -> Any:
    """An operator and its reflection. With the `identity` on its right, it changes nothing."""

    def forward(self: "Size", other: Any) -> Any:
        return _combine(symbol, function, identity, self, other)

    def reflected(self: "Size", other: Any) -> Any:
        return _combine(symbol, function, identity, other, self)

    return forward, reflected


def _combine(symbol: str, function: Any, identity: int | None, left: Any, right: Any) -> Any:
    size, other = (left, right) if type(left) is Size else (right, left)
    if not isinstance(other, int):  # a float, or a sequence to repeat
        return function(*(int(x) if x is size else x for x in (left, right)))
    if type(other) is int and other == identity and (other is right or symbol in "+*"):
        return size
    if type(other) is int and other == 0 and symbol == "*":
        return 0
    trace = varying((left, right)) or size.trace
    return trace.derive(f"{{}} {symbol} {{}}", function(plain(left), plain(right)), left, right)


def _comparison(symbol: str, function: Any) -> Any:
    def compare(self: "Size", other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        outcome = function(self.value, plain(other))
        if other is not self:
            trace = varying((self, other)) or self.trace
            trace.guard(f"{{}} {symbol} {{}}", outcome, self, other)
        return outcome

    return compare


class Size:
    """An int, to any code that asks, whose value may differ in later calls."""

    __slots__ = ("is_pinned", "name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: int) -> None:
        self.trace, self.name, self.value, self.is_pinned = trace, name, value, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A real subclass would give its value to C functions unnoticed."""
        return int

    def __index__(self) -> int:
        self.trace.switch("{}", self.value, self)
        self.is_pinned = True
        return self.value

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> int:
        return self.trace.derive("-{}", -self.value, self)

    def __abs__(self) -> int:
        return self.trace.derive("abs({})", abs(self.value), self)

    def __truediv__(self, other: Any) -> float:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> float:
        return other / int(self)

    def __divmod__(self, other: Any) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[int, int]:
        return other // self, other % self

    def bit_length(self) -> int:
        return self.trace.derive("{}.bit_length()", self.value.bit_length(), self)

    def bit_count(self) -> int:
        return self.trace.derive("{}.bit_count()", self.value.bit_count(), self)

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)


def _sizes_in(value: Any) -> Iterator[Size]:
    if type(value) is Size:
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _sizes_in(item)


def is_between(least: int, count: Any, limit: int) -> bool:
    """`least <= count < limit`, as one guard."""
    outcome = bool(least <= plain(count) < limit)
    if trace := varying(count):
        trace.guard("{} <= {} < {}", outcome, least, count, limit)
    return outcome


def is_size(value: object) -> bool:
    return type(value) is Size


def plain(value: Any) -> Any:
    """Nested tuples with each size as its present value. That pins nothing."""
    if type(value) is Size:
        return value.value
    if isinstance(value, tuple) and any(True for _ in _sizes_in(value)):
        return tuple.__new__(type(value) if hasattr(value, "_fields") else tuple, map(plain, value))
    return value


def varying(value: Any) -> Trace | None:
    """The trace of the sizes in nested tuples, unless all are plain or pinned."""
    return next((size.trace for size in _sizes_in(value) if not size.is_pinned), None)


def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    answer = function(*plain(arguments))
    if trace := varying(arguments):
        pattern = f"{{}}({', '.join(['{}'] * len(arguments))})"
        if type(answer) is int:
            return trace.derive(pattern, answer, function, *arguments)
        trace.switch(pattern, answer, function, *arguments)
    return answer


def gcd(*values: int) -> int:
    """`math.gcd`, which would pin them."""
    is_traced = Size in map(type, values)
    return _call(math.gcd, values) if is_traced else math.gcd(*values)


def of_sizes(function: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """For a pure function that needs plain ints, as one does that computes in floats.

    Later calls run it again, or recall its answer. An int that it gives varies with the sizes; any
    other answer, such as a choice of tiles, holds the range to the sizes that get the same one.
    Arguments are hashable and positional, with sizes only in tuples.
    """
    remembered = functools.lru_cache(MAX_REMEMBERED)(function)
    return functools.wraps(function)(lambda *arguments: _call(remembered, arguments))  # type: ignore[return-value]
