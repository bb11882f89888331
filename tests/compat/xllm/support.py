"""Operands in xLLM's forms, each with what it stands for."""

import numpy as np
import torch

from tests.compat.support import host, tensor
from tests.reference.rope import rope


class Tables:
    """Random angles, as xLLM's `cos` and `sin` with each twice."""

    def __init__(self, rng, rotary_dim, interleaved):
        angles = rng.uniform(0, 6, (40, rotary_dim // 2))
        self.halves = tensor(np.hstack([np.cos(angles), np.sin(angles)]), torch.bfloat16)
        self.cos, self.sin = (
            x.repeat_interleave(2, 1) if interleaved else x.repeat(1, 2)
            for x in self.halves.chunk(2, 1)
        )
        self.interleaved = interleaved
        self.fields = dict(cos=self.cos, sin=self.sin, interleaved=interleaved)

    def rotate(self, x, positions):
        return rope(x, host(self.halves)[positions], interleaved=self.interleaved)


def codes(rng, *shape):
    return tensor(rng.integers(-127, 128, shape), torch.int8)


def scales(rng, *shape, around=0.01):
    return tensor(rng.uniform(around / 2, around * 2, shape), torch.float32)


def rounded(x):
    return host(tensor(x, torch.bfloat16))


def int8_rows(x):
    """What `x` becomes in int8 with a scale for each row."""
    scale = np.abs(x).max(-1, keepdims=True) / 127
    return np.round(x / scale) * scale


def assert_int8_rows(codes, scales, expected, slack=0.0):
    """`slack` is the error of what was quantized, as a share of a row's largest value."""
    step = np.abs(expected).max(-1) / 127
    np.testing.assert_allclose(host(scales), step, rtol=1e-5 + slack, strict=True)
    error = np.abs(host(codes) * host(scales)[..., None] - expected)
    assert (error <= step[..., None] * (0.501 + 127 * slack)).all()
