"""CuPy on a GPU, or NumPy when RTKERNELS_SIMULATE=1 runs the kernels on the CPU."""

import os
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np

SIMULATED = os.environ.get("RTKERNELS_SIMULATE", "") not in ("", "0")
if SIMULATED:
    xp = np
else:
    import cupy as xp


def upload(values: Any, dtype: str) -> Any:
    return xp.asarray(np.asarray(values, dtype, order="C"))


def overwrite(array: Any, values: np.ndarray) -> None:
    """Give an array new values at its old address, where a graph will look for them."""
    if SIMULATED:
        array[...] = values
    else:
        array.set(values)


def finish_queued_work() -> None:
    if not SIMULATED:
        xp.cuda.get_current_stream().synchronize()


def as_graph(step: Callable[[], object]) -> Callable[[], object]:
    """A function that launches all of a step's kernels at once. The step does not run now."""
    if SIMULATED:
        return step
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        step()
        return stream.end_capture().launch
