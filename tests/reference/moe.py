import numpy as np
from scipy.special import expit, softmax

from tests.reference.linear import linear

SCORINGS = {
    "softmax": lambda x: softmax(x, axis=-1),
    "sigmoid": expit,
    "none": lambda x: x,
    "sqrt_softplus": lambda x: np.sqrt(np.logaddexp(0, x)),
}


def _best(merits, count):
    return np.argsort(-merits, axis=-1, kind="stable")[..., :count]


def moe_route(
    logits,
    *,
    top_k,
    scoring="softmax",
    bias=None,
    num_groups=1,
    top_groups=1,
    group_score="top2",
    renormalize=True,
    scale=1.0,
):
    scores = SCORINGS[scoring](logits)
    merits = scores + (0 if bias is None else bias)
    by_group = np.sort(merits.reshape(len(logits), num_groups, -1))
    kept = _best(by_group[..., -2 if group_score == "top2" else -1 :].sum(-1), top_groups)
    groups = np.arange(logits.shape[1]) // by_group.shape[-1]
    ids = _best(np.where((groups == kept[..., None]).any(1), merits, -np.inf), top_k)
    weights = np.take_along_axis(scores, ids, -1)
    return scale * weights / (weights.sum(-1, keepdims=True) if renormalize else 1), ids


def moe_sort(expert_ids, *, num_experts, expert_offset=0, block_size=1, capacity=None):
    ids, top_k = expert_ids.ravel(), expert_ids.shape[1]
    counts, offsets, choices, experts = [], [0], [], []
    for expert in range(num_experts):
        own = np.flatnonzero(ids == expert_offset + expert).tolist()
        counts.append(len(own))
        size = len(own) + -len(own) % block_size if capacity is None else capacity
        choices += (own + [ids.size] * size)[:size]
        experts += [expert] * size
        offsets.append(len(choices))
    if capacity is None:
        most = ids.size + num_experts * (block_size - 1)
        choices += [ids.size] * (most + -most % block_size - len(choices))
    choices = np.array(choices, int)
    is_real = choices < ids.size
    rows = np.full(ids.size, -1)
    rows[choices[is_real]] = np.flatnonzero(is_real)
    experts = np.where(is_real, (experts + [-1] * len(choices))[: len(choices)], -1)
    tokens = np.where(is_real, choices // top_k, -1)
    return counts, offsets, rows.reshape(-1, top_k), tokens, choices, experts[::block_size]


def moe_combine(y, weights, rows):
    out = np.zeros((len(rows), y.shape[1]))
    for token, j in np.argwhere((rows >= 0) & (rows < len(y))):
        out[token] += weights[token, j] * y[rows[token, j]]
    return out


def fused_moe(
    x,
    gate_up,
    down,
    weights,
    expert_ids,
    *,
    activation="silu",
    expert_offset=0,
    gate_up_bias=None,
    down_bias=None,
    up_first=False,
    gated=True,
    gate_limit=None,
    residual=0,
):
    """The result, and the root of the sum of the squares of the terms in each element."""
    out, squares = np.zeros((2, *x.shape))
    order = np.roll(np.arange(gate_up.shape[1]), down.shape[2] if up_first else 0)
    gate = dict(activation=activation, gated=gated, gate_limit=gate_limit)
    for expert in range(len(down)):
        tokens, j = np.nonzero(expert_ids == expert_offset + expert)
        bias = None if gate_up_bias is None else gate_up_bias[expert, order]
        h = linear(x[tokens], gate_up[expert, order], bias=bias, **gate)
        y = linear(h, down[expert], bias=None if down_bias is None else down_bias[expert])
        weight = weights[tokens, j, None]
        np.add.at(out, tokens, weight * y)
        np.add.at(squares, tokens, weight**2 * (y**2 + h**2 @ down[expert].T ** 2))
    return out + residual, np.sqrt(squares)
