import numpy as np
from scipy.special import expit, ndtr

ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "sigmoid": expit,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "tanh": np.tanh,
    "quick_gelu": lambda x: x * expit(1.702 * x),
    "gelu": lambda x: x * ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


def gated_activation(x, *, activation="silu", swiglu=(1.702, 1, 7)):
    gate, up = np.split(x, 2, axis=-1)
    if activation == "clamped_swiglu":
        alpha, beta, limit = swiglu
        gate = np.minimum(gate, limit)
        return gate * expit(alpha * gate) * (np.clip(up, -limit, limit) + beta)
    return ACTIVATIONS[activation](gate) * up
