"""Small forms of Paddle tensors, and FastDeploy's switches."""

import math
import os
from typing import Any

from paddle import Tensor

from rtkernels.compat.fastdeploy_ops._kernels import blocks_for, launch


def is_on(variable: str) -> bool:
    return os.environ.get(variable) in ("1", "true")


def indices(like: Tensor, *shape: int, fill: int | None = None) -> Tensor:
    """New int32s on the same device."""
    if fill is None:
        return like.new_empty(shape, dtype="int32")
    return like.new_full(shape, fill, dtype="int32")


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape([math.prod(x.shape[:-1]), x.shape[-1]])


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.reshape([len(x), math.prod(x.shape[1:]) // head_size, head_size])


def join_heads(x: Tensor) -> Tensor:
    return x.reshape([len(x), math.prod(x.shape[1:])])


def copy_integers(x: Tensor, out: Tensor, lengths: Tensor | None = None, step: int = 0) -> Tensor:
    launch("copy_integers", locals(), blocks_for(math.prod(out.shape)))
    return out


def in_int64(x: Tensor) -> Tensor:
    return copy_integers(x, x.new_empty(x.shape, dtype="int64"))


def launch_for_host(name: str, arguments: dict[str, Any], **more: Any) -> None:
    """Launch a kernel and wait for its `not_need_stop`, which FastDeploy keeps on the host."""
    lengths = arguments["seq_lens_this_time"]
    flag = lengths.new_empty([1], dtype="bool")
    launch(name, arguments, not_need_stop=flag, slots=len(lengths), **more)
    arguments["not_need_stop"].copy_(flag, True)
