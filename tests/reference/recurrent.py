"""Linear attention, a token at a time."""

import numpy as np


@np.errstate(invalid="ignore")  # padding holds NaN
def gated_delta_gates(a, b, a_log, dt_bias):
    rate = np.exp(a_log).reshape(-1, *[1] * (a.ndim - 2))
    return -rate * np.logaddexp(0, a + dt_bias), np.exp(-np.logaddexp(0, -b))


def l2_normalized(x):
    return x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6)


def states_and_outputs(q, k, v, g, beta, state):
    """After each token of one request. Without `beta`, nothing is erased."""
    q, k = (x.repeat(v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    for t in range(len(v)):
        state = state * np.exp(g[t]).reshape(len(state), -1, 1)
        written = v[t]
        if beta is not None:
            written = beta[t][:, None] * (written - np.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t][:, :, None] * written[:, None, :]
        yield state, np.einsum("hk,hkv->hv", q[t], state)


def gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    states,
    state_indices=None,
    *,
    cu_seqlens=None,
    has_initial_state=True,
    num_accepted=None,
    a_log=None,
    dt_bias=None,
    normalize_qk=False,
    scale=None,
    layout="KV",
):
    if layout == "VK":
        states = states.swapaxes(-1, -2)
    if a_log is not None:
        g, beta = gated_delta_gates(g, beta, a_log, dt_bias)
    if normalize_qk:
        q, k = l2_normalized(q), l2_normalized(k)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    starts = np.arange(len(q) + 1) if cu_seqlens is None else cu_seqlens
    indices = np.arange(len(starts) - 1) if state_indices is None else state_indices
    out, pool = np.zeros_like(v), states.copy()
    for request, slots in enumerate(indices):
        rows = slice(starts[request], starts[request + 1])
        first = np.ravel(slots)[0 if num_accepted is None else num_accepted[request]]
        if first < 0:
            continue
        is_new = not np.broadcast_to(has_initial_state, len(indices))[request]
        initial = np.zeros_like(states[first]) if is_new else states[first]
        inputs = (None if x is None else x[rows] for x in (q, k, v, g, beta))
        for t, (after, output) in enumerate(states_and_outputs(*inputs, initial)):
            out[rows][t] = output
            slot = slots if indices.ndim == 1 else slots[t] if t < len(slots) else -1
            if slot >= 0:
                pool[slot] = after
    return out, pool.swapaxes(-1, -2) if layout == "VK" else pool


def linear_attention(q, k, v, slopes, states, **options):
    g = np.broadcast_to(-slopes, v.shape[:2])
    return gated_delta_rule(q, k, v, g, None, states, **options)


@np.errstate(invalid="ignore")
def mamba2_scan(x, dt, a, b, c, states, *, d=None, dt_bias=None, dt_limit=None, **options):
    steps = dt if dt_bias is None else np.logaddexp(0, dt + dt_bias)
    steps = steps.clip(*dt_limit or (0, np.inf))
    options = dict(layout="VK", scale=1) | options
    out, pool = gated_delta_rule(c, b, x * steps[..., None], a * steps, None, states, **options)
    if d is not None:  # a scan of ones shows which rows are no padding
        ones = np.ones_like(c)
        is_real, _ = gated_delta_rule(
            *(ones, ones, np.ones_like(x), np.zeros_like(dt), None, np.zeros_like(states)),
            **options,
        )
        out += np.where(is_real > 0, d[:, None] * x, 0)
    return out, pool


def split_gated_projection(qkvz, ba, key_heads, key_dim):
    tokens, heads = len(ba), ba.shape[1] // 2
    grouped = qkvz.reshape(tokens, key_heads, -1)
    q, k, vz = np.split(grouped, [key_dim, 2 * key_dim], axis=2)
    v, z = np.split(vz, 2, axis=2)
    b, a = np.split(ba.reshape(tokens, key_heads, -1), 2, axis=2)
    qkv = np.hstack([x.reshape(tokens, -1) for x in (q, k, v)])
    return qkv, z.reshape(tokens, heads, -1), b.reshape(tokens, heads), a.reshape(tokens, heads)
