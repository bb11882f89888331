"""T5's relative-position bias as a score hook, with no [queries, keys] array in memory.

Run it with `python examples/relative_position_bias.py`.
"""

from typing import Any

import numpy as np

import rtkernels as rk

# Each direction has half the buckets: near distances get one each, far ones share by logarithm.
T5_BIAS = """
  const int buckets = bias.size(0) / 2, exact = buckets / 2, distance = abs(key - query);
  const float far = log2f(float(distance) / exact) / log2f(float(max_distance) / exact);
  const int bucket = distance < exact ? distance : exact + int(far * (buckets - exact) + 1e-4f);
  return score + bias(min(bucket, buckets - 1) + (key > query ? buckets : 0), head);
"""


def t5_attention(q: Any, k: Any, v: Any, bias: Any, max_distance: int = 128) -> Any:
    """An encoder's attention. `bias` is the learned table, `[buckets, heads]`."""
    hook = rk.Hook(T5_BIAS, bias=bias, max_distance=max_distance)
    return rk.attention(q, k, v, scale=1.0, score_hook=hook)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    arrays = [*rng.normal(0, 0.3, (3, 200, 8, 64)), rng.standard_normal((32, 8))]
    arrays = [array.astype("float16") for array in arrays]
    if rk.device_info().name != "simulator":
        import cupy

        arrays = [cupy.asarray(array) for array in arrays]
    print(t5_attention(*arrays)[:4, 0, :4])
