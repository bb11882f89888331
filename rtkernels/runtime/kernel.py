"""What an op's plan is made of: kernels, launches and tensor maps."""

import dataclasses
import enum
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from rtkernels.runtime.dtypes import DType
from rtkernels.runtime.sizes import is_size
from rtkernels.runtime.spec import Spec

Constant: TypeAlias = bool | int | DType | enum.Enum

MAX_GRID = (2**31 - 1, 65535, 65535)


class Kernel:
    """One variant of a `.cu` file: the file and the constants that are compiled into it.

    The file defines `struct Params` and an `extern "C"` kernel, named like the file, that takes
    one. If it defines `Shared`, each block gets that much dynamic shared memory.

    Args:
        file: An absolute path, or one inside `kernels_cu/`.
        THREADS: Threads per block; the file sees it as a constant too.
        headers: CUDA text by name, for `#include "name"`. It is compiled as given.
        constants: Declared ahead of the file. A bool or int becomes a `constexpr`, a dtype a type
            alias, and a member of a Python enum a `constexpr` of a matching `enum class`.
    """

    __slots__ = ("constants", "file", "headers")

    def __init__(
        self,
        file: str | os.PathLike[str],
        *,
        THREADS: int,  # noqa: N803 (spelled as in the kernel)
        headers: Mapping[str, str] | None = None,
        **constants: Constant,
    ) -> None:
        self.file = os.path.expanduser(file)
        self.headers = tuple(headers.items()) if headers else ()
        self.constants: dict[str, Any] = {"THREADS": THREADS, **constants}
        self.constants.update({name: int(n) for name, n in self.constants.items() if is_size(n)})

    @property
    def name(self) -> str:
        """The name of the entry point."""
        return os.path.splitext(os.path.basename(self.file))[0]

    def _identity(self) -> tuple[object, ...]:
        return self.file, self.headers, *self.constants.items()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        constants = ", ".join(f"{name}={value}" for name, value in self.constants.items())
        return f"{self.name}({constants})"


class Launch:
    """One run of a kernel.

    Args:
        kernel: What to run.
        grid: Blocks along up to three axes. A grid without blocks launches nothing.
        params: A value for each field of the kernel's `Params`, by name.
        cluster: Blocks per cluster, along the grid's first axis (Hopper only).
    """

    __slots__ = ("cluster", "grid", "kernel", "params")

    def __init__(
        self,
        kernel: Kernel,
        *,
        grid: int | tuple[int, ...],
        params: Mapping[str, object],
        cluster: int = 1,
    ) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3] if isinstance(grid, tuple) else (grid, 1, 1)
        self.params = params
        self.cluster = int(cluster)
        if any(size > limit for size, limit in zip(self.grid, MAX_GRID, strict=True)):
            raise ValueError(
                f"the arrays are too large: {kernel.name} would need a grid of {self.grid} blocks,"
                f" and the limit is {MAX_GRID}"
            )


class HostWork(NamedTuple):
    """In a plan, in place of a `Launch`: each call does `run(stream, *addresses, *counts)`.

    It is how another library's work gets on the stream. JAX, which replays a plan's launches
    without Python, refuses it.
    """

    run: Callable[..., None]
    arrays: tuple[Spec, ...] = ()
    counts: tuple[int, ...] = ()


class BoxLayout(NamedTuple):
    """All that a tensor map holds apart from the address. Axes run from the last to the first."""

    dtype: DType
    shape: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """The value for a `TensorMap` field: how Hopper's TMA moves boxes of an array.

    `box` has one size per axis of the array, in the array's order. Rows must be 16-byte aligned.
    Loads give zeros outside the array, and stores skip what lies outside.
    """

    array: Spec
    box: tuple[int, ...]
    swizzle_bytes: int = 128

    def layout(self) -> BoxLayout:
        array, itemsize = self.array, self.array.dtype.itemsize
        leading = zip(array.shape[:-1], array.strides, strict=False)
        # The driver checks even the stride of an axis of one, which frameworks leave arbitrary.
        strides = [stride * itemsize if size > 1 else 16 for size, stride in leading]
        return BoxLayout(
            array.dtype, array.shape[::-1], tuple(strides[::-1]), self.box[::-1], self.swizzle_bytes
        )
