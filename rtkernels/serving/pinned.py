"""Arrays in pinned host memory, and uploads that need none."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from rtkernels.backends import pinned
from rtkernels.runtime import A, Array, Device, DType, Kernel, Launch, Op, Spec
from rtkernels.runtime.spec import HostSpec

UPLOAD_THREADS = 128


def pinned_empty(shape: int | Sequence[int], dtype: Any) -> Array:
    """An uninitialised NumPy array in page-locked memory, which `transfer_kv` reads and writes.

    It takes no more memory than its size, and frees it along with its last view, after waiting for
    the GPU. So keep it for long, and never drop it during a graph capture.

    Args:
        shape: The sizes of its axes.
        dtype: A name, or any framework's dtype; bfloat16 and FP8 too.

    Raises:
        MemoryError: If so much cannot be pinned.

    Example:
        >>> rk.serving.pinned_empty((4, 16, 8, 128), "bfloat16").nbytes
        131072
    """
    import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and the FP8 types)
    import numpy as np  # here, to keep the package quick to import

    sizes = [operator.index(size) for size in (shape if isinstance(shape, Sequence) else [shape])]
    dtype = DType(dtype)
    num_bytes = math.prod(sizes) * dtype.itemsize
    if min(sizes, default=0) < 0 or num_bytes >= 2**47:
        raise ValueError(f"shape is {shape}; expected sizes from 0 on, and under 2**47 bytes")
    return np.ndarray(sizes, dtype.value, pinned.allocate(num_bytes))


def upload_small(values: Array, out: A) -> A:
    """`out[...] = values`, sent as a kernel's arguments, so it waits behind no other copy.

    `values` is read during the call and may change at once. A captured graph keeps what it read.

    Args:
        values: Contiguous, of at most 4,000 bytes, in any host memory: a NumPy array, or a CPU
            tensor if `out` is torch's.
        out: A contiguous CuPy or torch array of the same shape and dtype.

    Returns:
        `out`.

    Example:
        >>> import numpy as np
        >>> rk.serving.upload_small(np.array([3, 5], "int32"), xp.empty(2, "int32")).tolist()
        [3, 5]
    """
    return UploadSmall.call(out, values)


class UploadSmall(Op):
    out: Spec
    values: Spec

    _host_fields = ("values",)

    def check(self) -> Spec:
        if not isinstance(self.values, HostSpec):
            raise ValueError("values is on a GPU; expected an array in host memory")
        self.values.require(self.out.dtype, self.out.shape)
        return self.out

    def plan(self, out: Spec, device: Device) -> Iterator[Launch]:
        kernel = Kernel("serving/upload_small.cu", THREADS=UPLOAD_THREADS, T=out.dtype)
        yield Launch(kernel, grid=1, params=dict(words=self.values, out=out, count=out.size))
