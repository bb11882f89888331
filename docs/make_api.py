"""Writes docs/api.md from the docstrings: `python -m docs.make_api`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import rtkernels as rk

PAGE = Path(__file__).with_name("api.md")
WIDTH = 100
PREFACE = """\
# API reference

Generated from the docstrings by `make docs`; `help()` shows each with an example. The
[conventions](conventions.md) hold for every op, and the named formats, such as `rk.FP8_GROUP`, have
[a table](quant.md#named-formats)."""


def public_names(module: ModuleType, prefix: str) -> Iterator[tuple[str, Any]]:
    """Those of the module itself, then those of its public submodules."""
    members = [(f"{prefix}.{name}", getattr(module, name)) for name in module.__all__]
    yield from ((name, value) for name, value in members if not inspect.ismodule(value))
    for name, value in members:
        if inspect.ismodule(value):
            yield from public_names(value, name)


def signature(name: str, function: Any) -> str:
    """Without annotations: the text says more, with shapes and dtypes."""
    empty = inspect.Parameter.empty
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=empty) for p in parameters if p.name not in ("self", "cls")]
    call = name + str(inspect.Signature(bare))
    return f"```text\n{textwrap.fill(call, WIDTH, subsequent_indent='    ')}\n```"


def markdown(docstring: str) -> str:
    summary, *rest = re.split(r"^([A-Z]\w+):\n", docstring, flags=re.MULTILINE)
    parts = [summary.strip()]
    for heading, indented in zip(rest[::2], rest[1::2], strict=True):
        text = textwrap.dedent(indented).strip()
        if heading in ("Args", "Attributes"):
            parts.append(re.sub(r"^(\w+(?:, \w+)*):", r"- `\1`:", text, flags=re.MULTILINE))
        elif heading != "Example":
            parts.append(f"**{heading}:** {text}")
    return "\n\n".join(parts)


def entry(name: str, value: Any, heading: str = "##") -> Iterator[str]:
    yield f"{heading} {name}"
    if inspect.isroutine(value) or (inspect.isclass(value) and "__init__" in vars(value)):
        yield signature(name, value)
    yield markdown(inspect.getdoc(value) or "")
    for member_name, member in vars(value).items() if inspect.isclass(value) else ():
        is_code = inspect.isroutine(member) or isinstance(member, property)
        if is_code and member.__doc__ and not member_name.startswith("_"):
            yield from entry(f"{name}.{member_name}", getattr(value, member_name), "###")


def page() -> str:
    names = {name: it for name, it in public_names(rk, "rk") if not isinstance(it, rk.Format)}
    index = ", ".join(f"[{name[3:]}](#{name.replace('.', '').lower()})" for name in names)
    entries = [part for name, value in names.items() for part in entry(name, value)]
    return "\n\n".join([PREFACE, textwrap.fill(index, WIDTH), *entries]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
