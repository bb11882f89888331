"""Functions as ops of `torch.library`. An op's schema is its function's signature."""

import functools
import inspect
import string
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# torch's own `infer_schema` lacks generators, nested lists and optional ones.
TYPES: dict[Any, str] = {
    None: "()",
    bool: "bool",
    bool | None: "bool?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    torch.Generator | None: "Generator?",
    Sequence[int]: "int[]",
    Sequence[Sequence[int]]: "int[][]",
    tuple[list[int], list[int]]: "(int[], int[])",
    Tensor: "Tensor{}",
    Tensor | None: "Tensor{}?",
    Sequence[Tensor]: "Tensor{}[]",
    Sequence[Tensor] | None: "Tensor[]?",
    list[Tensor]: "Tensor[]",
    list[Tensor | None]: "Tensor?[]",
}
OUT_NAMES = "out", "output", "out_feats"

_OURS = torch.library.Library("rtkernels_compat", "FRAGMENT")


def define(
    library: torch.library.Library,
    name: str,
    function: Callable[..., Any],
    written: Collection[str] = (),
    *,
    gives_nothing: bool = False,
    ignored: Sequence[str] = (),
    keeps_weights: bool = False,
) -> Any:
    """`ignored` declares last arguments that the function does not get."""
    signature, arguments = inspect.signature(function), []
    for parameter, letter in zip(signature.parameters.values(), string.ascii_letters, strict=False):
        kind = TYPES[parameter.annotation].format(f"({letter}!)" * (parameter.name in written))
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        arguments.append(f"{kind} {parameter.name}{default}")
    result = None if gives_nothing else signature.return_annotation
    # What is kept may not lie in the pool of a graph that Inductor captures.
    tags = [torch.Tag.pt2_compliant_tag] + [torch.Tag.cudagraph_unsafe] * keeps_weights
    schema = f"{name}({', '.join([*arguments, *ignored])}) -> {TYPES[result].format('')}"
    library.define(schema, tags=tags)

    def run(*values: Any) -> Any:
        value = function(*values[: len(arguments)])
        return None if result is None else value

    library.impl(name, run, "CompositeExplicitAutograd")
    fake = (lambda *values: None) if result is None else run
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


def opaque(function: Function) -> Function:
    """Hide a function from `torch.compile`, which would else repeat its conversions at each call.

    It may write only to an argument of `OUT_NAMES`, which it then returns, perhaps in a list.
    """
    names = list(inspect.signature(function).parameters)
    out_name = next((name for name in names if name in OUT_NAMES), "")
    op = define(_OURS, function.__name__.lstrip("_"), function, keeps_weights=True)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False), **kwargs)
        out = arguments.pop(out_name, None)
        result = op(**arguments)
        if out is None:
            return result
        return [out.copy_(result[0])] if isinstance(result, list) else out.copy_(result)

    return cast(Function, call)
