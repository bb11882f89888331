"""Arrays for tests that are written once: CuPy on a GPU, else NumPy on the simulator."""

import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np

from tests import launch_log


def _has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


ON_GPU = os.environ.get("RTKERNELS_SIMULATE", "0") == "0" and _has_gpu()
if ON_GPU:
    import cupy as xp

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
else:
    xp = np
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    if os.environ.get("RTKERNELS_SIMULATE") != "reversed":
        os.environ["RTKERNELS_SIMULATE"] = "1"
if launch_log.PATH:
    launch_log.start()
_TUNING = tempfile.TemporaryDirectory(prefix="rtkernels-tuning-")  # not the developer's own winners
os.environ["RTKERNELS_TUNING_DIR"] = _TUNING.name
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # else each worker starts a pool

ROOT = Path(__file__).parents[1]
HALVES = ["float16", "bfloat16"]
FLOATS = [*HALVES, "float32"]
POISON = 0xFF  # NaN in every float type, and -1


def _as_bits(array):
    """CuPy can copy neither FP8 nor, quickly, bfloat16; unsigned integers always work."""
    return array.view(f"uint{8 * array.itemsize}")


def device(values, dtype=None):
    """A dense array for ops to take, holding `values` rounded to `dtype`."""
    values = np.array(values, dtype, order="C")
    return xp.asarray(_as_bits(values)).view(values.dtype)


def fetch(array):
    """A NumPy copy in the same dtype."""
    bits = _as_bits(array)
    return (bits.get() if ON_GPU else bits.copy()).view(array.dtype)


def host(array):
    """A NumPy copy for references to take: float64, unless it holds integers or booleans."""
    if array is None:
        return None
    values = fetch(array)
    with np.errstate(invalid="ignore"):
        return values if values.dtype.kind in "iub" else values.astype(np.float64)


def assign(array, values):
    """`array[...] = values`, for any dtype and strides."""
    values = np.broadcast_to(values, array.shape)
    _as_bits(array)[...] = _as_bits(device(values, array.dtype))
    return array


def normal(rng, shape, dtype, scale=1.0):
    return device(rng.standard_normal(shape, np.float32) * scale, dtype)


def ones(*shape, dtype="float16"):
    return device(np.ones(shape), dtype)


def poisoned(shape, dtype):
    """An array of NaNs (or -1s), to give as `out` or to hold padding."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return device(np.full(size, POISON, np.uint8).view(dtype).reshape(shape))


class Padded:
    """`array` is a view with poison before it, after it and between its rows.

    A `shift` of 1 moves it off every vector boundary; the default keeps 16-byte alignment.
    """

    def __init__(self, shape, dtype, *, shift=0):
        *leading, width = shape
        self._whole = poisoned([size + 2 for size in leading] + [width + 32 + shift], dtype)
        self._window = (*(slice(1, n + 1) for n in leading), slice(16 + shift, 16 + shift + width))
        self.array = self._whole[self._window]

    def assert_padding_untouched(self):
        bits = _as_bits(fetch(self._whole))
        bits[self._window] = np.iinfo(bits.dtype).max
        assert (bits == np.iinfo(bits.dtype).max).all(), "an op wrote outside its array"


@contextlib.contextmanager
def huge(shape, dtype):
    """An uninitialised array of many gigabytes. Touch little of it: NumPy's pages come lazily."""
    with open(Path(tempfile.gettempdir()) / "rtkernels-huge-array.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one at a time, however many workers share the GPU
        with (
            xp.cuda.using_allocator(xp.cuda.memory._malloc) if ON_GPU else contextlib.nullcontext()
        ):
            array = xp.empty(shape, f"uint{8 * np.dtype(dtype).itemsize}").view(dtype)
        yield array


def rounding_error(dtype):
    """The most that rounding to `dtype` changes a value by, relative to it."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def assert_close(actual, expected, *, rtol=None, atol=0.0):
    """Each element of a device array is within `atol + rtol * |expected|` of a float64 one.

    By default that allows one rounding to the array's dtype, and a few in float32 before it.
    NaNs and infinities must stand in the same places. `atol` may be an array.
    """
    if rtol is None:
        rtol = rounding_error(actual.dtype) + 16 * rounding_error("float32")
    atol = atol + float(ml_dtypes.finfo(actual.dtype).smallest_subnormal)
    got, expected = host(actual), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    with np.errstate(invalid="ignore"):
        excess = np.abs(got - expected) / (atol + rtol * np.abs(expected))
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    excess = np.where(same, 0.0, np.nan_to_num(excess, nan=np.inf))
    if excess.size and excess.max() > 1:
        worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        raise AssertionError(
            f"{(excess > 1).sum()} of {excess.size} elements are off; the worst, at {worst}, is"
            f" {got[worst]} for {expected[worst]}, {excess[worst]:.3g} times the tolerance"
        )


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(_as_bits(fetch(actual)), _as_bits(fetch(expected)), strict=True)


def checkout_environment():
    """For a new interpreter to find the checkout's packages, installed or not."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


def start_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=checkout_environment() | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return stdout


def run_python(code, **environment):
    return output_of(start_python(code, **environment))
