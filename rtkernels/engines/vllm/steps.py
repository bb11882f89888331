"""Our layers inside the graphs that vLLM compiles.

A `Step` is one opaque node. Its weights stay out of the graph, and it is found again by the address
of a small tensor. So all decoder layers compile to the same graph, and a graph from vLLM's cache
names nothing of the process that made it.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rtkernels.engines.rehearsal import Rehearsal

ALIGNMENT = 16  # elements; no kernel tells larger alignments apart

_STEPS: "weakref.WeakValueDictionary[int, Step]" = weakref.WeakValueDictionary()


class Step:
    """`function(*inputs)`, or `function(stream, *inputs)` if it also updates a residual stream.

    Args:
        function: Gives a new tensor with the leading axes of its first argument, or with `width`
            0 nothing. It gets tensors without transformers' batch axis of one.
        device: Of the model.
        width: The result's last axis; by default the first argument's, and with `HALF` half of it.
        dtype: The result's; likewise.
    """

    HALF = -2

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        width: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.function, self.width, self.dtype = function, width, dtype
        self.handle = torch.empty(1, dtype=torch.uint8, device=device)
        _STEPS[self.handle.data_ptr()] = self

    def __call__(
        self, x: Tensor | None, other: Tensor | None = None, *, stream: Tensor | None = None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.rtkernels_vllm.step(
                self.handle, stream, x, other, self.width, self.dtype
            )
        return self.run(stream, x, other)

    def run(self, stream: Tensor | None, x: Any, other: Tensor | None) -> Tensor:
        first = x if stream is None else stream
        arguments = (x, other) if stream is None else (stream, x, other)
        result = self.compute(*map(_as_rows, arguments))
        if self.width == 0:
            return first.new_empty((*first.shape[:-1], 0))
        return result[None] if _has_batch_axis(first) else result

    def compute(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class WatchedStep(Step):
    """For a module that does not say what shapes it gets: vLLM's trial run shows them."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._rows: dict[Any, int] | None = {}

    def compute(self, *arguments: Any) -> Any:
        if self._rows is not None:
            layouts = tuple(x if x is None else Layout.of(x) for x in arguments)
            self._rows[layouts] = max(self._rows.get(layouts, 0), len(arguments[0]))
        return self.function(*arguments)

    def rehearse(self, plan: Rehearsal, most: int, *traits: Any) -> None:
        def sweep(layouts: Any, most: int) -> None:
            def run(rows: int) -> None:
                self.function(*(x and _as_rows(x.empty(rows, plan.device)) for x in layouts))

            plan.add_by_tokens(run, most, layouts, *traits)

        seen, self._rows = self._rows or {}, None
        for layouts, rows in seen.items():
            sweep(layouts, max(rows, most))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Of a tensor, apart from its number of rows."""

    row_shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.shape[1:], x.stride(), x.storage_offset() % ALIGNMENT, x.dtype)

    def empty(self, rows: int, device: torch.device) -> Tensor:
        shape = rows, *self.row_shape
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        room = torch.empty(self.offset + last + 1, dtype=self.dtype, device=device)
        return room.as_strided(shape, self.strides, self.offset)


def _has_batch_axis(x: Tensor) -> bool:
    return x.ndim == 3 and len(x) == 1


def _as_rows(x: Tensor | None) -> Tensor | None:
    if x is None or x.ndim == 0:
        return x
    if x.stride(-1) != 1:
        x = x.contiguous()
    return x[0] if _has_batch_axis(x) else x


def _run_step(handle: Tensor, stream: Any, x: Any, other: Any, width: Any, dtype: Any) -> Tensor:
    return _STEPS[handle.data_ptr()].run(stream, x, other)


def _fake_step(handle: Tensor, stream: Any, x: Any, other: Any, width: Any, dtype: Any) -> Tensor:
    first = x if stream is None else stream
    *leading, columns = first.shape
    columns = {None: columns, Step.HALF: columns // 2}.get(width, width)
    return first.new_empty((*leading, columns), dtype=dtype)


_library = torch.library.Library("rtkernels_vllm", "DEF")
_library.define(
    "step(Tensor handle, Tensor(a!)? stream, Tensor? x, Tensor? other, int? width,"
    " ScalarType? dtype) -> Tensor",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("step", _run_step, "CompositeExplicitAutograd")
torch.library.register_fake("rtkernels_vllm::step", _fake_step, lib=_library)
