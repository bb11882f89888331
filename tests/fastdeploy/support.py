"""Calls FastDeploy's ops with NumPy arrays, by the names of their arguments."""

import inspect

import numpy as np

from tests.paddle_support import from_paddle, paddle, to_paddle
from tests.support import rounding_error

from rtkernels.compat import fastdeploy_ops as ops  # isort: skip (Paddle may be absent)

ON_HOST = "not_need_stop", "set_max_lengths"


def call(name, *sources, **more):
    """The results. An argument that no source has is None, and arrays are updated in place."""
    function, known = getattr(ops, name), {k: v for s in (*sources, more) for k, v in s.items()}
    values = {name: known.get(name) for name in inspect.signature(function).parameters}
    arrays = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
    by_identity = {id(x): to_paddle(x) for x in arrays.values()}
    tensors = {name: by_identity[id(x)] for name, x in arrays.items()}
    tensors |= {name: tensors[name].cpu() for name in ON_HOST if name in tensors}
    results = function(*(values | tensors).values())
    for name, array in arrays.items():
        array[...] = from_paddle(tensors[name])
    return to_numpy(results)


def to_numpy(x):
    if isinstance(x, list):
        return [to_numpy(part) for part in x]
    return from_paddle(x) if isinstance(x, paddle.Tensor) else x


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


def normal(rng, *shape, dtype="float16", scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def wide(x):
    return None if x is None else x.astype(np.float64)


def assert_equal(actual, expected, dtype="int32"):
    np.testing.assert_array_equal(actual, np.asarray(expected, dtype), strict=True)


def assert_near(actual, expected, roundings=1):
    """Each element, within so many roundings of its row's largest."""
    assert actual.shape == expected.shape
    allowed = roundings * rounding_error(actual.dtype) * np.abs(expected).max(-1, keepdims=True)
    assert (np.abs(wide(actual) - expected) <= 1.01 * allowed).all()
