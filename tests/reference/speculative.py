"""One request at a time, with its random numbers given."""

import numpy as np


def invert(weights, uniform):
    return np.searchsorted(np.cumsum(weights), uniform * weights.sum(), side="right")


def verify_draft(drafts, target, draft_probs, coins, final):
    """The tokens, and how many drafts pass. `final` is a uniform, or rows of exponentials."""
    if draft_probs is None:
        draft_probs = np.equal.outer(drafts, np.arange(target.shape[1]))
    passes = [coins[i] * draft_probs[i, t] < target[i, t] for i, t in enumerate(drafts)]
    count = [*passes, False].index(False)
    weights = np.maximum(target[count] - (draft_probs[count] if count < len(drafts) else 0), 0)
    token = np.argmax(weights / final[count]) if np.ndim(final) else invert(weights, final)
    return [*drafts[:count], token], sum(passes)


def ancestors(parents, node):
    """The node and those above it, or None if they do not lead to the root."""
    line = [node]
    while line[-1] != 0:
        if not 0 <= parents[line[-1]] < len(parents) or parents[line[-1]] in line:
            return None
        line.append(parents[line[-1]])
    return line


def children(parents, node):
    return [child for child in range(1, len(parents)) if parents[child] == node]


def build_tree(parents):
    """The mask, depths, first children and next siblings."""
    nodes = len(parents)
    mask, links = np.eye(nodes, dtype=bool), np.full((2, nodes), -1)
    for node in range(nodes):
        if line := ancestors(parents, node):
            mask[node, line] = True
            if brood := children(parents, node):
                links[0, node], links[1, brood[:-1]] = brood[0], brood[1:]
    return mask, mask.sum(1) - 1, *links


def verify_tree(drafts, parents, target, coins, final, max_depth, single=1.0, total=1.0):
    """The tokens and the path."""
    path = [0]
    while True:
        probs = target[path[-1]].copy()
        brood = children(parents, path[-1]) if len(path) <= max_depth else []
        offered = probs[drafts[brood]]
        passes = (np.cumsum(offered) > coins[path[-1]] * total) | (offered >= single)
        if not passes.any():
            probs[drafts[brood]] = 0
            return [*drafts[path[1:]], invert(probs, final)], path
        path.append(brood[passes.argmax()])
