import numpy as np


def rmsnorm(x, weight=None, *, eps=1e-6, weight_offset=0.0):
    y = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)
    return y if weight is None else y * (weight + weight_offset)


def layernorm(x, weight=None, **options):
    return rmsnorm(x - x.mean(axis=-1, keepdims=True), weight, **options)


def l2_normalize(x, *, eps=1e-6):
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + eps)


NORMS = {"rms": rmsnorm, "layer": layernorm, "l2": l2_normalize}


def gated_norm(x, factor, weight, bias, *, kind, group_size, norm_before_gate):
    """`factor` is the gate's activation."""
    groups = (x if norm_before_gate else x * factor).reshape(-1, group_size or x.shape[-1])
    y = NORMS[kind](groups).reshape(x.shape) * weight + bias
    return y * factor if norm_before_gate else y
