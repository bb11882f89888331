import numpy as np


def rmsnorm(x, weight=None, *, eps=1e-6, weight_offset=0.0):
    y = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)
    return y if weight is None else y * (weight + weight_offset)
