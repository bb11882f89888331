import numpy as np

from tests.reference.activation import ACTIVATIONS


def causal_conv1d(x, weight, history=None, *, bias=None, activation=None):
    """Of one request's `[tokens, channels]`, which follow the inputs in `history`."""
    channels, width = weight.shape
    earlier = [np.zeros((width, channels))] + ([] if history is None else [history])
    inputs = np.concatenate([*earlier, x])
    windows = np.lib.stride_tricks.sliding_window_view(inputs, width, axis=0)
    y = (windows[len(windows) - len(x) :] * weight).sum(-1) + (0.0 if bias is None else bias)
    return ACTIVATIONS[activation](y) if activation else y
