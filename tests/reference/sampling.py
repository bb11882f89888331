import numpy as np


def distribution(
    row, *, input="logits", temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, joint=False
):
    """The probability with which `sample` gives each token of one row."""
    if input == "probs":
        with np.errstate(divide="ignore", invalid="ignore"):
            row = np.log(row)
    row = np.where(np.isnan(row), -np.inf, row)
    if temperature == 0:
        return np.eye(1, row.size, row.argmax())[0]
    weights = np.exp((row - row.max()) / temperature)
    descending = np.sort(row)[::-1]
    more_likely = np.searchsorted(-descending, -row)
    keep = more_likely < (top_k or row.size)
    running = np.cumsum(np.append(0.0, np.sort(weights if joint else weights * keep)[::-1]))
    if top_p < 1:
        keep &= (running[more_likely] < top_p * running[-1]) | (more_likely == 0)
    keep &= weights >= min_p
    return weights * keep / (weights * keep).sum()


def top_k(x, k):
    """The columns of each row's k largest values, the largest first and then the earliest."""
    return np.argsort(-np.fmax(x, -np.inf), axis=1, kind="stable")[:, :k]


def penalized(logits, prompt, generated, *, repetition, frequency, presence, banned_words=()):
    """One row, given its request's tokens as lists."""
    logits, history = logits.copy(), [*prompt, *generated]
    for token in set(history) & set(range(logits.size)):
        logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        logits[token] -= frequency * generated.count(token) + presence * (token in generated)
    for *start, last in banned_words:
        if not start or history[-len(start) :] == start:
            logits[last] = -np.inf
    return logits


def philox(counter, key):
    """Philox 4x32-10, on Python ints."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(0xD2511F53 * c0, 2**32),
            divmod(0xCD9E8D57 * c2, 2**32),
        )
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3
