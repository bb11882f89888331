"""Turns a kernel into one self-contained source text.

Headers are pasted in, so a compile cache that hashes the text notices an edited header, and
`#line` directives keep compiler messages pointing at the original files.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from rtkernels.runtime.errors import CompileError
from rtkernels.runtime.kernel import Kernel

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED_KERNELS = _PACKAGE / "kernels_cu"  # a checkout has the folder beside the package
KERNELS = _INSTALLED_KERNELS if _INSTALLED_KERNELS.is_dir() else _PACKAGE.parent / "kernels_cu"
PTX_WRAPPERS = KERNELS / "common" / "ptx"

SHARED_UNIT_BYTES = 256
SHARED_PROBE = "shared_size_probe"

_INCLUDE = re.compile(r'\s*#\s*include\s+"([^"]+)"')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_SHARED = re.compile(r"^(struct\s+(alignas\([^)]*\)\s+)?|using\s+)Shared\b", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Source:
    """A kernel file with its includes pasted in, still without its constants."""

    prelude: str  # the element types, which constants may name
    body: str
    declarations: str  # prelude and body without comments
    uses_shared: bool
    waits_for_prior_kernel: bool  # and so may be launched before that kernel has ended


class _Includer:
    """Pastes each file in once, like `#pragma once`."""

    def __init__(self, headers: dict[str, str], ptx_wrappers: Path) -> None:
        self.headers = headers
        self.ptx_wrappers = ptx_wrappers
        self.seen: set[str] = set()

    def include(self, name: str, folder: Path, origin: str) -> str:
        if name in self.headers:
            label, text = name, self.headers[name]
        else:
            path = self._find(name, folder, origin)
            label, text, folder = _label(path), path.read_text("utf-8-sig"), path.parent
        if label in self.seen:
            return ""
        self.seen.add(label)
        return "\n".join(self._expand(label, text, folder))

    def _find(self, name: str, folder: Path, origin: str) -> Path:
        path = (folder / name if (folder / name).is_file() else KERNELS / name).resolve()
        if path.parent == PTX_WRAPPERS:
            path = self.ptx_wrappers / path.name
        if not path.is_file():
            raise CompileError(f"{origin}: there is no file {name} (looked for {path})")
        return path

    def _expand(self, label: str, text: str, folder: Path) -> Iterator[str]:
        quoted = json.dumps(label, ensure_ascii=False)
        yield f"#line 1 {quoted}"
        for number, line in enumerate(text.splitlines(), start=1):
            if included := _INCLUDE.match(line):
                yield self.include(included[1], folder, f"{label}({number})")
                yield f"#line {number + 1} {quoted}"
            else:
                yield "" if line.strip() == "#pragma once" else line


def _label(path: Path) -> str:
    """Our files go by short names, so that every install shares one compile cache."""
    for root in (KERNELS, _PACKAGE):
        if path.is_relative_to(root):
            return path.relative_to(root.parent).as_posix()
    return str(path)


@functools.cache
def _read(file: str, headers: tuple[tuple[str, str], ...], ptx_wrappers: Path) -> Source:
    includer = _Includer(dict(headers), ptx_wrappers)
    prelude = includer.include("common/types.cuh", KERNELS, "kernel")
    body = includer.include(file, KERNELS, "kernel")
    declarations = _COMMENT.sub("", prelude + "\n" + body)
    own_code = _COMMENT.sub("", (KERNELS / file).read_text("utf-8-sig"))
    return Source(
        prelude=prelude,
        body=body,
        declarations=declarations,
        uses_shared=_SHARED.search(declarations) is not None,
        waits_for_prior_kernel="wait_for_prior_kernel()" in own_code,
    )


def read(kernel: Kernel, ptx_wrappers: Path = PTX_WRAPPERS) -> Source:
    """A kernel's files, read once per process. The simulator brings its own PTX wrappers."""
    return _read(kernel.file, kernel.headers, ptx_wrappers)


@functools.cache
def digest() -> str:
    """Changes with any of our kernel files."""
    texts = (path.read_bytes() for path in sorted(KERNELS.rglob("*.cu*")))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:12]


def _declare_constants(kernel: Kernel) -> Iterator[str]:
    declared_enums = set()
    for name, value in kernel.constants.items():
        if not name.isidentifier():
            raise ValueError(f"{name!r} cannot be the name of a kernel's constant")
        if hasattr(value, "cuda_name"):  # a dtype, or a type of code
            yield f"using {name} = {value.cuda_name};"
        elif isinstance(value, enum.Enum):
            kind = type(value)
            if kind not in declared_enums:
                declared_enums.add(kind)
                yield f"enum class {kind.__name__} {{ {', '.join(kind.__members__)} }};"
            yield f"constexpr auto {name} = {kind.__name__}::{value.name};"
        elif isinstance(value, bool):
            yield f"constexpr bool {name} = {str(value).lower()};"
        elif isinstance(value, int):
            yield f"constexpr auto {name} = {value:d};"
        else:
            raise TypeError(f"constant {name} is {value!r}; expected a bool, int, dtype or enum")


def assemble(kernel: Kernel, params_bytes: int, ptx_wrappers: Path = PTX_WRAPPERS) -> str:
    """The whole text of one variant."""
    source = read(kernel, ptx_wrappers)
    parts = [source.prelude, '#line 1 "constants"', *_declare_constants(kernel), source.body]
    parts.append(
        f'static_assert(sizeof(Params) == {params_bytes}, "Params is not a plain struct");'
    )
    if source.uses_shared:
        # Only the compiler knows sizeof(Shared). An empty kernel's launch bound carries it to the
        # host as a function attribute, which can be read even during a graph capture.
        units = f"(sizeof(Shared) + {SHARED_UNIT_BYTES - 1}) / {SHARED_UNIT_BYTES}"
        parts.append(f'extern "C" __global__ void __launch_bounds__({units}) {SHARED_PROBE}() {{}}')
    return "\n".join(parts) + "\n"
