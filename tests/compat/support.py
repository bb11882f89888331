"""Tensors for the tests of rtkernels.compat, on the GPU or for the simulator."""

import numpy as np
import torch

from tests.support import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"


def tensor(values, dtype=None):
    return torch.as_tensor(np.array(values), device=DEVICE).to(dtype)


def ints(values):
    return tensor(values, torch.int32)


def normal(rng, *shape, dtype=torch.bfloat16, scale=1.0):
    return tensor(rng.standard_normal(shape, np.float32) * scale, dtype)


def host(x):
    """A NumPy copy for references to take: float64, unless it holds integers or booleans."""
    x = x.detach().cpu()
    return (x.double() if x.is_floating_point() else x).numpy().copy()


def assert_close(actual, expected, *, rtol=None, atol=1e-6):
    """By default, within one rounding to the tensor's dtype and a few in float32."""
    if rtol is None:
        rtol = torch.finfo(actual.dtype).eps / 2 + 1e-6
    expected = host(expected) if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(host(actual), np.asarray(expected, float), rtol, atol, strict=True)


def compiled(function, backend="aot_eager", **options):
    """Afresh, since functions that share their code also share a limit of compilations."""
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)
