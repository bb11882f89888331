from tests.reference.activation import ACTIVATIONS, gated_activation


def linear(x, weight, *, bias=None, activation=None, gated=False):
    y = x @ weight.T + (0 if bias is None else bias)
    if gated:
        return gated_activation(y, activation=activation)
    return ACTIVATIONS[activation](y) if activation else y
