import numpy as np


def attention(
    q,
    k,
    v,
    *,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    modify=None,
):
    """One request. `modify(scores, positions, keys)` works on `[heads, queries, keys]`.

    Gives the result, the log-sum-exp, and the weighted mean of `abs(v)`, which bounds the error
    that rounding the weights can cause.
    """
    num_queries, heads, head_dim = q.shape
    num_keys, kv_heads, _ = k.shape
    k, v = (np.repeat(x, heads // kv_heads, axis=1).transpose(1, 0, 2) for x in (k, v))
    positions = np.arange(num_keys - num_queries, num_keys)[:, None]
    keys = np.arange(num_keys)[None, :]
    scores = q.transpose(1, 0, 2) @ k.transpose(0, 2, 1)
    scores *= head_dim**-0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * np.abs(positions - keys)
    if modify is not None:
        scores = modify(scores, positions, keys)
    left, right = (np.inf if side is None else side for side in window or (None, None))
    seen = (keys >= positions - left) & (keys <= positions + (0 if causal else right))
    scores = np.where(seen, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    if sinks is not None:
        lse = np.logaddexp(lse, sinks[:, None])
    weights = np.exp(scores - np.where(np.isfinite(lse), lse, 0)[..., None])
    return (weights @ v).transpose(1, 0, 2), lse.T, (weights @ np.abs(v)).transpose(1, 0, 2)


def merge_states(outs, lses):
    lses = np.where(np.isinf(lses), -np.inf, lses)
    lse = np.logaddexp.reduce(lses, axis=0, initial=-np.inf)
    weights = np.exp(lses - np.where(np.isfinite(lse), lse, 0))[..., None]
    return (weights * np.where(np.isinf(lses)[..., None], 0, outs)).sum(axis=0), lse


def compress_kv(kv, gate, bias, *, overlap):
    """The entries of one request's whole groups, from `[tokens, width]` and `[ratio, width]`."""
    ratio, width = bias.shape
    kv, gate = (x[: len(x) // ratio * ratio].reshape(-1, ratio, width) for x in (kv, gate))
    gate = gate + bias
    if overlap:

        def with_previous(x, first):
            early, late = np.split(x, 2, axis=-1)
            previous = np.concatenate([np.full_like(early[:1], first), early[:-1]])
            return np.concatenate([previous, late], axis=1)

        kv, gate = with_previous(kv, 0), with_previous(gate, -np.inf)
    weights = np.exp(gate - gate.max(1, keepdims=True))
    return (weights * kv).sum(1) / weights.sum(1)
