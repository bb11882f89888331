"""Calls as the command line takes them, such as `rmsnorm(bfloat16[64, 4096], eps=1e-5)`."""

import ast
import dataclasses
import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import rtkernels
from rtkernels.runtime import DType, Spec, settings

TOKENS = "tokens"  # a size that takes one value after another
RANDOM_VALUES = 1_000_003  # which repeat in a larger array: a prime, so that no two rows are equal
_OPERATORS = {ast.Add: operator.add, ast.Mult: operator.mul, ast.Mod: operator.mod}


@dataclasses.dataclass(frozen=True)
class CallText:
    """Its arguments are literals, tuples, public names, `dtype[shape]` and further calls."""

    text: str
    tokens: int = 1

    def __str__(self) -> str:
        return f"{self.text} with {self.tokens} tokens" if self.has_tokens else self.text

    def _parse(self) -> ast.Call:
        try:
            expression = ast.parse(self.text.strip(), mode="eval").body
        except SyntaxError:
            expression = None
        if not isinstance(expression, ast.Call):
            raise ValueError(f"{self.text!r} is not a call like 'rmsnorm(bfloat16[64, 4096])'")
        return expression

    @property
    def has_tokens(self) -> bool:
        return any(isinstance(n, ast.Name) and n.id == TOKENS for n in ast.walk(self._parse()))

    def on_specs(self) -> Any:
        return self._evaluate(self._parse(), lambda spec, fill: spec)

    def on_arrays(self) -> Any:
        """Floats are random. Integers count up from 0, before any `+`, `*` and `%` after them."""
        rng = np.random.default_rng(0)

        def make(spec: Spec, fill: Callable[[Any], Any]) -> Any:
            if "int" in spec.dtype:
                values: Any = np.arange(spec.size)
            else:
                values = rng.normal(scale=0.5, size=min(spec.size, RANDOM_VALUES))
            return _to_device(np.resize(fill(values).astype(spec.dtype.value), spec.shape))

        return self._evaluate(self._parse(), make)

    def _evaluate(self, root: ast.expr, make: Callable[[Spec, Callable[[Any], Any]], Any]) -> Any:
        def evaluate(node: ast.expr) -> Any:
            if isinstance(node, ast.Call):
                options = {str(keyword.arg): evaluate(keyword.value) for keyword in node.keywords}
                return _find(ast.unparse(node.func))(*map(evaluate, node.args), **options)
            if isinstance(node, (ast.Subscript, ast.BinOp)):
                return make(*array(node))
            if isinstance(node, (ast.Tuple, ast.List)):
                return tuple(map(evaluate, node.elts))
            if (name := ast.unparse(node).removeprefix("rk.")) in (TOKENS, *rtkernels.__all__):
                return self.tokens if name == TOKENS else _find(name)
            try:
                return ast.literal_eval(node)
            except ValueError:
                raise _not_understood(node) from None

        def size_of(node: ast.expr) -> Any:
            if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](size_of(node.left), size_of(node.right))
            return evaluate(node)

        def array(node: ast.expr) -> tuple[Spec, Callable[[Any], Any]]:
            if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
                (spec, fill), operand = array(node.left), evaluate(node.right)
                if isinstance(operand, (int, float)):
                    return spec, lambda values: _OPERATORS[type(node.op)](fill(values), operand)
            if not isinstance(node, ast.Subscript):
                raise _not_understood(node)
            sizes = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            shape = tuple(map(size_of, sizes))
            if not all(isinstance(size, int) and size >= 0 for size in shape):
                raise ValueError(f"{ast.unparse(node)} has a size that is not a whole number")
            return Spec(shape, DType(ast.unparse(node.value))), lambda values: values

        return evaluate(root)


def _not_understood(node: ast.expr) -> ValueError:
    return ValueError(f"{ast.unparse(node)} is neither a literal nor dtype[shape]")


def _to_device(array: Any) -> Any:
    if settings.simulate():
        return array
    from rtkernels.backends.cuda.libraries import cupy

    return cupy.asarray(array.view(f"uint{8 * array.itemsize}")).view(array.dtype)  # FP8 too


def _find(name: str) -> Any:
    """One of our public names, or the user's own from the current folder."""
    own = name.removeprefix("rk.")
    if own.partition(".")[0] in rtkernels.__all__:
        name = f"rtkernels:{own}"
    elif "" not in sys.path:
        sys.path.append("")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"found no op {own}: {error}") from None
