import numpy as np

from tests.reference.activation import ACTIVATIONS, gated_activation


def linear(x, weight, *, bias=None, activation=None, gated=False, gate_limit=None):
    y = x @ weight.T + (0 if bias is None else bias)
    if gate_limit is not None:
        gate, up = np.split(y, 2, axis=-1)
        y = np.concatenate([np.minimum(gate, gate_limit), up.clip(-gate_limit, gate_limit)], -1)
    if gated:
        return gated_activation(y, activation=activation, swiglu=(1.702, 1, gate_limit or 7))
    return ACTIVATIONS[activation](y) if activation else y
