"""Quantized tensors with the values that they stand for."""

import numpy as np
import pytest
import torch

import rtkernels as rk
from tests.compat.support import DEVICE, assert_close, host, tensor
from tests.reference import quant

FP8 = torch.float8_e4m3fn


def on_gpu(*values):
    """A case whose kernels no other shares. Each takes the simulator a second to compile."""
    return pytest.param(*values, marks=pytest.mark.gpu)


# Many rows take other kernels, which must also cope with scales that are views.
over_rows = pytest.mark.parametrize("rows", [3, on_gpu(150)])


def floats(values):
    return tensor(values, torch.float32)


def filled(*shape, dtype=torch.int32, value=-7):
    return torch.full(shape, value, device=DEVICE).to(dtype)


def raw(x):
    return host(x.view(torch.uint8))


def from_bytes(array, dtype=torch.uint8):
    return tensor(array.view(np.uint8)).view(dtype)


def quantized(rng, shape, format):
    """Random codes, float32 scales, and their values."""
    q = quant.quantize(rng.standard_normal(shape), format)
    dtype = {"e4m3": FP8, "int8": torch.int8}.get(format.element, torch.uint8)
    return from_bytes(q.values, dtype), floats(q.scales.astype("f4")), quant.dequantize(q)


def nvfp4(x, multiplier, layout="swizzled_128x4"):
    format = rk.Format("e2m1", (1, 16), "e4m3", scale_layout=layout)
    return quant.quantize(x, format, scale=1 / np.float32(multiplier))


def assert_product(actual, expected, dtype=torch.bfloat16):
    """Within a few roundings of the typical result."""
    assert actual.dtype == dtype
    eps = max(torch.finfo(dtype).eps, 1e-4)
    assert_close(actual, expected, rtol=eps, atol=3 * eps * expected.std())
