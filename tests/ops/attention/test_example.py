import numpy as np

from examples.relative_position_bias import t5_attention
from tests.ops.attention.batch import Batch
from tests.support import assert_close, host, normal

# The distances at which T5's 16 buckets of one direction begin, for a greatest distance of 128.
BUCKET_STARTS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]


def test_relative_position_bias_is_t5s(rng):
    batch, bias = Batch(rng, [(150, 150)], heads=(2, 2)), normal(rng, (32, 2), "float32", 3)

    def modify(request, scores, positions, keys):
        buckets = np.searchsorted(BUCKET_STARTS, abs(keys - positions), side="right") - 1
        return scores + host(bias).T[:, buckets + 16 * (keys > positions)]

    expected, _, magnitude = batch.expected(scale=1.0, modify=modify)
    out = t5_attention(*(x.stored(np.concatenate) for x in (batch.q, batch.k, batch.v)), bias)
    assert_close(out, expected, atol=magnitude / 128)
