"""What the tests of quantizing ops share."""

import dataclasses

import numpy as np

from rtkernels import Format
from tests.support import device, fetch, poisoned

FIELDS = ["values", "scales", "zeros", "global_scale"]
ASYMMETRIC_INT4 = Format("int4", (1, 32), "float16", zero_point=True)


def in_layout(format, layout):
    return dataclasses.replace(format, scale_layout=layout)


def activations(rng, shape, dtype="bfloat16"):
    """Rows and columns of very different sizes, so that a scale of the wrong block shows."""
    spread = np.exp(rng.standard_normal((*shape[:-1], 1)) + rng.standard_normal(shape[-1]))
    return device(rng.standard_normal(shape) * spread, dtype)


def assert_identical(q, expected):
    """`expected` is on the host."""
    assert (q.format, q.shape) == (expected.format, expected.shape)
    for field in FIELDS:
        got, wanted = getattr(q, field), getattr(expected, field)
        assert (got is None) == (wanted is None), field
        if got is not None:
            bits = f"uint{8 * got.itemsize}"
            np.testing.assert_array_equal(
                fetch(got).view(bits), wanted.view(bits), field, strict=True
            )


def poisoned_like(q):
    arrays = {field: getattr(q, field) for field in FIELDS if getattr(q, field) is not None}
    return dataclasses.replace(q, **{f: poisoned(a.shape, a.dtype) for f, a in arrays.items()})


def trained_like(rng, shape):
    """Weights with heavy tails. One in 400 is far above or below all the others of its row."""
    weights = rng.standard_t(5, shape) * shape[-1] ** -0.5
    return weights * rng.choice([1, 1e-7, 300], shape, p=[0.9975, 0.002, 0.0005])
