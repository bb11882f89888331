"""A cache for one sequence whose length lives on the device, so that a graph can replay a step."""

from typing import Any

import torch
from transformers.cache_utils import StaticLayer

import rtkernels as rk


class Position:
    """How many tokens the cache holds, and the slots of those that are being added."""

    def __init__(self, prompt_length: int, device: torch.device) -> None:
        self.length = torch.zeros((), dtype=torch.int64, device=device)
        self.slots = torch.arange(prompt_length, device=device)


class CacheLayer(StaticLayer):
    """Holds every token, window or not, so that no state changes on the host."""

    is_compileable = False  # else transformers asks for a mask that is computed in full

    def __init__(self, capacity: int, position: Position) -> None:
        super().__init__(max_cache_len=capacity)
        self.position = position

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        new = (x[0].transpose(0, 1) for x in (keys, values))
        k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in new)
        rk.write_kv_cache(k, v, self.keys, self.values, self.position.slots, layout="HND")
        return self.keys, self.values

    def get_seq_length(self) -> torch.Tensor:
        return self.position.length


def arrays_to_write(cache: Any, index: int) -> tuple[torch.Tensor, ...]:
    """The keys, values and slots with which another kernel may do a layer's `update`; or ()."""
    layers = getattr(cache, "layers", ())
    layer = layers[index] if index < len(layers) else None
    if isinstance(layer, CacheLayer) and layer.is_initialized:
        return layer.keys, layer.values, layer.position.slots
    return ()
