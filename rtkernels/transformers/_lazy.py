"""A tensor that our attention can do without, and that any other reader gets in full."""

from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

_METADATA = {
    *("shape", "ndim", "dim", "size", "numel", "dtype", "device", "layout", "stride"),
    *("storage_offset", "requires_grad", "grad", "grad_fn", "_base", "_version", "_is_view"),
}


def _reads_values(func: Any) -> bool:
    name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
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
