"""Random masks for a `Batch`, each with the function that applies it in the reference."""

import numpy as np

from tests.ops.attention.batch import offsets
from tests.support import device, host

KINDS = ["bool", "uint8", "float32", "bfloat16"]


def random_mask(rng, shape, kind):
    """The device array, and what it adds to the scores."""
    if kind in ("bool", "uint8"):
        seen = rng.random(shape) < 0.7
        stored = seen if kind == "bool" else np.packbits(seen, axis=-1, bitorder="little")
        return device(stored, kind), np.where(seen, 0.0, -np.inf)
    mask = device(np.where(rng.random(shape) < 0.8, rng.standard_normal(shape), -np.inf), kind)
    return mask, host(mask)


def packed_mask(batch, kind, *, heads=1, new_keys=False):
    """Options for `Batch.check` on packed requests."""
    starts = offsets(batch.query_counts)
    columns = max(batch.query_counts if new_keys else batch.key_counts)
    mask, added = random_mask(batch.rng, (heads, starts[-1], columns), kind)

    def modify(request, scores, positions, keys):
        queries = batch.query_counts[request]
        column = keys[0] - (batch.key_counts[request] - queries if new_keys else 0)
        rows = added[:, starts[request] : starts[request + 1]]
        return scores + np.where(column >= 0, rows[..., np.maximum(column, 0)], 0.0)

    return dict(mask=mask, mask_new_keys=new_keys, modify=modify)
