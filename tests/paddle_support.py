"""Paddle tensors for tests. A test file that imports this is skipped where Paddle is absent.

Paddle takes over the root logger and signal handlers, and brings its own MKL and OpenMP, so
`make test` installs it apart and runs these files in processes of their own.
"""

import ctypes

import numpy as np
import pytest

from tests.support import ON_GPU

paddle = pytest.importorskip("paddle", reason="`make test` installs Paddle and runs this apart")
if ON_GPU and not paddle.is_compiled_with_cuda():
    pytest.skip("a GPU needs Paddle's CUDA build", allow_module_level=True)
paddle.set_device("gpu" if ON_GPU else "cpu")


def to_paddle(values, dtype=None):
    """By its bytes, since Paddle knows none of ml_dtypes' types."""
    values = np.array(values, dtype, order="C")
    tensor = paddle.empty(values.shape, getattr(paddle, values.dtype.name), device="cpu")
    ctypes.memmove(tensor.data_ptr(), values.ctypes.data, values.nbytes)
    return tensor.cuda() if ON_GPU else tensor


def from_paddle(tensor):
    """A NumPy copy in the same dtype."""
    assert isinstance(tensor, paddle.Tensor)
    dtype = str(tensor.dtype).removeprefix("paddle.")
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    return np.array(tensor.numpy(), order="C").view(dtype)
