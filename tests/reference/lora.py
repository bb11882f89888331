import numpy as np


def add_lora(y, x, a, b, adapter_ids, *, scales=1.0, ranks=None, parts=None):
    """The result, and the root of the sum of the squares of the terms that each element gained."""
    y, squares, max_rank = y.copy(), np.zeros_like(y), b.shape[-1]
    ends = np.cumsum(parts or y.shape[1:])
    for row, i in enumerate(np.broadcast_to(adapter_ids, len(y))):
        if not 0 <= i < len(b):
            continue
        rank, scale = max_rank if ranks is None else ranks[i], np.broadcast_to(scales, len(b))[i]
        for part, columns in enumerate(map(slice, [0, *ends[:-1]], ends)):
            terms = scale * b[i, columns, :rank] * (a[i, part * max_rank :][:rank] @ x[row])
            y[row, columns] += terms.sum(1)
            squares[row, columns] = (terms**2).sum(1)
    return y, np.sqrt(squares)
