"""Writing to a cache with a row for each token, and views that own nothing."""

import torch
from torch import Tensor

import rtkernels as rk


def set_kv_buffer_kernel(
    k_cache: Tensor, v_cache: Tensor, loc: Tensor, k: Tensor, v: Tensor, fallback: bool = False
) -> None:
    """`k_cache[loc] = k` and `v_cache[loc] = v`, in any dtype."""
    for tokens, cache in [(k, k_cache), (v, v_cache)]:
        rk.scatter_rows(tokens.flatten(1), loc, cache.view(len(cache), -1))


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """A view that does not keep the memory alive, so that a graph's pool can use it again."""
    owner = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
