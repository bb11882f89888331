"""Writing to a cache with a row for each token."""

from torch import Tensor

import rtkernels as rk


def set_kv_buffer_kernel(
    k_cache: Tensor, v_cache: Tensor, loc: Tensor, k: Tensor, v: Tensor, fallback: bool = False
) -> None:
    """`k_cache[loc] = k` and `v_cache[loc] = v`, in any dtype."""
    for tokens, cache in [(k, k_cache), (v, v_cache)]:
        rk.scatter_rows(tokens.flatten(1), loc, cache.view(len(cache), -1))
