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

# Each section's title, and the packages whose names it has.
SECTIONS = {
    "Norms": ["ops.norm"],
    "Hyper-connections": ["ops.hyper"],
    "Activations": ["ops.activation"],
    "Rope": ["ops.rope"],
    "Attention": ["ops.attention", "ops.mla", "ops.sparse"],
    "KV cache": ["ops.kv_cache"],
    "Linear attention and Mamba-2": ["ops.recurrent"],
    "Matrix products (GEMM)": ["ops.linear"],
    "Quantization": ["ops.quant", "ops.common"],
    "Mixtures of experts": ["ops.moe"],
    "LoRA": ["ops.lora"],
    "Sampling": ["ops.sampling"],
    "Speculative decoding": ["ops.speculative"],
    "Serving": ["serving"],
    "Collectives": ["comm"],
    "Hugging Face models": ["transformers"],
    "Compiling, and your own ops": ["runtime", "backends"],
}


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


def members(cls: type) -> dict[str, Any]:
    """Its public methods and properties."""
    return {
        name: getattr(cls, name)
        for name, member in vars(cls).items()
        if inspect.isroutine(member) or isinstance(member, property)
        if member.__doc__ and not name.startswith("_")
    }


def entry(name: str, value: Any, heading: str = "###") -> Iterator[str]:
    yield f"{heading} {name}"
    if inspect.isroutine(value) or "__init__" in vars(value):
        yield signature(name, value)
    yield markdown(inspect.getdoc(value) or "")
    methods = []
    for member_name, member in members(value).items() if inspect.isclass(value) else ():
        text = " ".join(markdown(inspect.getdoc(member) or "").split())
        if isinstance(member, property):
            yield textwrap.fill(f"`.{member_name}`: {text}", WIDTH)
        elif list(inspect.signature(member).parameters) == ["self"]:
            yield textwrap.fill(f"`.{member_name}()`: {text}", WIDTH)
        else:
            methods += entry(f"{name}.{member_name}", member, "####")
    yield from methods


def section_of(value: Any) -> str:
    module = value.__module__.removeprefix("rtkernels.")
    (title,) = (title for title, packages in SECTIONS.items() if module.startswith(tuple(packages)))
    return title


def page() -> str:
    sections: dict[str, dict[str, Any]] = {title: {} for title in SECTIONS}
    for name, value in public_names(rk, "rk"):
        if not isinstance(value, rk.Format):
            sections[section_of(value)][name] = value
    index, parts = ["| Section | Names |", "|---|---|"], []
    for title, values in sections.items():
        links = (f"[{name.split('.')[-1]}](#{name.replace('.', '').lower()})" for name in values)
        index.append(f"| {title} | {', '.join(links)} |")
        parts += [f"## {title}", *(part for item in values.items() for part in entry(*item))]
    return "\n\n".join([PREFACE, "\n".join(index), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
