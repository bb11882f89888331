import numpy as np
from scipy.special import expit, softmax

from tests.reference.norm import rmsnorm


def hyper_mix(streams, y, post, comb=None):
    kept = streams if comb is None else np.einsum("tij,tih->tjh", comb, streams)
    return kept + post[..., None] * y[:, None]


def hyper_connection(streams, weight, scales, bias, *, norm_eps=1e-6, eps=1e-6, iterations=20):
    """Without the second norm. A head has only the first result."""
    tokens, n, _ = streams.shape
    factors = np.repeat(scales, [n, n, n * n][: len(scales)])
    logits = rmsnorm(streams.reshape(tokens, -1), eps=norm_eps) @ weight.T * factors + bias
    x = np.einsum("ti,tih->th", expit(logits[:, :n]) + eps, streams)
    if len(scales) == 1:
        return x
    comb = softmax(logits[:, 2 * n :].reshape(tokens, n, n), -1) + eps
    for axis in [1, *[2, 1] * (iterations - 1)]:
        comb = comb / (comb.sum(axis, keepdims=True) + eps)
    return x, 2 * expit(logits[:, n : 2 * n]), comb


def hyper_gate(streams, gates, post_logits):
    return (expit(gates) * streams).mean(1), 2 * expit(post_logits / streams.shape[1])
