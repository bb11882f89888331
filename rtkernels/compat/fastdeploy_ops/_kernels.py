"""Launches the kernels in kernels/, which keep FastDeploy's own arrays as FastDeploy does.

Each becomes an `rk.Op` that its `Params` declares: see kernels/tensors.cuh for the fields' types.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import rtkernels as rk

FOLDER = Path(__file__).with_name("kernels")
THREADS = 256
MAX_BLOCKS = 2048  # for kernels whose threads take several items

_FIELD = re.compile(r"^  (const )?(\w+)(?:<(.*)>)?\s+(\w+);", re.MULTILINE)
_NUMBERS = dict(int=int, int64_t=int, Positive=int, float=float, bool=bool)
_DTYPES = dict(
    Ints=("bool", "int8", "uint8", "int32", "int64"), Reals=("float16", "bfloat16", "float32")
)


def launch(name: str, arguments: Mapping[str, Any] = {}, /, blocks: int = 1, **more: Any) -> None:
    """Run a kernel on those of a function's `locals()`, and of `more`, that it names."""
    op, values = _declare(name), {**arguments, **more}
    op.call(*[values.get(field.name) for field in op.fields], blocks)


def blocks_for(items: int) -> int:
    return min(-(-items // THREADS), MAX_BLOCKS)


class _Field(NamedTuple):
    const: str
    type: str
    marks: str
    name: str

    @property
    def annotation(self) -> Any:
        return _NUMBERS.get(self.type, rk.Spec | None if "OPTIONAL" in self.marks else rk.Spec)


class _DeclaredByParams:
    path: ClassVar[Path]
    fields: ClassVar[list[_Field]]
    slots: int
    blocks: int

    def check(self) -> tuple[rk.Spec, ...]:
        written = []
        for const, kind, marks, name in self.fields:
            value = getattr(self, name)
            if kind == "Positive" and value <= 0:
                raise ValueError(f"{name} is {value}; expected a positive number")
            if isinstance(value, rk.Spec):
                value.require(_DTYPES[kind], ("rows", "columns")[: max(value.ndim, 1)])
                if "PER_SLOT" in marks and value.shape[0] < self.slots:
                    raise ValueError(
                        f"{name} has {value.shape[0]} rows, but the batch has {self.slots} slots"
                    )
                written += [] if const else [value]
        return tuple(written)

    def plan(self, written: tuple[rk.Spec, ...], device: rk.Device) -> Iterator[rk.Launch]:
        params = {field.name: getattr(self, field.name) for field in self.fields}
        params |= {f.name: _elements(params[f.name]) for f in self.fields if f.type in _DTYPES}
        yield rk.Launch(rk.Kernel(self.path, THREADS=THREADS), grid=self.blocks, params=params)


def _elements(x: rk.Spec | None) -> dict[str, Any]:
    if x is None:
        rows = columns = row_step = column_step = width = 0
    else:
        (rows, columns), (row_step, column_step) = (*x.shape, 1)[:2], (*x.strides, 0)[:2]
        width = x.dtype.itemsize
    return dict(
        all=dict(
            data=x and x.view((), ()),
            rows=rows,
            columns=columns,
            row_bytes=row_step * width,
            column_bytes=column_step * width,
            width=width,
            is_bfloat16=x is not None and x.dtype == "bfloat16",
        )
    )


@functools.cache
def _declare(name: str) -> Any:
    path = FOLDER / f"{name}.cu"
    params = path.read_text().partition("struct Params {")[2].partition("};")[0]
    fields = [_Field(*parts) for parts in _FIELD.findall(params)]
    annotations = {field.name: field.annotation for field in fields} | dict(blocks=int)
    members = dict(path=path, fields=fields, __annotations__=annotations, __module__=__name__)
    return type(f"Fastdeploy{name.title().replace('_', '')}", (_DeclaredByParams, rk.Op), members)
