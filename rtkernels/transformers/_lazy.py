"""Tensors that our kernels can do without, and that any other reader gets in full."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

_METADATA = {
    *("shape", "ndim", "dim", "size", "numel", "dtype", "device", "layout", "stride"),
    *("storage_offset", "requires_grad", "grad", "grad_fn", "_base", "_version", "_is_view"),
}


def _name_of(func: Any) -> str:
    """That of a function, or of the attribute that it gets or sets."""
    is_accessor = func.__name__ in ("__get__", "__set__")
    return getattr(func.__self__ if is_accessor else func, "__name__", "")


def _reads_values(func: Any) -> bool:
    name = _name_of(func)
    return name not in _METADATA and not name.startswith("is_")


class Lazy(torch.Tensor):
    """Holds one NaN, and is computed when an op first looks at it."""

    @classmethod
    def standing_for(cls, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Self:
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        return torch.Tensor._make_subclass(cls, nan.expand(shape))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _reads_values(func):
            args, kwargs = tree_map_only(Lazy, lambda lazy: lazy.compute(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def compute(self) -> torch.Tensor:
        """The same tensor at every call, since the reader may change it in place."""
        raise NotImplementedError


class ReadOnly(Lazy):
    """A quantized weight in 16 bits. Each reader gets a copy, so a write would be lost."""

    dequantize: Callable[[], torch.Tensor]
    _is_hf_initialized = True

    def compute(self) -> torch.Tensor:
        return self.dequantize()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        if args and isinstance(args[0], ReadOnly):
            is_in_place = name.endswith("_") and not name.endswith(("__", "grad_"))
            if is_in_place or name == "__setitem__" or (name, func.__name__) == ("data", "__set__"):
                raise RuntimeError(
                    "a quantized weight cannot be changed, as by merging an adapter; change the"
                    " 16-bit model, save it, and load that with quantize="
                )
            if name in ("data", "detach"):
                return args[0]
        return super().__torch_function__(func, types, args, kwargs)
